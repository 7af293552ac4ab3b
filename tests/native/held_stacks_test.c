// The probe's stacks: parsing them, and giving each only to its own call's changes.
// Usage: held_stacks_test CASE
#include <assert.h>

#include "base/clock.h"
#include "cases.h"
#include "perf/parse.h"
#include "unwind/held_stacks.h"

#define THREADS 6

static struct held_stacks held;
static uint64_t now = 1;

// The stack's ip is its name.
static void hold(uint32_t tid, struct pm_occasion occasion, uint64_t name) {
    uint8_t stack[64] = {0};
    struct pm_sample sample = {.time_ns = ++now, .tid = tid, .ip = name};
    struct user_state state = {.stack = stack, .stack_size = sizeof stack};
    assert(held_stacks_add(&held, &occasion, &sample, &state));
}

// Returns the name of the entry's stack, or 0.
static uint64_t report(uint32_t tid, uint16_t kind, uint16_t flags, uint64_t start, uint64_t end) {
    struct pm_entry entry = {
        .kind = kind, .flags = flags, .tid = tid, .time_ns = ++now, .values = {start, end}};
    const struct held_stack *stack = held_stack_for(&held, &entry);
    uint64_t name = stack ? stack->sample.ip : 0;
    held_stacks_pass(&held, &entry);
    return name;
}

// Plays the probe's part. Threads share slots, and their calls overlap, fail, and go without.
static void a_change_has_its_own_calls_stack_or_none(void) {
    uint32_t holders[2] = {0};
    uint64_t under_way[THREADS + 1] = {0}, taken[THREADS + 1] = {0};
    uint64_t served = 0;
    for (uint64_t call = 1; call < 100000; call++) {
        uint32_t tid = 1 + (uint32_t)below(THREADS);
        uint16_t slot = tid % 2;
        if (under_way[tid] && below(4)) {
            uint64_t name = report(tid, PM_MMAP, 0, 0x1000, 0x2000);
            assert(name == 0 || name == under_way[tid]);
            assert(name || taken[tid] != under_way[tid] || holders[slot] != tid);
            served += name != 0;
            under_way[tid] = 0;
            continue;
        }
        under_way[tid] = call;
        if (below(2)) {
            hold(tid, (struct pm_occasion){.call = PM_CALL_MMAP, .slot = slot}, taken[tid] = call);
            holders[slot] = tid;
        } else if (holders[slot] == tid) {
            report(tid, PM_STACKLESS, 0, 0, 0);
            holders[slot] = 0;
        }
    }
    assert(served > 5000);
}

static void an_mprotect_serves_every_mapping_in_its_range(void) {
    hold(1, (struct pm_occasion){.call = PM_CALL_MPROTECT, .start = 0x2000, .end = 0x5000}, 7);
    assert(!report(1, PM_MMAP, 0, 0x9000, 0xa000) && !report(2, PM_MMAP, 0, 0x2000, 0x3000));
    assert(report(1, PM_MMAP, 0, 0x1000, 0x3000) == 7 &&
           report(1, PM_MMAP, 0, 0x1000, 0x6000) == 7);
    assert(!held.count);
}

static void a_handled_fault_outlasts_its_handlers_calls_but_not_for_ever(void) {
    hold(1, (struct pm_occasion){.call = PM_CALL_HANDLED_FAULT, .time_ns = 5}, 7);
    hold(1, (struct pm_occasion){.call = PM_CALL_MUNMAP}, 8);
    assert(report(1, PM_UNMAPPED, PM_CALL_MUNMAP, 0x1000, 0x2000) == 8);
    hold(1, (struct pm_occasion){.call = PM_CALL_CRASH}, 9);
    assert(!report(1, PM_CRASHED, PM_CRASHED_HANDLED, 6, 0));
    assert(report(1, PM_CRASHED, PM_CRASHED_HANDLED, 5, 0) == 7);
    assert(report(1, PM_CRASHED, 0, 0, 0) == 9 && held.count == 1);
    held_stacks_sweep(&held, 60000 * MS);
    assert(!held.count);
}

static void any_record_is_parsed_within_its_bounds(void) {
    uint64_t parsed = 0;
    for (int turn = 0; turn < 100000; turn++) {
        size_t count = 5 + below(60);
        uint64_t *words = malloc(count * sizeof *words);
        for (size_t i = 0; i < count; i++)
            words[i] = below(8) ? below(5) * (1 + 7 * below(2)) : random_word();
        struct perf_event_header *record = (void *)words;
        *record = (struct perf_event_header){PERF_RECORD_SAMPLE, 0, (uint16_t)(8 * count)};
        struct pm_occasion occasion;
        struct pm_sample sample;
        struct user_state state;
        if (parse_stack(record, below(2) * PM_STACK, &occasion, &(struct span){0}, &sample, &state))
            parsed += held_stacks_add(&held, &occasion, &sample, &state);
        free(words);
    }
    assert(parsed > 1000);
}

MAIN((void)0, held_stacks_deinit(&held), CASE(a_change_has_its_own_calls_stack_or_none),
     CASE(an_mprotect_serves_every_mapping_in_its_range),
     CASE(a_handled_fault_outlasts_its_handlers_calls_but_not_for_ever),
     CASE(any_record_is_parsed_within_its_bounds))
