// The registers of the machine that this is built for, as perf_event samples them.
#pragma once

#include <asm/perf_regs.h>

#include "unwind/walk.h"

#define REGISTERS_BETWEEN(first, last) ((2ull << (last)) - (1ull << (first)))

#if defined(__aarch64__)

#define SAMPLED_REGISTERS REGISTERS_BETWEEN(PERF_REG_ARM64_X0, PERF_REG_ARM64_PC)
#define SAMPLED_STACK_POINTER (1ull << PERF_REG_ARM64_SP)

// The DWARF number of the nth register in a sample.
static inline unsigned sampled_register(unsigned n) {
    return n;
}

static inline struct machine host_machine(void) {
    // xpaclri clears the bits that hold the code, which depend on the kernel. Older CPUs ignore it.
    register uint64_t mask __asm__("x30") = (1ull << 55) - 1;
    __asm__("hint #7" : "+r"(mask));
    return (struct machine){ARM64_SP, ARM64_FP, ARM64_LR, mask};
}

#elif defined(__x86_64__)

#define SAMPLED_REGISTERS                                  \
    (REGISTERS_BETWEEN(PERF_REG_X86_AX, PERF_REG_X86_IP) | \
     REGISTERS_BETWEEN(PERF_REG_X86_R8, PERF_REG_X86_R15))
#define SAMPLED_STACK_POINTER (1ull << PERF_REG_X86_SP)

static inline unsigned sampled_register(unsigned n) {
    static const uint8_t first[] = {0, 3, 2, 1, 4, 5, X86_FP, X86_SP, PC};
    return n < sizeof first ? first[n] : n - 1;
}

static inline struct machine host_machine(void) {
    return (struct machine){X86_SP, X86_FP, 0, UINT64_MAX};
}

#else
#error "perfmapd runs on x86_64 and arm64 only"
#endif
