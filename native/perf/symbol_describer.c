// Has the kernel describe one of its addresses as it would in a backtrace: `name+0x0/0x1c4`.
//
// /proc/kallsyms lists BPF programs with no sizes, and nameless seccomp filters lie between them.
// Asking a program for its size takes CAP_SYS_ADMIN, and a trampoline cannot be asked at all. But
// a BPF program can print "%pS", from Linux 5.13 on. This one is attached to nothing.
#include <linux/bpf.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/checked.h"
#include "perf/api.h"

#define SNPRINTF 165  // the helper's number, which headers before Linux 5.13 lack

static int bpf(int command, union bpf_attr *attr) {
    return checked(syscall(SYS_bpf, command, attr, sizeof *attr));
}

// Makes a map of one value.
static int new_array(uint32_t size, uint32_t flags) {
    union bpf_attr attr;
    memset(&attr, 0, sizeof attr);
    attr.map_type = BPF_MAP_TYPE_ARRAY;
    attr.key_size = sizeof(uint32_t);
    attr.value_size = size;
    attr.max_entries = 1;
    attr.map_flags = flags;
    return bpf(BPF_MAP_CREATE, &attr);
}

// The verifier wants a format in memory that can no longer change.
static int set_format(int format_fd) {
    union bpf_attr attr;
    memset(&attr, 0, sizeof attr);
    attr.map_fd = (uint32_t)format_fd;
    return pm_bpf_put(format_fd, &(uint32_t){0}, "%pS") ?: bpf(BPF_MAP_FREEZE, &attr);
}

static int load(int format_fd, int text_fd) {
    // bpf_snprintf(text, size, format, &address, 8)
    const struct bpf_insn code[] = {
        {BPF_LDX | BPF_MEM | BPF_DW, BPF_REG_2, BPF_REG_1, 0, 0},
        {BPF_STX | BPF_MEM | BPF_DW, BPF_REG_10, BPF_REG_2, -8, 0},
        {BPF_LD | BPF_IMM | BPF_DW, BPF_REG_1, BPF_PSEUDO_MAP_VALUE, 0, text_fd},
        {0},
        {BPF_ALU64 | BPF_MOV | BPF_K, BPF_REG_2, 0, 0, PM_DESCRIPTION_SIZE},
        {BPF_LD | BPF_IMM | BPF_DW, BPF_REG_3, BPF_PSEUDO_MAP_VALUE, 0, format_fd},
        {0},
        {BPF_ALU64 | BPF_MOV | BPF_X, BPF_REG_4, BPF_REG_10, 0, 0},
        {BPF_ALU64 | BPF_ADD | BPF_K, BPF_REG_4, 0, 0, -8},
        {BPF_ALU64 | BPF_MOV | BPF_K, BPF_REG_5, 0, 0, 8},
        {BPF_JMP | BPF_CALL, 0, 0, 0, SNPRINTF},
        {BPF_JMP | BPF_EXIT, 0, 0, 0, 0},
    };
    union bpf_attr attr;
    memset(&attr, 0, sizeof attr);
    attr.prog_type = BPF_PROG_TYPE_RAW_TRACEPOINT;
    attr.insn_cnt = sizeof code / sizeof *code;
    attr.insns = (uintptr_t)code;
    attr.license = (uintptr_t) "GPL";
    strcpy(attr.prog_name, "describe_symbol");
    return bpf(BPF_PROG_LOAD, &attr);
}

int pm_describer_open(int *text_fd) {
    int format_fd = new_array(sizeof "%pS", BPF_F_RDONLY_PROG);
    if (format_fd < 0)
        return format_fd;
    int result = *text_fd = new_array(PM_DESCRIPTION_SIZE, 0);
    if (result >= 0 &&
        ((result = set_format(format_fd)) || (result = load(format_fd, *text_fd)) < 0))
        close(*text_fd);
    close(format_fd);
    return result;
}

int pm_describe_symbol(int program_fd, int text_fd, uint64_t address, char *text) {
    union bpf_attr attr;
    memset(&attr, 0, sizeof attr);
    attr.test.prog_fd = (uint32_t)program_fd;
    attr.test.ctx_in = (uintptr_t)&address;
    attr.test.ctx_size_in = sizeof address;
    return bpf(BPF_PROG_TEST_RUN, &attr) ?: pm_bpf_look_up(text_fd, &(uint32_t){0}, text);
}
