// Samples as a hardware PMU and each architecture lay them out.
// Usage: parse_test CASE
#include <assert.h>

#include "cases.h"
#include "perf/parse.h"
#include "unwind/host.h"

// perf's number for each register that is sampled, by DWARF's, which the psABI gives.
#if defined(__x86_64__)
#define R(name) PERF_REG_X86_##name
static const int PERF_NUMBERS[] = {R(AX), R(DX), R(CX),  R(BX),  R(SI),  R(DI),  R(BP),  R(SP),
                                   R(R8), R(R9), R(R10), R(R11), R(R12), R(R13), R(R14), R(R15)};
#define FRAME_POINTER R(BP)
#define PROGRAM_COUNTER R(IP)
#else
#define R(name) PERF_REG_ARM64_##name
static const int PERF_NUMBERS[] = {R(X0),  R(X1),  R(X2),  R(X3),  R(X4),  R(X5),  R(X6),  R(X7),
                                   R(X8),  R(X9),  R(X10), R(X11), R(X12), R(X13), R(X14), R(X15),
                                   R(X16), R(X17), R(X18), R(X19), R(X20), R(X21), R(X22), R(X23),
                                   R(X24), R(X25), R(X26), R(X27), R(X28), R(X29), R(LR),  R(SP)};
#define FRAME_POINTER R(X29)
#define PROGRAM_COUNTER R(PC)
#endif

#define START 5  // words, before what is asked for

static struct pm_sample sample;
static struct user_state state;

static void parse(uint32_t fields, uint64_t *words, size_t count) {
    struct perf_event_header header = {PERF_RECORD_SAMPLE, PERF_RECORD_MISC_USER,
                                       (uint16_t)(8 * count)};
    assert(parse_sample(memcpy(words, &header, sizeof header), 1, fields, &sample, &state));
}

static void each_register_is_found_where_the_kernel_puts_it(void) {
    uint64_t words[64] = {[START] = PERF_SAMPLE_REGS_ABI_64};
    uint64_t *at = words + START + 1;
    for (int number = 0; number < 64; number++)
        if (SAMPLED_REGISTERS >> number & 1)
            *at++ = 100 + number;
    parse(PM_STACK, words, (size_t)(at + 1 - words));
    for (size_t i = 0; i < sizeof PERF_NUMBERS / sizeof *PERF_NUMBERS; i++)
        assert(state.registers[i] == 100u + PERF_NUMBERS[i]);
    struct machine machine = host_machine();
    assert(state.registers[PC] == 100 + PROGRAM_COUNTER &&
           state.registers[machine.fp] == 100 + FRAME_POINTER);
    assert(state.registers[machine.sp] == 100 + R(SP) && SAMPLED_STACK_POINTER == 1ull << R(SP));
}

static void the_machines_mask_gives_back_a_signed_address(void) {
    uint64_t mask = host_machine().address_mask;
    uint64_t changed = 0;
    for (uint64_t address = 0x7ffff7001000; address < 0x7ffff7001100; address += 4) {
        uint64_t pointer = address;
#if defined(__aarch64__)
        register uint64_t lr __asm__("x30") = address;
        __asm__ volatile("hint #25" : "+r"(lr));  // paciasp
        pointer = lr;
#endif
        changed |= pointer ^ address;
        assert((pointer & mask) == address);
    }
    assert(!changed == !host_machine().lr);
}

static void user_code_is_not_called_by_the_kernel_that_its_interrupt_found(void) {
    uint64_t words[] = {[START] = 7, PERF_CONTEXT_KERNEL, -9, -8, PERF_CONTEXT_USER, 0x1002, 0x2000,
                        0x3000};
    parse(PM_CALL_CHAIN, words, START + 8);
    assert(!sample.in_kernel && sample.depth == 2 && sample.callers[0] == 0x2000);
    words[START] = 3;
    parse(PM_CALL_CHAIN, words, START + 4);
    assert(!sample.depth);
}

static void a_task_that_has_left_its_space_has_no_user_state(void) {
    for (int has_space = 0; has_space < 2; has_space++) {
        uint64_t words[64] = {
            [START] = 3 + 2 * has_space, PERF_CONTEXT_KERNEL, -9, -8, PERF_CONTEXT_USER, 0x1002};
        uint64_t *abi = words + START + 1 + words[START];
        *abi = PERF_SAMPLE_REGS_ABI_64;
        size_t count = (size_t)(abi - words) + 2 + __builtin_popcountll(SAMPLED_REGISTERS);
        struct perf_event_header header = {PERF_RECORD_SAMPLE, PERF_RECORD_MISC_KERNEL,
                                           (uint16_t)(8 * count)};
        memcpy(words, &header, sizeof header);
        assert(parse_sample((void *)words, 1, PM_CALL_CHAIN | PM_STACK, &sample, &state));
        assert(state.is_present == has_space);
    }
}

MAIN((void)0, (void)0, CASE(each_register_is_found_where_the_kernel_puts_it),
     CASE(the_machines_mask_gives_back_a_signed_address),
     CASE(a_task_that_has_left_its_space_has_no_user_state),
     CASE(user_code_is_not_called_by_the_kernel_that_its_interrupt_found))
