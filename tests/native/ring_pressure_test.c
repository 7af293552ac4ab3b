// Unwinding gives way when a ring is about to overflow. Usage: ring_pressure_test CASE
#define RING_SIZE (1 << 20)
#include "fake_rings.h"
#include "unwind/host.h"

enum { EVENT = 11, PID = 5, REGISTERS = __builtin_popcountll(SAMPLED_REGISTERS), STACK = 500 };

static void set_up_unwinding(void) {
    set_up();
    assert(!pm_drain_add_event(drain, EVENT, 0, 1, PM_CALL_CHAIN | PM_STACK, 0));
    pm_drain_unwind(drain, eventfd(0, 0), eventfd(0, 0), true);
    pm_drain_lay_code(drain, PID, 1, NULL, 0, true);
}

// Fills so many hundredths of a ring, and returns how many hundredths were then not unwound.
static uint64_t percent_not_unwound(uint64_t percent) {
    uint64_t words[9 + REGISTERS + STACK] = {
        0, EVENT, 0x400000, PID | (uint64_t)PID << 32, 2, 0, PERF_SAMPLE_REGS_ABI_64};
    words[7 + REGISTERS] = words[8 + REGISTERS + STACK] = 8 * STACK;
    uint64_t count = percent * RING_SIZE / 100 / sizeof words;
    for (uint64_t i = 0; i < count; i++)
        assert(publish(0, PERF_RECORD_SAMPLE, PERF_RECORD_MISC_USER, words, sizeof words / 8));
    flush();
    assert(progress.samples == count && !progress.malformed);
    return 100 * progress.stacks.fallback * sizeof words / RING_SIZE;
}

static void all_of_a_ring_with_room_is_unwound(void) {
    assert(percent_not_unwound(75) == 0);
}

static void a_nearly_full_ring_is_only_stored_until_it_has_room(void) {
    uint64_t percent = percent_not_unwound(99);
    assert(percent >= 10 && percent <= 30);
}

MAIN(set_up_unwinding(), pm_drain_free(drain), CASE(all_of_a_ring_with_room_is_unwound),
     CASE(a_nearly_full_ring_is_only_stored_until_it_has_room))
