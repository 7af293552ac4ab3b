// Runs the drain's two threads, and decides how long the draining one may sleep.
#include "drain/state.h"

// A wake-up for each map event would cost the target an interrupt each, so the rings are looked at
// by the clock: often while programs are being launched, since their files may be about to vanish.
#define QUIET_POLL_MS 25
#define LAUNCH_POLL_MS 4
#define LAUNCH_NS (100 * MS)
// After a lull the drain goes idle, and the probe's wakeup event tells of the next map event.
// Samples wake nobody, so while any could make a notice, or is about to ask for a rule, the sleep
// is short.
#define LULL_NS (300 * MS)  // longer than the interval between wakeup events
#define IDLE_MS 500
#define SHORT_IDLE_MS 100

void pm_drain_allow_idle(struct pm_drain *drain) {
    pthread_mutex_lock(&drain->lock);
    drain->may_idle = true;
    pthread_mutex_unlock(&drain->lock);
}

void pm_drain_expect_launch(struct pm_drain *drain) {
    pthread_mutex_lock(&drain->lock);
    drain->sink.launch_ns = now_ns();
    eventfd_write(drain->wake_fd, 1);
    pthread_mutex_unlock(&drain->lock);
}

static bool has_unread_map_events(const struct pm_drain *drain) {
    for (size_t i = 0; i < drain->ring_count; i++) {
        const struct ring *ring = &drain->rings[i];
        if (ring->kind == PM_RING_OF_MAP_EVENTS && ring->tail != ring->head)
            return true;
    }
    return false;
}

// How long an idle drain may sleep: until unwind rules or a block of samples are due.
static int idle_ms(const struct pm_drain *drain) {
    const struct sink *sink = &drain->sink;
    uint64_t time_ns = drain->horizon_ns;
    uint64_t ms = sink->notices.spotted ? SHORT_IDLE_MS : IDLE_MS;

    uint64_t rules_ns = unwinder_batch_due_ns(&sink->unwinder);
    uint64_t rules_ms = SHORT_IDLE_MS;
    if (rules_ns >= time_ns + SHORT_IDLE_MS * MS)
        rules_ms = (rules_ns - time_ns) / MS + 1;
    if (rules_ms < ms)
        ms = rules_ms;

    const struct pm_block *samples = &sink->output.samples.block;
    uint64_t samples_ms = (samples->first_ns + SAMPLE_WAIT_NS - time_ns) / MS + 1;
    if (samples->count && samples_ms < ms)
        ms = samples_ms;
    return (int)ms;
}

static int wait_ms(const struct pm_drain *drain) {
    const struct sink *sink = &drain->sink;
    uint64_t time_ns = drain->horizon_ns;
    if (sink->launch_ns + LAUNCH_NS > time_ns)
        return LAUNCH_POLL_MS;
    bool has_work = drain->procfs_records.size || sink->output.haste || sink->budgets.shed_count;
    if (!drain->may_idle || has_work || sink->active_ns + LULL_NS > time_ns)
        return QUIET_POLL_MS;
    // A wakeup event may lie beyond the horizon.
    return has_unread_map_events(drain) ? LAUNCH_POLL_MS : idle_ms(drain);
}

void pm_drain_run(struct pm_drain *drain) {
    struct buffer polls = {0};  // a copy, since rings may be added while we wait
    heartbeat_busy(&drain->heartbeat);
    pthread_mutex_lock(&drain->lock);
    do {
        drain_step(drain);
        if (drain->sink.wakes_tracker)
            eventfd_write(drain->stored_fd, 1);
        drain->sink.wakes_tracker = false;
        int ms = wait_ms(drain);
        drain->is_idle = ms > QUIET_POLL_MS;
        buffer_clear(&polls);
        buffer_add(&polls, drain->polls, (drain->ring_count + 1) * sizeof(struct pollfd));
        pthread_mutex_unlock(&drain->lock);

        struct pollfd *fds = (struct pollfd *)polls.bytes;
        heartbeat_idle(&drain->heartbeat);
        int ready = poll(fds, polls.size / sizeof *fds, ms);
        heartbeat_busy(&drain->heartbeat);
        if (ready > 0 && fds[0].revents)
            eventfd_read(fds[0].fd, &(eventfd_t){0});
        pthread_mutex_lock(&drain->lock);
        drain->is_idle = false;
    } while (!drain->is_stopping);
    pthread_mutex_unlock(&drain->lock);
    heartbeat_idle(&drain->heartbeat);
    buffer_deinit(&polls);
}

void pm_drain_write_blocks(struct pm_drain *drain) {
    block_writer_run(&drain->writer);
}

void pm_drain_stop(struct pm_drain *drain) {
    pthread_mutex_lock(&drain->lock);
    drain->is_stopping = true;
    eventfd_write(drain->wake_fd, 1);
    pthread_mutex_unlock(&drain->lock);
    block_writer_stop(&drain->writer);
}

uint64_t pm_drain_busy_since_ns(const struct pm_drain *drain) {
    return heartbeat_read(&drain->heartbeat);
}

uint64_t pm_drain_writing_since_ns(const struct pm_drain *drain) {
    return heartbeat_read(&drain->writer.heartbeat);
}
