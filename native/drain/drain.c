// Makes and frees the drain, and passes Python's calls to its stages under its lock.
#include "drain/state.h"

#include <errno.h>
#include <unistd.h>

struct pm_drain *pm_drain_new(int stored_fd, int files_fd, int generated_fd) {
    struct pm_drain *drain = malloc(sizeof *drain);
    if (!drain)
        return NULL;
    *drain = (struct pm_drain){
        .unwound = PTHREAD_COND_INITIALIZER,
        .stored_fd = stored_fd,
        .notice_fds = {files_fd, generated_fd},
        .wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
        .polls = malloc(sizeof(struct pollfd)),
        .horizon_ns = now_ns() - TRAIL_NS,
        .sink.output.writer = &drain->writer,
        .sink.runtimes.python.functions = &drain->sink.runtimes.functions,
        .sink.unwinder.java.functions = &drain->sink.runtimes.functions,
        .sink.waits = {.store = sink_store_wait, .context = &drain->sink},
    };
    lock_init(&drain->lock);
    block_writer_init(&drain->writer, stored_fd);
    if (drain->wake_fd < 0 || !drain->polls) {
        pm_drain_free(drain);
        return NULL;
    }
    drain->polls[0] = (struct pollfd){.fd = drain->wake_fd, .events = POLLIN};
    return drain;
}

void pm_drain_free(struct pm_drain *drain) {
    for (size_t i = 0; i < drain->ring_count; i++)
        ring_deinit(&drain->rings[i]);
    if (drain->wake_fd >= 0)
        close(drain->wake_fd);
    free(drain->rings);
    free(drain->heap);
    free(drain->polls);
    buffer_deinit(&drain->procfs_records);
    sink_deinit(&drain->sink);
    block_writer_deinit(&drain->writer);
    free(drain);
}

static bool make_room_for_ring(struct pm_drain *drain) {
    size_t count = drain->ring_count + 1;
    struct ring *rings = realloc(drain->rings, count * sizeof *rings);
    if (rings)
        drain->rings = rings;
    struct ring **heap = realloc(drain->heap, count * sizeof *heap);
    if (heap)
        drain->heap = heap;
    struct pollfd *polls = realloc(drain->polls, (count + 1) * sizeof *polls);
    if (polls)
        drain->polls = polls;
    return rings && heap && polls;
}

int pm_drain_add_ring(struct pm_drain *drain, int fd, size_t size, uint32_t cpu,
                      enum pm_ring kind) {
    pthread_mutex_lock(&drain->lock);
    int error = -ENOMEM;
    if (make_room_for_ring(drain))
        error = ring_init(&drain->rings[drain->ring_count], fd, size, cpu, kind);
    if (!error)
        drain->polls[++drain->ring_count] = (struct pollfd){.fd = fd, .events = POLLIN};
    pthread_mutex_unlock(&drain->lock);
    return error;
}

int pm_drain_add_event(struct pm_drain *drain, uint64_t id, uint16_t event, uint64_t period,
                       uint32_t fields, uint8_t round) {
    struct sampling_event added = {
        .id = id,
        .period = period,
        .scale = 1,
        .fields = fields,
        .number = event,
        .round = round,
    };
    pthread_mutex_lock(&drain->lock);
    int error = thread_table_add_round(&drain->sink.threads, round);
    if (!error)
        error = event_table_add(&drain->sink.events, added);
    pthread_mutex_unlock(&drain->lock);
    return error;
}

void pm_drain_scale_event(struct pm_drain *drain, uint64_t id, double scale) {
    pthread_mutex_lock(&drain->lock);
    struct sampling_event *event = event_table_find(&drain->sink.events, id);
    if (event)
        event->scale = scale;
    pthread_mutex_unlock(&drain->lock);
}

void pm_drain_forget_events(struct pm_drain *drain) {
    pthread_mutex_lock(&drain->lock);
    event_table_deinit(&drain->sink.events);
    thread_table_forget_rounds(&drain->sink.threads);
    pthread_mutex_unlock(&drain->lock);
}

void pm_drain_read_python(struct pm_drain *drain, int settings_fd) {
    pthread_mutex_lock(&drain->lock);
    drain->sink.runtimes.is_on = true;
    drain->sink.runtimes.settings_fd = settings_fd;
    pthread_mutex_unlock(&drain->lock);
}

int pm_drain_watch_births(struct pm_drain *drain, bool on) {
    pthread_mutex_lock(&drain->lock);
    int error = thread_table_watch_births(&drain->sink.threads, on);
    pthread_mutex_unlock(&drain->lock);
    return error;
}

uint8_t pm_drain_take_births(struct pm_drain *drain, uint32_t tid) {
    pthread_mutex_lock(&drain->lock);
    uint8_t what = thread_table_take_births(&drain->sink.threads, tid);
    pthread_mutex_unlock(&drain->lock);
    return what;
}

int pm_drain_add_procfs_record(struct pm_drain *drain, const uint8_t *text, size_t size,
                               bool is_urgent) {
    pthread_mutex_lock(&drain->lock);
    struct procfs_record record = {now_ns(), size, is_urgent};
    bool fits = buffer_reserve(&drain->procfs_records, sizeof record + size);
    if (fits) {
        buffer_add(&drain->procfs_records, &record, sizeof record);
        buffer_add(&drain->procfs_records, text, size);
    }
    drain_wake(drain);
    pthread_mutex_unlock(&drain->lock);
    return fits ? 0 : -ENOMEM;
}

void pm_drain_add_familiar_file(struct pm_drain *drain, uint64_t inode, uint64_t identity) {
    pthread_mutex_lock(&drain->lock);
    notices_add_familiar_file(&drain->sink.notices, inode, identity);
    pthread_mutex_unlock(&drain->lock);
}

void pm_drain_forget_familiar_files(struct pm_drain *drain) {
    pthread_mutex_lock(&drain->lock);
    notices_forget_familiar_files(&drain->sink.notices);
    pthread_mutex_unlock(&drain->lock);
}

void pm_drain_glance(struct pm_drain *drain) {
    drain_lock_at_present(drain);
    pthread_mutex_unlock(&drain->lock);
}

void pm_drain_measure_unsampled(struct pm_drain *drain, uint16_t event, uint64_t period_ns) {
    drain_lock_at_present(drain);
    struct unsampled *unsampled = &drain->sink.unsampled;
    if (unsampled->is_on && !period_ns)
        sink_flush_unsampled(&drain->sink, drain->horizon_ns, true);
    buffer_clear(&unsampled->running);
    unsampled->is_on = period_ns;
    unsampled->event = event;
    unsampled->period_ns = period_ns;
    pthread_mutex_unlock(&drain->lock);
}

size_t pm_drain_take_notices(struct pm_drain *drain, int channel, uint8_t *to, size_t room) {
    pthread_mutex_lock(&drain->lock);
    size_t size = notices_hand_over(&drain->sink.notices, channel, to, room);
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

void pm_drain_note_tracked(struct pm_drain *drain, uint64_t time_ns) {
    pthread_mutex_lock(&drain->lock);
    drain->sink.budgets.tracked_ns = time_ns;
    pthread_mutex_unlock(&drain->lock);
}
