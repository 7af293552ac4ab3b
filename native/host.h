// The registers of the machine that this is built for, as perf_event samples them.
#pragma once

#include "walk.h"

#if defined(__aarch64__)

#define SAMPLED_REGISTERS ((2ull << PC) - 1)
#define SAMPLED_STACK_POINTER (1ull << ARM64_SP)

// The DWARF number of the nth register in a sample.
static inline unsigned sampled_register(unsigned n) { return n; }

static inline struct machine host_machine(void) {
    // xpaclri clears the bits that hold the code, which depend on the kernel. Older CPUs ignore it.
    register uint64_t mask __asm__("x30") = (1ull << 55) - 1;
    __asm__("hint #7" : "+r"(mask));
    return (struct machine){ARM64_SP, ARM64_FP, ARM64_LR, mask};
}

#else

#define SAMPLED_REGISTERS 0xff01ffull  // ax, bx, cx, dx, si, di, bp, sp, ip, and r8 to r15
#define SAMPLED_STACK_POINTER (1ull << X86_SP)

static inline unsigned sampled_register(unsigned n) {
    return n < 9 ? (const uint8_t[]){0, 3, 2, 1, 4, 5, X86_FP, X86_SP, PC}[n] : n - 1;
}

static inline struct machine host_machine(void) { return (struct machine){X86_SP, X86_FP, 0, UINT64_MAX}; }

#endif
