// Empties the rings into the sink, in time order across CPUs.
//
// A pass fixes a horizon, then reads the rings' heads, then merges the records up to the horizon.
// Whatever caused one of those was written before it was stamped, so before the heads were read:
// cause always precedes effect. The horizon trails the clock a little, so that unrelated records
// are in order too, unless a CPU stalls between stamping one and publishing it.
#include "drain.h"

#include <errno.h>
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>

#define TRAIL_NS (MS / 5)
#define JOURNAL_WAIT_NS (20 * MS)
#define ROUTINE_WAIT_NS (400 * MS)
#define SETTLE_NS (250 * MS)
#define RULE_WAIT_NS (3000 * MS)
#define FLUSH_WAIT_NS (1500 * MS)

struct procfs_record {
    uint64_t time_ns, size;  // followed by the text
};

// Whoever holds it borrows the drain's priority, or a busy machine could stall both.
static void init_lock(pthread_mutex_t *lock) {
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setprotocol(&attributes, PTHREAD_PRIO_INHERIT);
    if (pthread_mutex_init(lock, &attributes)) pthread_mutex_init(lock, NULL);
    pthread_mutexattr_destroy(&attributes);
}

struct pm_drain *pm_drain_new(int stored_fd, int files_fd, int generated_fd) {
    struct pm_drain *drain = malloc(sizeof *drain);
    if (!drain) return NULL;
    *drain = (struct pm_drain){
        .unwound = PTHREAD_COND_INITIALIZER,
        .stored_fd = stored_fd,
        .notice_fds = {files_fd, generated_fd},
        .wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
        .polls = malloc(sizeof(struct pollfd)),
        .horizon_ns = now_ns() - TRAIL_NS,
        .sink = {.sample_file.fd = -1, .journal_file.fd = -1},
    };
    init_lock(&drain->lock);
    if (drain->wake_fd < 0 || !drain->polls) {
        pm_drain_free(drain);
        return NULL;
    }
    drain->polls[0] = (struct pollfd){.fd = drain->wake_fd, .events = POLLIN};
    return drain;
}

void pm_drain_free(struct pm_drain *drain) {
    for (size_t i = 0; i < drain->ring_count; i++) ring_deinit(&drain->rings[i]);
    if (drain->wake_fd >= 0) close(drain->wake_fd);
    free(drain->rings);
    free(drain->heap);
    free(drain->polls);
    buffer_deinit(&drain->procfs_records);
    sink_deinit(&drain->sink);
    free(drain);
}

static bool make_room_for_ring(struct pm_drain *drain) {
    size_t count = drain->ring_count + 1;
    struct ring *rings = realloc(drain->rings, count * sizeof *rings);
    if (rings) drain->rings = rings;
    struct ring **heap = realloc(drain->heap, count * sizeof *heap);
    if (heap) drain->heap = heap;
    struct pollfd *polls = realloc(drain->polls, (count + 1) * sizeof *polls);
    if (polls) drain->polls = polls;
    return rings && heap && polls;
}

int pm_drain_add_ring(struct pm_drain *drain, int fd, size_t size, uint32_t cpu, bool samples) {
    pthread_mutex_lock(&drain->lock);
    int error = -ENOMEM;
    if (make_room_for_ring(drain)) error = ring_init(&drain->rings[drain->ring_count], fd, size, cpu, samples);
    if (!error) drain->polls[++drain->ring_count] = (struct pollfd){.fd = fd, .events = POLLIN};
    pthread_mutex_unlock(&drain->lock);
    return error;
}

int pm_drain_add_event(struct pm_drain *drain, uint64_t id, uint16_t event, uint64_t period, uint16_t fields,
                       uint8_t round) {
    pthread_mutex_lock(&drain->lock);
    int error = sink_add_source(&drain->sink, id, event, period, fields, round);
    pthread_mutex_unlock(&drain->lock);
    return error;
}

void pm_drain_scale_event(struct pm_drain *drain, uint64_t id, double scale) {
    pthread_mutex_lock(&drain->lock);
    sink_scale_source(&drain->sink, id, scale);
    pthread_mutex_unlock(&drain->lock);
}

