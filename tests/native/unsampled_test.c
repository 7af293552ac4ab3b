// The accounts of time that was not sampled. Built with ASan and UBSan.
// Usage: unsampled_test CASE
#include <assert.h>

#include "cases.h"
#include "perf/unsampled.h"

#define PERIOD 1000

static struct unsampled unsampled = {.is_on = true, .period_ns = PERIOD};

static uint64_t recorded_ns(void) {
    uint64_t sum = 0;
    const struct pm_sample *records = (const struct pm_sample *)unsampled.records.bytes;
    for (size_t i = 0; i < unsampled.records.size / sizeof *records; i++)
        sum += records[i].period;
    return sum;
}

static void samples_and_records_add_up_to_the_time_on_a_cpu(void) {
    uint64_t now = 1;
    uint64_t ran_ns = 0;
    uint64_t sampled_ns = 0;
    uint64_t own_ns[8] = {0};
    for (int turn = 0; turn < 20000; turn++) {
        uint32_t tid = 1 + (uint32_t)(random_word() % 7);
        uint32_t cpu = (uint32_t)(random_word() % 3);
        unsampled_see_running(&unsampled, (struct on_cpu){cpu, 1, tid, now += random_word() % 50});
        for (uint64_t left = random_word() % (2 * PERIOD); left; left--, ran_ns++) {
            now++;
            if (++own_ns[tid] % PERIOD)
                continue;
            unsampled_see_sample(
                &unsampled,
                &(struct pm_sample){
                    .time_ns = now, .period = PERIOD, .pid = 1, .tid = tid, .cpu = cpu});
            sampled_ns += PERIOD;
        }
        if (random_word() % 3) {
            unsampled_see_switch_out(&unsampled, (struct on_cpu){cpu, 1, tid, now});
        } else {
            unsampled_see_exit(&unsampled, (struct on_cpu){cpu, 1, tid, now});
            own_ns[tid] = 0;
        }
        if (!(random_word() % 100))
            unsampled_flush(&unsampled, now, false);
    }
    unsampled_flush(&unsampled, now, true);
    assert(recorded_ns() && recorded_ns() + sampled_ns == ran_ns);
}

static void time_across_lost_records_is_not_made_up(void) {
    unsampled_see_running(&unsampled, (struct on_cpu){0, 1, 1, 100});
    unsampled_forget_cpu(&unsampled, 0);
    unsampled_see_exit(&unsampled, (struct on_cpu){0, 1, 1, 900000});
    assert(!recorded_ns());
}

MAIN((void)0, unsampled_deinit(&unsampled), CASE(samples_and_records_add_up_to_the_time_on_a_cpu),
     CASE(time_across_lost_records_is_not_made_up))
