// Empties the rings into the sink, in time order across CPUs.
//
// A pass fixes a horizon, then reads the rings' heads, then merges the records up to the horizon.
// Whatever caused one of those was written before it was stamped, so before the heads were read:
// cause always precedes effect. The horizon trails the clock a little, so that unrelated records
// are in order too, unless a CPU stalls between stamping one and publishing it.
#include "drain/state.h"

#define UNSAMPLED_INTERVAL_NS (250 * MS)
#define RELEASE_BYTES (16 << 10)  // are taken for each ring, on average, between two releases
#define RULE_WAIT_NS (3000 * MS)
#define FRAMES_WAIT_NS (20 * MS)  // for a runtime's, after the stack of a wait

static void take_procfs_records(struct pm_drain *drain, uint64_t until_ns) {
    while (drain->procfs_records_taken < drain->procfs_records.size) {
        const uint8_t *at = drain->procfs_records.bytes + drain->procfs_records_taken;
        struct procfs_record record;
        memcpy(&record, at, sizeof record);
        if (record.time_ns > until_ns)
            return;
        struct pm_entry entry = {.kind = PM_PROCFS, .time_ns = record.time_ns};
        if (record.is_urgent)
            output_hurry(&drain->sink.output, URGENT_NEWS);
        output_add_entry(&drain->sink.output, entry, at + sizeof record, record.size);
        drain->procfs_records_taken += sizeof record + record.size;
    }
    drain->procfs_records_taken = 0;
    drain->procfs_records.size = 0;
}

static void sift_down(struct ring **heap, size_t count, size_t at) {
    for (size_t child; (child = 2 * at + 1) < count; at = child) {
        if (child + 1 < count && heap[child + 1]->time_ns < heap[child]->time_ns)
            child++;
        if (heap[at]->time_ns <= heap[child]->time_ns)
            return;
        struct ring *later = heap[at];
        heap[at] = heap[child];
        heap[child] = later;
    }
}

static bool has_due_record(struct pm_drain *drain, struct ring *ring) {
    return ring_peek(ring, &drain->sink.counts.malformed) && ring->time_ns <= drain->horizon_ns;
}

// Gives the kernel back the room of what has been taken. Unwinding is the one slow step, so it is
// left out while any ring is close to overflowing.
static void release_rings(struct pm_drain *drain) {
    bool is_pressed = false;
    for (size_t i = 0; i < drain->ring_count; i++) {
        struct ring *ring = &drain->rings[i];
        bool was_full = ring_release(ring);
        if (ring->kind == PM_RING_OF_STACKS) {  // BPF counts what that has no room for
            if (was_full && drain->sink.switches.price_ns)
                switches_forget_waits(&drain->sink.waits);
            continue;
        }
        ring->has_overflowed |= was_full;
        is_pressed |= ring_is_nearly_full(ring);
    }
    drain->sink.unwinder.must_hurry = is_pressed;
}

static void merge(struct pm_drain *drain) {
    struct ring **heap = drain->heap;
    size_t count = 0, unreleased = 0;
    for (size_t i = 0; i < drain->ring_count; i++)
        if (has_due_record(drain, &drain->rings[i]))
            heap[count++] = &drain->rings[i];
    for (size_t i = count / 2; i--;)
        sift_down(heap, count, i);
    while (count) {
        struct ring *ring = heap[0];
        if (drain->procfs_records.size)
            take_procfs_records(drain, ring->time_ns);
        sink_take(&drain->sink, ring);
        unreleased += ring->record->size;
        ring_skip(ring);
        if (unreleased >= drain->ring_count * RELEASE_BYTES) {
            release_rings(drain);
            unreleased = 0;
        }
        if (!has_due_record(drain, ring))
            heap[0] = heap[--count];
        sift_down(heap, count, 0);
    }
    take_procfs_records(drain, drain->horizon_ns);
    release_rings(drain);
    drain->sink.unwinder.must_hurry = false;
}

static void take_overflow(struct sink *sink, uint64_t since_ns, uint64_t until_ns) {
    output_add_overflow(&sink->output, since_ns, until_ns);
    sink->unwinder.maps.lossy_until_ns = until_ns;
    held_stacks_end_calls(&sink->held_stacks);
}

static void tend_unwinder(struct pm_drain *drain) {
    struct sink *sink = &drain->sink;
    sink_take_unwound(sink,
                      drain->horizon_ns > RULE_WAIT_NS ? drain->horizon_ns - RULE_WAIT_NS : 0);
    if (unwinder_batch_due_ns(&sink->unwinder) <= drain->horizon_ns)
        eventfd_write(drain->asking_fd, 1);
    sink->wakes_tracker |= sink->unwinder.maps.unknown_pids.size > 0;
}

// The kernel's LOST comes only with the next record, which may be never, and does not say since
// when. So a ring of map events that is found full is taken to have overflowed.
static void pass(struct pm_drain *drain) {
    struct sink *sink = &drain->sink;
    uint64_t since_ns = drain->horizon_ns;
    drain->horizon_ns = now_ns() - TRAIL_NS;
    bool maps_overflowed = false;
    bool is_under_pressure = false;
    for (size_t i = 0; i < drain->ring_count; i++) {
        struct ring *ring = &drain->rings[i];
        ring_refresh(ring);
        if (ring->kind == PM_RING_OF_SAMPLES)
            is_under_pressure |= ring_is_half_full(ring);
        else if (ring->kind == PM_RING_OF_MAP_EVENTS)
            maps_overflowed |= ring_is_full(ring);
    }
    if (is_under_pressure && sink->unwinder.is_on)
        eventfd_write(drain->pressure_fd, 1);
    if (maps_overflowed)
        take_overflow(sink, since_ns, drain->horizon_ns);
    merge(drain);
    for (size_t i = 0; i < drain->ring_count; i++) {
        if (!drain->rings[i].has_overflowed)
            continue;
        drain->rings[i].has_overflowed = false;
        sink->counts.overflows++;
        unsampled_forget_cpu(&sink->unsampled, drain->rings[i].cpu);
        maps_overflowed |= drain->rings[i].kind == PM_RING_OF_MAP_EVENTS;
    }
    if (maps_overflowed)
        take_overflow(sink, drain->horizon_ns, now_ns());
    budgets_review(&sink->budgets, drain->horizon_ns, &sink->output);
    held_stacks_sweep(&sink->held_stacks, drain->horizon_ns);
    sink->time_ns = drain->horizon_ns;
    waits_release_older(&sink->waits, drain->horizon_ns - FRAMES_WAIT_NS);
    tend_unwinder(drain);
    for (int channel = 0; channel < PM_CHANNELS; channel++) {
        if (sink->notices.has_news[channel])
            eventfd_write(drain->notice_fds[channel], 1);
        sink->notices.has_news[channel] = false;
    }
}

void drain_step(struct pm_drain *drain) {
    struct sink *sink = &drain->sink;
    pass(drain);
    output_check_clock(&sink->output, drain->horizon_ns);
    if (sink->unsampled.is_on &&
        sink->unsampled.flushed_ns + UNSAMPLED_INTERVAL_NS <= drain->horizon_ns)
        sink_flush_unsampled(sink, drain->horizon_ns, false);
    output_queue_due(&sink->output, drain->horizon_ns, drain->may_idle);
}

void drain_lock_at_present(struct pm_drain *drain) {
    // Lets the horizon pass the present.
    nanosleep(&(struct timespec){.tv_nsec = TRAIL_NS}, NULL);
    pthread_mutex_lock(&drain->lock);
    if (drain->sink.output.has_file[JOURNAL_FILE])
        pass(drain);
}
