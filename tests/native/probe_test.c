// The parts of the probe that only another machine or an older kernel would run, built as plain C
// and held to the target's own headers. Usage: probe_test CASE
#include <assert.h>
#include <errno.h>
#include <linux/types.h>
#include <stddef.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cases.h"

typedef __u16 u16;
typedef __u32 u32;
typedef __u64 u64;

#define bpf_probe_read_kernel(to, size, from) memcpy(to, from, size)
#define bpf_probe_read_user(to, size, from) memcpy(to, old_mmap_arguments, size)
#define PAGE_BYTES ((u64)getpagesize())
#define UNDER_LOCK 1

static const u32 ARGUMENTS[5] = {0xf7000000, 0x2000, 0x3000, 0x4000, 0x5000};
static u32 task;  // its thread_info's status

#if defined(__x86_64__)

#include <sys/user.h>

#define TARGET_x86_64
#define AT_thread_info_status 0
#define AT(name) offsetof(struct user_regs_struct, name)
enum {
    AT_pt_regs_di = AT(rdi),
    AT_pt_regs_si = AT(rsi),
    AT_pt_regs_dx = AT(rdx),
    AT_pt_regs_r10 = AT(r10),
    AT_pt_regs_r8 = AT(r8),
    AT_pt_regs_bx = AT(rbx),
    AT_pt_regs_cx = AT(rcx),
    AT_pt_regs_orig_ax = AT(orig_rax)
};
#define old_mmap_arguments ARGUMENTS

static struct user_regs_struct regs;

static void enter(int number, const u64 *a, int is_narrow) {
    task = is_narrow ? 2 : 0;
    regs = is_narrow ? (struct user_regs_struct){.rbx = a[0],
                                                 .rcx = a[1],
                                                 .rdx = a[2],
                                                 .rsi = a[3],
                                                 .rdi = a[4]}
                     : (struct user_regs_struct){
                           .rdi = a[0], .rsi = a[1], .rdx = a[2], .r10 = a[3], .r8 = a[4]};
    regs.orig_rax = number;
}

#else

#include <asm/ptrace.h>

#define TARGET_aarch64

static struct pt_regs {
    struct user_pt_regs user;
    u64 orig_x0;
    int syscallno;
} regs;

#define AT(name) offsetof(struct pt_regs, name)
enum {
    AT_pt_regs_regs = AT(user.regs),
    AT_pt_regs_pstate = AT(user.pstate),
    AT_pt_regs_orig_x0 = AT(orig_x0),
    AT_pt_regs_syscallno = AT(syscallno)
};

static void enter(int number, const u64 *a, int is_narrow) {
    regs = (struct pt_regs){.orig_x0 = a[0] | 0x5aull << 56,
                            .syscallno = number};  // with a pointer's tag
    regs.user.pstate = PSR_Z_BIT | (is_narrow ? PSR_MODE32_BIT : 0);
    memcpy(regs.user.regs, a, 5 * sizeof *a);
}

#endif

struct node {
    struct node *right, *left;
};

static struct vma {
    u64 start, end;
    struct node node;
} vmas[500];

enum {
    AT_mm_struct_mm_rb = 0,
    AT_rb_node_rb_right = offsetof(struct node, right),
    AT_rb_node_rb_left = offsetof(struct node, left),
    AT_vm_area_struct_vm_start = offsetof(struct vma, start),
    AT_vm_area_struct_vm_end = offsetof(struct vma, end),
    AT_vm_area_struct_vm_rb = offsetof(struct vma, node)
};
// Of functions that no case calls.
enum { AT_task_struct_group_leader, AT_task_struct_start_time };
enum {
    AT_task_struct_mm,
    AT_task_struct_tgid,
    AT_task_struct_pid,
    AT_mm_struct_total_vm,
    AT_mm_struct_exec_vm,
    AT_mm_struct_data_vm,
    AT_vm_area_struct_vm_pgoff,
    AT_vm_area_struct_vm_file,
    AT_vm_area_struct_vm_flags,
    AT_file_private_data,
    AT_file_f_inode,
    AT_inode_i_sb,
    AT_super_block_s_magic,
    AT_super_block_s_blocksize
};

#pragma GCC diagnostic ignored "-Wunknown-pragmas"
#pragma GCC diagnostic ignored "-Wunused-parameter"
#pragma GCC diagnostic ignored "-Wunused-variable"
#include "common/vmas.h"
#include "unmaps/calls.h"

