// The drain's own thread, and how long it may sleep.
#include <sys/eventfd.h>

#include "drain.h"

// A wake-up for each map event would cost the target an interrupt each, so the rings are looked at
// by the clock: often while programs are being launched, since their files may be about to vanish.
#define QUIET_POLL_MS 25
#define LAUNCH_POLL_MS 4
#define LAUNCH_NS (100 * MS)
// After a lull the probe's bell tells of the next. Samples ring no bell, so while any could make a
// notice, or is about to ask for a rule, the doze is short.
#define LULL_NS (300 * MS)  // longer than the bell's interval
#define IDLE_MS 500
#define SHORT_IDLE_MS 100

void drain_wake(struct pm_drain *drain) {
    if (drain->is_idle) eventfd_write(drain->wake_fd, 1);
    drain->is_idle = false;
}

void pm_drain_allow_idle(struct pm_drain *drain) {
    pthread_mutex_lock(&drain->lock);
    drain->may_idle = true;
    pthread_mutex_unlock(&drain->lock);
}

static int wait_ms(const struct pm_drain *drain) {
    const struct sink *sink = &drain->sink;
    uint64_t time_ns = drain->horizon_ns;
    if (sink->launch_ns + LAUNCH_NS > time_ns) return LAUNCH_POLL_MS;
    bool has_work = drain->procfs_records.size || sink->has_news || sink->has_routine_news;
    if (!drain->may_idle || has_work || sink->stirred_ns + LULL_NS > time_ns) return QUIET_POLL_MS;
    for (size_t i = 0; i < drain->ring_count; i++)  // a bell may lie beyond the horizon
        if (!drain->rings[i].holds_samples && drain->rings[i].tail != drain->rings[i].head) return LAUNCH_POLL_MS;
    uint64_t idle_ms = sink->notices.spotted ? SHORT_IDLE_MS : IDLE_MS;
    uint64_t batch_ns = unwinder_batch_due_ns(&sink->unwinder);
    uint64_t batch_ms = batch_ns < time_ns + SHORT_IDLE_MS * MS ? SHORT_IDLE_MS : (batch_ns - time_ns) / MS + 1;
    if (batch_ms < idle_ms) idle_ms = batch_ms;
    uint64_t due_ms = (sink->samples.block.first_ns + SAMPLE_WAIT_NS - time_ns) / MS + 1;
    return (int)(sink->samples.block.count && due_ms < idle_ms ? due_ms : idle_ms);
}

void pm_drain_run(struct pm_drain *drain) {
    struct buffer polls = {0};  // a copy, since rings may be added while we wait
    pthread_mutex_lock(&drain->lock);
    do {
        drain_step(drain);
        if (drain->sink.stored) eventfd_write(drain->stored_fd, 1);
        drain->sink.stored = false;
        int ms = wait_ms(drain);
        drain->is_idle = ms > QUIET_POLL_MS;
        buffer_clear(&polls);
        buffer_add(&polls, drain->polls, (drain->ring_count + 1) * sizeof(struct pollfd));
        pthread_mutex_unlock(&drain->lock);

        struct pollfd *fds = (struct pollfd *)polls.bytes;
        if (poll(fds, polls.size / sizeof *fds, ms) > 0 && fds[0].revents) eventfd_read(fds[0].fd, &(eventfd_t){0});
        pthread_mutex_lock(&drain->lock);
        drain->is_idle = false;
    } while (!drain->is_stopping);
    pthread_mutex_unlock(&drain->lock);
    buffer_deinit(&polls);
}

void pm_drain_stop(struct pm_drain *drain) {
    pthread_mutex_lock(&drain->lock);
    drain->is_stopping = true;
    eventfd_write(drain->wake_fd, 1);
    pthread_mutex_unlock(&drain->lock);
}