void pm_drain_forget_events(struct pm_drain *drain) {
    pthread_mutex_lock(&drain->lock);
    sink_forget_sources(&drain->sink);
    pthread_mutex_unlock(&drain->lock);
}

int pm_drain_watch_births(struct pm_drain *drain, bool on) {
    pthread_mutex_lock(&drain->lock);
    int error = sink_watch_births(&drain->sink, on);
    pthread_mutex_unlock(&drain->lock);
    return error;
}

uint8_t pm_drain_take_births(struct pm_drain *drain, uint32_t tid) {
    pthread_mutex_lock(&drain->lock);
    uint8_t what = sink_take_births(&drain->sink, tid);
    pthread_mutex_unlock(&drain->lock);
    return what;
}

int pm_drain_add_procfs_record(struct pm_drain *drain, const uint8_t *text, size_t size) {
    pthread_mutex_lock(&drain->lock);
    bool fits = buffer_reserve(&drain->procfs_records, sizeof(struct procfs_record) + size);
    if (fits) {
        buffer_add(&drain->procfs_records, &(struct procfs_record){now_ns(), size}, sizeof(struct procfs_record));
        buffer_add(&drain->procfs_records, text, size);
    }
    drain_wake(drain);
    pthread_mutex_unlock(&drain->lock);
    return fits ? 0 : -ENOMEM;
}

static void take_procfs_records(struct pm_drain *drain, uint64_t until_ns) {
    while (drain->procfs_records_taken < drain->procfs_records.size) {
        const uint8_t *at = drain->procfs_records.bytes + drain->procfs_records_taken;
        struct procfs_record procfs_record;
        memcpy(&procfs_record, at, sizeof procfs_record);
        if (procfs_record.time_ns > until_ns) return;
        sink_take_procfs_record(&drain->sink, procfs_record.time_ns, at + sizeof procfs_record, procfs_record.size);
        drain->procfs_records_taken += sizeof procfs_record + procfs_record.size;
    }
    drain->procfs_records_taken = drain->procfs_records.size = 0;
}

static void sift_down(struct ring **heap, size_t count, size_t at) {
    for (size_t child; (child = 2 * at + 1) < count; at = child) {
        if (child + 1 < count && heap[child + 1]->time_ns < heap[child]->time_ns) child++;
        if (heap[at]->time_ns <= heap[child]->time_ns) return;
        struct ring *later = heap[at];
        heap[at] = heap[child];
        heap[child] = later;
    }
}

static bool has_due_record(struct pm_drain *drain, struct ring *ring) {
    return ring_peek(ring, &drain->sink.progress.malformed) && ring->time_ns <= drain->horizon_ns;
}

static void merge(struct pm_drain *drain) {
    struct ring **heap = drain->heap;
    size_t count = 0;
    for (size_t i = 0; i < drain->ring_count; i++)
        if (has_due_record(drain, &drain->rings[i])) heap[count++] = &drain->rings[i];
    for (size_t i = count / 2; i--;) sift_down(heap, count, i);
    while (count) {
        struct ring *ring = heap[0];
        if (drain->procfs_records.size) take_procfs_records(drain, ring->time_ns);
        sink_take(&drain->sink, ring);
        ring_skip(ring);
        if (!has_due_record(drain, ring)) heap[0] = heap[--count];
        sift_down(heap, count, 0);
    }
    take_procfs_records(drain, drain->horizon_ns);
}

static void take_overflow(struct sink *sink, uint64_t since_ns, uint64_t until_ns) {
    sink_take_overflow(sink, since_ns, until_ns);
    sink->unwinder.maps.lossy_until_ns = until_ns;
}

static void tend_unwinder(struct pm_drain *drain) {
    struct sink *sink = &drain->sink;
    sink_take_unwound(sink, drain->horizon_ns > RULE_WAIT_NS ? drain->horizon_ns - RULE_WAIT_NS : 0);
    if (unwinder_batch_due_ns(&sink->unwinder) <= drain->horizon_ns) eventfd_write(drain->asking_fd, 1);
    sink->stored |= sink->unwinder.maps.unknown_pids.size > 0;  // which wakes the tracker
}

