// The drain against a disk that stalls or fails. Built with ASan and UBSan.
// Usage: block_writer_test CASE
#include <errno.h>
#include <semaphore.h>
#include <sys/syscall.h>

#include "fake_rings.h"

static bool is_stalled;  // the next write waits for `may_go_on`, and then fails with `stall_error`
static int stall_error;
static sem_t has_stalled, may_go_on;

// Takes the place of libc's.
ssize_t pwrite(int fd, const void *bytes, size_t size, off_t offset) {
    if (__atomic_exchange_n(&is_stalled, false, __ATOMIC_SEQ_CST)) {
        sem_post(&has_stalled);
        sem_wait(&may_go_on);
        errno = stall_error;
        if (errno)
            return -1;
    }
    return syscall(SYS_pwrite64, fd, bytes, size, offset);
}

static pthread_t drainer, writer;

static void start_threads(void) {
    sem_init(&has_stalled, 0, 0);
    sem_init(&may_go_on, 0, 0);
    set_up();
    drainer = start(run_drain);
    writer = start(run_writer);
    // The first step of a drain journals the clock.
    while (!progress.journal_bytes)
        flush();
}

static void stop_threads(void) {
    pm_drain_stop(drain);
    assert(!pthread_join(drainer, NULL) && !pthread_join(writer, NULL));
    assert(!pm_drain_busy_since_ns(drain) && !pm_drain_writing_since_ns(drain));
    pm_drain_free(drain);
}

// Returns once the write of a journal block with one mmap, of time 1, is stuck.
static void stall(void) {
    __atomic_store_n(&is_stalled, true, __ATOMIC_SEQ_CST);
    assert(publish_mmap(1, "/first"));
    sem_wait(&has_stalled);
}

static void *flush_apart(void *result) {
    pm_drain_flush(drain, NULL, result);
    return NULL;
}

static void the_writers_thread_stores_blocks_unasked_and_wakes_the_tracker(void) {
    assert(publish_sample(0, 7, 1));
    while (!progress.samples) {
        eventfd_read(stored_fd, &(eventfd_t){0});
        pm_drain_progress(drain, &progress);
    }
    expect_samples(1);
    assert(progress.sample_bytes == (uint64_t)lseek(samples_fd, 0, SEEK_END));
}

static void a_stalled_disk_blocks_neither_the_rings_nor_progress_and_loses_nothing(void) {
    enum { SAMPLES = 20000 };  // many times what a ring holds
    uint64_t journal_bytes = progress.journal_bytes;
    stall();
    uint64_t writing_since_ns = pm_drain_writing_since_ns(drain);
    struct pm_progress flushed;
    pthread_t flusher;
    assert(!pthread_create(&flusher, NULL, flush_apart, &flushed));
    for (uint64_t time = 1; time <= SAMPLES; time++)
        while (!publish_sample(0, 7, time))
            pm_drain_glance(drain);
    pm_drain_glance(drain);

    pm_drain_progress(drain, &progress);
    assert(progress.waiting_samples == SAMPLES && progress.waiting_map_events == 1);
    assert(!progress.samples && !progress.map_events && !progress.journalled_ns);
    assert(!progress.sample_bytes && progress.journal_bytes == journal_bytes);
    assert(writing_since_ns && pm_drain_writing_since_ns(drain) == writing_since_ns);
    assert(pthread_tryjoin_np(flusher, NULL) == EBUSY);

    sem_post(&may_go_on);
    assert(!pthread_join(flusher, NULL) && flushed.map_events == 1);
    flush();
    expect_samples(SAMPLES);
    assert(!progress.waiting_samples && !progress.unstored && !progress.error);
}

static void what_a_full_queue_drops_is_counted_and_journalled_as_a_gap(void) {
    enum { SIZE = 1 << 20 };  // each fills a block
    static const uint8_t text[SIZE];
    stall();
    uint64_t records = 0;
    for (; !progress.error; records++) {
        assert(!pm_drain_add_procfs_record(drain, text, SIZE, true));
        pm_drain_glance(drain);
        pm_drain_progress(drain, &progress);
    }
    assert(progress.error == ENOBUFS && records == PM_MAX_QUEUED_BYTES / SIZE);
    assert(publish_sample(0, 7, 1) && publish_mmap(2, "/dropped"));

    sem_post(&may_go_on);
    flush();
    assert(progress.unstored == 2 && progress.unstored_samples == 1 && progress.map_events == 1);
    assert(progress.error == ENOBUFS && each_entry(PM_PROCFS, NULL) == records - 1);

    samples_fd = memfd_create("samples", 0);
    journal_fd = memfd_create("journal", 0);
    pm_drain_flush(drain, &(struct pm_files){samples_fd, journal_fd, -1, -1}, &progress);
    assert(publish_sample(0, 7, 1));
    flush();
    expect_samples(1);
    assert(!progress.error && each_entry(PM_OVERFLOW, NULL) == 1);
}

static uint16_t kinds[8];
static size_t kind_count;

static void keep_kind(const struct pm_entry *entry, const char *text, size_t size) {
    (void)text;
    (void)size;
    if (entry->kind != PM_CLOCK)
        kinds[kind_count++] = entry->kind;
    if (entry->kind == PM_OVERFLOW)
        assert(entry->time_ns == 1);
}

static void a_failed_write_is_told_of_ahead_of_the_blocks_that_were_queued_behind_it(void) {
    stall_error = EIO;
    stall();
    static const uint8_t text[1 << 20];  // it fills a block
    assert(!pm_drain_add_procfs_record(drain, text, sizeof text, true));
    pm_drain_glance(drain);

    sem_post(&may_go_on);
    flush();
    assert(progress.error == EIO && progress.unstored == 1 && !progress.map_events);
    each_entry(ANY_KIND, keep_kind);
    assert(kind_count == 2 && kinds[0] == PM_OVERFLOW && kinds[1] == PM_PROCFS);
}

MAIN(start_threads(), stop_threads(),
     CASE(the_writers_thread_stores_blocks_unasked_and_wakes_the_tracker),
     CASE(a_stalled_disk_blocks_neither_the_rings_nor_progress_and_loses_nothing),
     CASE(what_a_full_queue_drops_is_counted_and_journalled_as_a_gap),
     CASE(a_failed_write_is_told_of_ahead_of_the_blocks_that_were_queued_behind_it))
