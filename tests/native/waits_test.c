// The choice of waits, their records, and the reading of those within a window.
#include <assert.h>
#include <unistd.h>

#include "base/bpf_types.h"
#include "base/clock.h"
#include "bpf/waits/choice.h"
#include "cases.h"
#include "format/sample_block.h"
#include "waits/switches.h"

// choice.h leaves this to whoever includes it.
static u32 random_number(void) {
    return (u32)(random_word() >> 32);
}

static struct pm_sample stored[1 << 16];
static size_t stored_count;

static void store(void *context, struct pm_sample record, struct user_state state,
                  const struct buffer *message) {
    (void)context, (void)state, (void)message;
    record.depth = 0;
    assert(stored_count < sizeof stored / sizeof *stored);
    stored[stored_count++] = record;
}

static struct wait_stage stage = {.store = store};

static bool is_near(uint64_t found, uint64_t wanted, uint64_t margin) {
    return found + margin >= wanted && found <= wanted + margin;
}

// Their lengths repeat with the threshold's period, which a fixed grid would alias with.
static void short_waits_are_weighed_without_bias(void) {
    const uint64_t lengths[] = {700000, 50000, 250000};
    uint64_t weights[3] = {0}, rounds = 100000;
    struct pm_waiter waiter = {0};
    for (uint64_t i = 0; i < 3 * rounds; i++)
        weights[i % 3] += weigh(&waiter, lengths[i % 3], MS);
    for (int i = 0; i < 3; i++)
        assert(is_near(weights[i], rounds * lengths[i], rounds * lengths[i] / 25));
    assert(is_near(weights[0] + weights[1] + weights[2], rounds * MS, MS));
}

static void a_thread_with_one_short_wait_is_not_overlooked(void) {
    uint64_t weight = 0, threads = 100000;
    for (uint64_t i = 0; i < threads; i++)
        weight += weigh(&(struct pm_waiter){0}, 300000, MS);
    assert(is_near(weight, threads * 300000, threads * 6000));
}

static void a_total_is_within_one_stratum_however_the_threshold_moves(void) {
    struct pm_waiter waiter = {0};
    uint64_t total = 0, weight = 0;
    for (int i = 0; i < 100000; i++) {
        uint64_t threshold = MS << below(HIGHEST_LEVEL + 1), length = below(threshold);
        total += length;
        weight += weigh(&waiter, length, threshold);
        assert(is_near(weight, total, MS << HIGHEST_LEVEL));
    }
}

// Every few seconds the threshold is raised for a moment.
static void a_wide_stratum_is_given_up_without_bias(void) {
    struct pm_waiter waiter = {0};
    uint64_t total = 0, weight = 0, stacks = 0;
    for (uint64_t now = 1000 * MS; now < 20000000 * MS / SLOWNESS; now += 10 * MS) {
        struct pm_wait wait;
        uint64_t threshold = now % (5000 * MS) < 100 * MS ? 256 * MS : MS;
        begin_wait(&waiter, PM_RUNNABLE, now - MS / 4);
        total += MS / 4;
        if (!end_if_trifling(&waiter, now) && end_wait(&waiter, threshold, now, &wait)) {
            weight += (uint64_t)wait.weights_ns[PM_QUEUED];
            stacks++;
        }
    }
    assert(is_near(weight, total, total / 8));
    assert(stacks > total / MS * 3 / 4);
}

static void the_budget_holds_and_spares_a_quiet_process(void) {
    const uint64_t price = 5 * MS, seconds = 100, threads = 1000;
    struct wait_account noisy = {0}, quiet = {0};
    static struct pm_waiter waiters[1000];
    uint64_t paid = 0, stacks = 0, now = 1000 * MS;
    for (; now < (1 + seconds) * 1000 * MS; now += 50 * MS / threads) {
        struct pm_waiter *waiter = &waiters[below(threads)];
        struct pm_wait wait;
        begin_wait(waiter, PM_SLEEPING, now - 40 * MS);
        waiter->woken_ns = now;
        if (end_wait(waiter, threshold_of(paid, &noisy, now), now, &wait)) {
            charge(&paid, price, &noisy, now);
            stacks++;
        }
    }
    assert(is_near(stacks, seconds * 200, 2000 + threads));
    assert(threshold_of(paid, &quiet, now) * 100 < threshold_of(paid, &noisy, now));
    assert(threshold_of(paid, &noisy, now + 10000 * MS) == MS);
}