// The kernel's LOST comes only with the next record, which may be never, and does not say since
// when. So a ring of map events that is found full is taken to have overflowed.
static void pass(struct pm_drain *drain) {
    struct sink *sink = &drain->sink;
    uint64_t since_ns = drain->horizon_ns;
    drain->horizon_ns = now_ns() - TRAIL_NS;
    bool maps_overflowed = false, is_under_pressure = false;
    for (size_t i = 0; i < drain->ring_count; i++) {
        ring_refresh(&drain->rings[i]);
        maps_overflowed |= !drain->rings[i].holds_samples && ring_is_full(&drain->rings[i]);
        is_under_pressure |= drain->rings[i].holds_samples && ring_is_half_full(&drain->rings[i]);
    }
    if (is_under_pressure && sink->unwinder.is_on) eventfd_write(drain->pressure_fd, 1);
    if (maps_overflowed) take_overflow(sink, since_ns, drain->horizon_ns);
    merge(drain);
    for (size_t i = 0; i < drain->ring_count; i++) {
        if (!ring_release(&drain->rings[i])) continue;
        sink->progress.overflows++;
        unsampled_forget_cpu(&sink->unsampled, drain->rings[i].cpu);
        maps_overflowed |= !drain->rings[i].holds_samples;
    }
    if (maps_overflowed) take_overflow(sink, drain->horizon_ns, now_ns());
    tend_unwinder(drain);
    for (int channel = 0; channel < PM_CHANNELS; channel++) {
        if (sink->notices.has_news[channel]) eventfd_write(drain->notice_fds[channel], 1);
        sink->notices.has_news[channel] = false;
    }
}

static void report_progress(struct pm_drain *drain, struct pm_progress *progress) {
    *progress = drain->sink.progress;
    progress->lost_notices = drain->sink.notices.lost[PM_FILES];
    progress->lost_generated = drain->sink.notices.lost[PM_GENERATED];
    progress->waiting_samples = drain->sink.samples.block.count + drain->sink.unwinder.waiting;
    progress->waiting_samples -= drain->sink.unsampled_records;
    progress->waiting_data_samples += drain->sink.unwinder.waiting_data;
    progress->stacks = drain->sink.unwinder.counts;
    progress->waiting_map_events = drain->sink.journal_events;
    progress->sample_bytes = drain->sink.sample_file.size;
    progress->journal_bytes = drain->sink.journal_file.size;
}

static bool has_waited(const struct pm_drain *drain, const struct pm_block *block, uint64_t wait_ns) {
    return block->count && block->first_ns + wait_ns <= drain->horizon_ns;
}

static void store(struct pm_drain *drain, bool everything) {
    struct sink *sink = &drain->sink;
    bool is_urgent = sink->has_news || !drain->may_idle;  // with no bell, samples are all that tells of some things
    uint64_t journal_wait_ns = is_urgent ? JOURNAL_WAIT_NS : sink->has_routine_news ? ROUTINE_WAIT_NS : SAMPLE_WAIT_NS;
    if (sink->unsampled.is_on && (everything || sink->unsampled.settled_ns + SETTLE_NS <= drain->horizon_ns))
        sink_settle_unsampled(sink, drain->horizon_ns, false);
    if (everything || has_waited(drain, &sink->samples.block, SAMPLE_WAIT_NS)) sink_store_samples(sink);
    else if (has_waited(drain, &sink->journal.block, journal_wait_ns)) sink_store_journal(sink);
    const struct pm_block *waiting = &sink->journal.block;
    sink->progress.journalled_ns = waiting->count ? waiting->first_ns - 1 : drain->horizon_ns;
}

void drain_step(struct pm_drain *drain) {
    pass(drain);
    sink_check_clock(&drain->sink, drain->horizon_ns);
    store(drain, false);
}

