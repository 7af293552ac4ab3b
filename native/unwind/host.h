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

// Takes the registers of a struct pt_regs. Returns false if they are a 32-bit program's.
static inline bool take_saved_registers(uint64_t *registers, const uint64_t *saved) {
    memcpy(registers, saved, (PC + 1) * sizeof *saved);
    return !(saved[PC + 1] & 0x10);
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

static inline bool take_saved_registers(uint64_t *registers, const uint64_t *saved) {
    static const uint8_t places[] = {10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0};
    for (size_t i = 0; i < sizeof places; i++)
        registers[i] = saved[places[i]];
    registers[PC] = saved[16];
    return (uint16_t)saved[17] != 0x23;  // the code segment
}

static inline struct machine host_machine(void) {
    return (struct machine){X86_SP, X86_FP, 0, UINT64_MAX};
}

#else
#error "perfmapd runs on x86_64 and arm64 only"
#endif