#define NUMBERS 600
#define IN_EVERY_ABI                                                                              \
    [__NR_munmap] = PM_CALL_MUNMAP, [__NR_mremap] = PM_CALL_MREMAP, [__NR_brk] = PM_CALL_BRK,     \
    [__NR_shmat] = PM_CALL_SHMAT, [__NR_shmdt] = PM_CALL_SHMDT, [__NR_madvise] = PM_CALL_MADVISE, \
    [__NR_io_destroy] = PM_CALL_IO_DESTROY, [__NR_clone] = PM_CALL_CLONE,                         \
    [__NR_clone3] = PM_CALL_CLONE, [__NR_remap_file_pages] = PM_CALL_MMAP,                        \
    [__NR_execve] = PM_CALL_ENDING, [__NR_execveat] = PM_CALL_ENDING,                             \
    [__NR_exit] = PM_CALL_ENDING, [__NR_exit_group] = PM_CALL_ENDING,                             \
    [__NR_mprotect] = PM_CALL_MPROTECT

static void expect_calls(const u32 *names, int remap_file_pages, int is_narrow) {
    for (int number = -1; number < NUMBERS; number++) {
        u64 given[5], args[5];
        // A 32-bit task may leave anything in the upper halves.
        for (int i = 0; i < 5; i++)
            given[i] = ARGUMENTS[i] | (u64)(i + 1) << 40;
        enter(number, given, is_narrow);
        assert(read_call((u64)&task, (u64)&regs, args) ==
               (number < 0 ? PM_CALL_OTHER : names[number]));
        for (int i = 0; i < 5; i++)
            assert(args[i] == (number == remap_file_pages && i == 3 ? MAP_FIXED
                               : is_narrow                          ? ARGUMENTS[i]
                                                                    : given[i]));
    }
}

static void calls_have_the_numbers_and_registers_of_the_headers(void) {
    u32 names[NUMBERS] = {
        IN_EVERY_ABI, [__NR_mmap] = PM_CALL_MMAP, [__NR_pkey_mprotect] = PM_CALL_MPROTECT};
#ifdef __NR_fork
    names[__NR_fork] = PM_CALL_CLONE;
#endif
    expect_calls(names, __NR_remap_file_pages, 0);
}

// From here on, the same names have the 32-bit numbers.
#undef __NR_mmap
#if defined(__x86_64__)
#include <asm/unistd_32.h>
#else
#define __NR_SYSCALL_BASE 0
#include <asm/unistd-eabi.h>
#endif

static void calls_of_32_bit_tasks_have_the_numbers_and_registers_of_their_headers(void) {
    u32 names[NUMBERS] = {IN_EVERY_ABI, [__NR_mmap2] = PM_CALL_MMAP, [__NR_fork] = PM_CALL_CLONE};
#ifdef __NR_mmap
    names[__NR_mmap] = PM_CALL_MMAP;
#endif
    expect_calls(names, __NR_remap_file_pages, 1);
}

static void a_result_is_an_address_however_it_was_widened(void) {
    assert(address_in((u64)(int)0xf7000000) == 0xf7000000 && address_in(0xf7000000) == 0xf7000000);
    assert(address_in(0xfffff7000000) == 0xfffff7000000 && !address_in(-ENOMEM));
}

static struct node *tree_of(size_t first, size_t end) {
    if (first == end)
        return NULL;
    size_t root = first + (end - first) / 3 + random_word() % ((end - first) / 3 + 1);
    vmas[root].node = (struct node){tree_of(root + 1, end), tree_of(first, root)};
    return &vmas[root].node;
}

static void the_red_black_tree_gives_each_mapping_and_hole(void) {
    u64 end = 0;
    u64 count = sizeof vmas / sizeof *vmas;
    for (struct vma *vma = vmas; vma < vmas + count; vma++) {
        vma->start = end + random_word() % 3 * PAGE_BYTES;
        vma->end = end = vma->start + (1 + random_word() % 3) * PAGE_BYTES;
    }
    struct node *mm = tree_of(0, count);
    for (u64 address = 0, next = 0; address < end; address += PAGE_BYTES) {
        next += address == vmas[next].end;
        u64 first;
        struct place place = find_place((u64)&mm, address, &first);
        u64 hole = next ? vmas[next - 1].end : 0;
        assert(first == (address < vmas[next].start ? hole : vmas[next].start));
        if (address < vmas[next].start)
            assert(!place.vma && place.end == vmas[next].start);
        else
            assert(place.vma == (u64)&vmas[next] && place.end == vmas[next].end);
    }
    assert(!place_of((u64)&mm, end).vma && place_of((u64)&mm, end).end > end);
}

MAIN((void)0, (void)0, CASE(calls_have_the_numbers_and_registers_of_the_headers),
     CASE(calls_of_32_bit_tasks_have_the_numbers_and_registers_of_their_headers),
     CASE(a_result_is_an_address_however_it_was_widened),
     CASE(the_red_black_tree_gives_each_mapping_and_hole))