static void lock_at_present(struct pm_drain *drain) {
    nanosleep(&(struct timespec){.tv_nsec = TRAIL_NS}, NULL);  // for the horizon to pass the present
    pthread_mutex_lock(&drain->lock);
    if (drain->sink.journal_file.fd >= 0) pass(drain);
}

void pm_drain_glance(struct pm_drain *drain) {
    lock_at_present(drain);
    pthread_mutex_unlock(&drain->lock);
}

void pm_drain_measure_unsampled(struct pm_drain *drain, uint16_t event, uint64_t period_ns) {
    lock_at_present(drain);
    struct unsampled *unsampled = &drain->sink.unsampled;
    if (unsampled->is_on && !period_ns) sink_settle_unsampled(&drain->sink, drain->horizon_ns, true);
    buffer_clear(&unsampled->running);
    unsampled->is_on = period_ns;
    unsampled->event = event;
    unsampled->period_ns = period_ns;
    pthread_mutex_unlock(&drain->lock);
}

static void finish_unwinding(struct pm_drain *drain) {
    uint64_t deadline_ns = now_ns() + FLUSH_WAIT_NS;
    struct timespec deadline = {(time_t)(deadline_ns / (1000 * MS)), (long)(deadline_ns % (1000 * MS))};
    for (int error = 0; drain->sink.unwinder.first && !error;) {
        eventfd_write(drain->asking_fd, 1);
        error = pthread_cond_clockwait(&drain->unwound, &drain->lock, CLOCK_MONOTONIC, &deadline);
    }
    sink_take_unwound(&drain->sink, UINT64_MAX);
}

void pm_drain_flush(struct pm_drain *drain, int samples_fd, int journal_fd, struct pm_progress *progress) {
    lock_at_present(drain);
    struct sink *sink = &drain->sink;
    finish_unwinding(drain);
    store(drain, true);
    report_progress(drain, progress);
    if (journal_fd >= 0) {
        sink->is_halted = false;
        sink->progress.error = 0;
        sink->sample_file.fd = samples_fd;
        sink->journal_file.fd = journal_fd;
        sink->sample_file.size = sink->journal_file.size = 0;
    }
    pthread_mutex_unlock(&drain->lock);
}

void pm_drain_progress(struct pm_drain *drain, struct pm_progress *progress) {
    pthread_mutex_lock(&drain->lock);
    if (drain->is_idle) drain_step(drain);
    report_progress(drain, progress);
    pthread_mutex_unlock(&drain->lock);
}

void pm_drain_halt(struct pm_drain *drain) {
    pthread_mutex_lock(&drain->lock);
    drain->sink.is_halted = true;
    pthread_mutex_unlock(&drain->lock);
}

size_t pm_drain_take_notices(struct pm_drain *drain, int channel, uint8_t *to, size_t room) {
    pthread_mutex_lock(&drain->lock);
    struct sink *sink = &drain->sink;
    struct journal *notices = &sink->notices.waiting[channel];
    uint32_t count = notices->block.count;
    size_t size = count ? journal_size(notices) : 0;
    if (size && size <= room) {
        journal_finish(notices, &sink->plain);
        if (sink->plain.failed) {
            sink->notices.lost[channel] += count;
            size = 0;
        } else {
            memcpy(to, sink->plain.bytes, size);
        }
    }
    pthread_mutex_unlock(&drain->lock);
    return size;
}

int pm_drain_spot(struct pm_drain *drain, uint32_t pid, uint8_t round, bool steadily) {
    pthread_mutex_lock(&drain->lock);
    int error = notices_spot(&drain->sink.notices, pid, round, steadily);
    drain_wake(drain);
    pthread_mutex_unlock(&drain->lock);
    return error;
}

size_t pm_drain_hot_pages(struct pm_drain *drain, struct pm_hot_page *to) {
    pthread_mutex_lock(&drain->lock);
    size_t count = hot_pages_read(&drain->sink.hot_pages, to);
    pthread_mutex_unlock(&drain->lock);
    return count;
}
