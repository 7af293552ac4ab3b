// Compresses and writes finished blocks, apart from the drain, so that a stalled disk stalls no
// ring.
//
// Blocks wait in one bounded queue and are written in order, so a sample is never on disk before
// the map events that explain it. One thread at a time writes: the writer's own, or any that waits
// at a barrier. The lock is never held during a write, and is taken after the drain's.
#pragma once

#include <semaphore.h>

#include "base/threads.h"
#include "format/block.h"

struct record_counts {
    uint64_t samples, map_events, waits;
    uint64_t data_samples;  // among the samples
};

static inline void record_counts_add(struct record_counts *to, struct record_counts more) {
    to->samples += more.samples;
    to->map_events += more.map_events;
    to->waits += more.waits;
    to->data_samples += more.data_samples;
}

enum block_target { SAMPLE_FILE, JOURNAL_FILE, STACK_FILE, WAIT_FILE, FILE_COUNT };

struct write_report {
    struct record_counts written, failed;
    uint64_t file_bytes[FILE_COUNT];
    uint64_t journal_failures;  // in blocks
    uint64_t unwritten_ns;      // the journal lacks map events from this time on, or UINT64_MAX
    int error;                  // the errno of the latest failed write to the present files
};

// An item of the queue: a block, or a barrier.
struct write_job {
    struct write_job *next;
    bool is_barrier;
};

// A place in the queue that a thread can wait for.
struct write_barrier {
    struct write_job job;
    int fds[FILE_COUNT];  // the files to turn to there, unless the journal's is negative
    bool is_passed;
    struct write_report report;  // as of just before the turn
};

struct block_writer {
    int stored_fd;  // an eventfd, which tells the tracker of each write
    sem_t wakeup;   // posting never blocks the drain, as signalling a condition variable can
    struct heartbeat heartbeat;

    pthread_mutex_t lock;  // guards the next group
    pthread_cond_t job_done;
    struct write_job *first, *last;  // a job stays in the queue until it is done
    size_t queued_bytes, peak_bytes;
    bool is_writing, is_asleep, is_stopping;
    struct write_report report;

    // These belong to whichever thread has set `is_writing`.
    struct block_file files[FILE_COUNT];
    struct write_report draft;  // published as `report` after each job
    uint64_t gap_until_ns;      // the end of the gap that begins at the draft's `unwritten_ns`
};

void block_writer_init(struct block_writer *writer, int stored_fd);
void block_writer_deinit(struct block_writer *writer);

// Queues a copy of a block. Returns 0, -ENOBUFS if the queue is full, or -ENOMEM.
int block_writer_add(struct block_writer *writer, enum block_target target,
                     const struct pm_block *block, const struct buffer *plain,
                     struct record_counts counts);
// Wakes the writer's thread if there is work. Blocks that are added together cost one wake-up.
void block_writer_wake(struct block_writer *writer);

// Queues a barrier, which must then be waited for.
void block_writer_add_barrier(struct block_writer *writer, struct write_barrier *barrier);
// Returns when all that is ahead of the barrier is done. It writes whenever no other thread does.
void block_writer_wait(struct block_writer *writer, struct write_barrier *barrier);

struct write_report block_writer_report(struct block_writer *writer);

// Writes on the calling thread, until block_writer_stop.
void block_writer_run(struct block_writer *writer);
void block_writer_stop(struct block_writer *writer);
