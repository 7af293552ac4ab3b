// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// What is known of a call, and how to read it from a task's registers in each ABI.
#pragma once

#include "tasks.h"

// KNOWN calls never take memory away. OTHER is all the rest, and page faults.
enum { OTHER, MUNMAP, MREMAP, BRK, SHMDT, MMAP, MADVISE, CLONE, IO_DESTROY, SHMAT, KNOWN };

// What is reported. The same values as PM_UNMAPPED and those after it in perfmapd.h.
// docs/format.md explains them.
enum { UNMAPPED = 9, MOVED, DETACHED, IMPLICIT_UNMAP, MAP_FIXED_BEGIN, ADVISED, DUP_MMAP, FORKED, EXEC_DONE, SYSCALL_BEGIN, ATTACHING,
       OBSERVED };

// A call under way, and how things stood when it began.
struct call {
    u64 mm, args[5], total;
    u64 mark;   // mmap: the space's makeup. brk: the break. mremap: of the target's mapping
    u64 found;  // mremap: the start of the room that the kernel found for it
    u32 name;
    u16 is_hopeless;  // mremap: it can neither move nor grow anything
    u16 is_kept;      // see pending.h
};

#define CLONE3 435  // in every ABI, like the next
#define MAP_FIXED 0x10

// i386 and 32-bit Arm share most numbers.
INLINE u32 compat_name(u32 number, u32 shmdt, u32 madvise, u32 io_destroy) {
    switch (number) {
    case 91: return MUNMAP;
    case 163: return MREMAP;
    case 45: return BRK;
    case 192: return MMAP;
    case 2: case 120: case CLONE3: return CLONE;
    }
    if (number == shmdt - 1) return SHMAT;
    return number == shmdt ? SHMDT : number == madvise ? MADVISE : number == io_destroy ? IO_DESTROY : OTHER;
}

// What a call returned, or 0 for an error. arm64 extends the sign of a 32-bit task's result.
INLINE u64 address_in(u64 result) { return result > -4096ull ? 0 : result >> 63 ? (u32)result : result; }

#if defined(TARGET_x86_64)

INLINE u32 read_call(u64 task, u64 regs, u64 *args) {
#define REGISTER(name) OWN(u64, regs, name)
    u64 di = REGISTER(AT_pt_regs_di), si = REGISTER(AT_pt_regs_si), dx = REGISTER(AT_pt_regs_dx);
    u32 number = REGISTER(AT_pt_regs_orig_ax);  // -1 in a page fault
    if (OWN(u32, task, AT_thread_info_status) & 2) {  // TS_COMPAT
        u32 a[5] = {REGISTER(AT_pt_regs_bx), REGISTER(AT_pt_regs_cx), dx, si, di};
        u32 name = compat_name(number, 398, 219, 246);
        if (number == 117 && (a[0] & 0xffff) == 22) name = SHMDT, a[0] = a[4];  // ipc(SHMDT, 0, 0, 0, address)
        if (number == 117 && (a[0] & 0xffff) == 21) name = SHMAT;
        if (number == 257) name = MMAP, a[3] = MAP_FIXED;  // remap_file_pages
        if (number == 90) name = MMAP, bpf_probe_read_user(a, sizeof a, (void *)(u64)a[0]);  // the old mmap
        for (int i = 0; i < 5; i++) args[i] = a[i];
        return name;
    }
    args[0] = di, args[1] = si, args[2] = dx, args[3] = REGISTER(AT_pt_regs_r10), args[4] = REGISTER(AT_pt_regs_r8);
    switch (number & ~0x40000000) {  // x32
    case 9: return MMAP;
    case 216: return args[3] = MAP_FIXED, MMAP;  // remap_file_pages
    case 11: return MUNMAP;
    case 10: return KNOWN;  // mprotect
    case 25: return MREMAP;
    case 12: return BRK;
    case 30: return SHMAT;
    case 67: return SHMDT;
    case 28: return MADVISE;
    case 207: return IO_DESTROY;
    case 56: case 57: case CLONE3: return CLONE;
    }
    return OTHER;
}

#elif defined(TARGET_aarch64)

INLINE u32 read_call(u64 task, u64 regs, u64 *args) {
    u32 number = half(regs + AT_pt_regs_syscallno);  // -1 in a page fault
    bpf_probe_read_kernel(args, 5 * sizeof(u64), (void *)(regs + AT_pt_regs_regs));
    args[0] = word(regs + AT_pt_regs_orig_x0) & ~(0xffull << 56);  // less the pointer's tag
    if (word(regs + AT_pt_regs_pstate) & 0x10) {  // PSR_MODE32_BIT
        for (int i = 0; i < 5; i++) args[i] = (u32)args[i];
        if (number == 253) return args[3] = MAP_FIXED, MMAP;  // remap_file_pages
        return compat_name(number, 306, 220, 244);
    }
    switch (number) {
    case 222: return MMAP;
    case 234: return args[3] = MAP_FIXED, MMAP;  // remap_file_pages
    case 215: return MUNMAP;
    case 226: return KNOWN;  // mprotect
    case 216: return MREMAP;
    case 214: return BRK;
    case 196: return SHMAT;
    case 197: return SHMDT;
    case 233: return MADVISE;
    case 1: return IO_DESTROY;
    case 220: case CLONE3: return CLONE;
    }
    return OTHER;
}

#endif