static uint64_t total_within(const struct buffer *plain, uint64_t since, uint64_t until) {
    struct pm_samples *samples = pm_samples_open(plain->bytes, plain->size);
    uint64_t total = 0;
    pm_samples_keep_to(samples, since, until, 1, true);
    for (struct pm_sample sample; pm_samples_next(samples, &sample); total += sample.period)
        assert(since <= sample.time_ns - sample.period && sample.time_ns <= until);
    pm_samples_free(samples);
    return total;
}

// A thread waits in every other stretch of time, and scans come at random.
static void pieces_and_windows_count_each_moment_once(void) {
    enum { STRETCHES = 400 };
    struct switches switches = {.price_ns = 1};
    uint64_t edges[STRETCHES + 1] = {1000 * MS};
    for (int i = 0; i < STRETCHES; i++) {
        edges[i + 1] = edges[i] + MS + below(50 * MS);
        struct on_cpu thread = {0, 7, 8, edges[i]};
        if (i % 2)
            switches_take_in(&switches, &stage, thread);
        else
            switches_take_out(&stage, thread, below(2));
        for (uint64_t at = edges[i]; (at += below(40 * MS)) < edges[i + 1];)
            switches_store_pieces(&stage, MS, at);
    }
    assert(stored_count > STRETCHES / 2);
    struct sample_writer writer = {0};
    struct buffer plain = {0};
    for (size_t i = 0; i < stored_count; i++)
        sample_writer_add(&writer, &stored[i]);
    sample_writer_finish(&writer, &plain);
    for (int round = 0; round < 200; round++) {
        uint64_t since = below(edges[STRETCHES]), until = since + below(2000 * MS), wanted = 0;
        for (int i = 0; i < STRETCHES; i += 2)
            wanted += debt_of(until < edges[i + 1] ? until : edges[i + 1],
                              since > edges[i] ? since : edges[i]);
        assert(total_within(&plain, since, until) == wanted);
    }
    sample_writer_deinit(&writer);
    buffer_deinit(&plain);
}

static void the_hook_and_the_scheduler_are_left_out_of_a_stack(void) {
    stage.scheduler = (struct pm_scheduler){1000, 2000, 5000, 5100, {{0}, {1550, 1650}}};
    struct pm_sample wait = {.ip = 77}, waking = {0}, unknown = {.ip = 77};
    waits_add_kernel_frames(&stage, &wait, (uint64_t[]){9, 1500, 3000, 1600, 4000}, 5);
    assert(wait.in_kernel && wait.ip == 2999 && wait.depth == 3);
    assert(!memcmp(wait.callers, (uint64_t[]){4000, PM_CONTEXT_USER, 77}, 24));
    waits_add_kernel_frames(&stage, &waking, (uint64_t[]){9, 5050, 3000}, 3);
    assert(waking.ip == 5049 && waking.depth == 1);
    waits_add_kernel_frames(&stage, &unknown, (uint64_t[]){1500}, 1);
    assert(!unknown.in_kernel && unknown.ip == 77);
    assert(waits_true_state(&stage, PM_ON_DISK, (uint64_t[]){1500, 1600}, 2) == PM_SLEEPING);
    assert(waits_true_state(&stage, PM_ON_DISK, (uint64_t[]){1500, 1700}, 2) == PM_ON_DISK);
}

static void any_bytes_from_bpf_are_safe(void) {
    for (int round = 0; round < 20000 / SLOWNESS; round++) {
        size_t size = below(sizeof(struct pm_wait_report) + 16);
        uint8_t *bytes = malloc(size + 1);
        for (size_t i = 0; i < size; i++)
            bytes[i] = below(4) ? 0 : (uint8_t)below(below(2) ? 3 : 256);
        struct pm_occasion occasion = {.call = below(2) ? PM_CALL_WAIT : PM_CALL_WAKING};
        struct pm_sample sample = {.pid = 1, .tid = 1 + (uint32_t)below(20), .ip = below(2)};
        bool is_sound = waits_hold(&stage, &occasion, (struct span){bytes, bytes + size}, sample,
                                   (struct user_state){0});
        assert(!is_sound || size >= sizeof(struct pm_wait));
        free(bytes);
        stored_count = 0;
    }
    waits_release_older(&stage, UINT64_MAX);
    assert(!stage.holders.size && stage.counts.waits);
}

MAIN((void)0, waits_deinit(&stage), CASE(short_waits_are_weighed_without_bias),
     CASE(a_thread_with_one_short_wait_is_not_overlooked),
     CASE(a_total_is_within_one_stratum_however_the_threshold_moves),
     CASE(a_wide_stratum_is_given_up_without_bias),
     CASE(the_budget_holds_and_spares_a_quiet_process),
     CASE(pieces_and_windows_count_each_moment_once),
     CASE(the_hook_and_the_scheduler_are_left_out_of_a_stack), CASE(any_bytes_from_bpf_are_safe))
