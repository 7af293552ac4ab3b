// The drain's state, which the files of this folder share.
//
// rings -> merge.c -> sink.c -> output.c -> block_writer.c -> files
//
// All but the last stage run under the drain's lock, and none of those does any I/O.
#pragma once

#include <poll.h>
#include <sys/eventfd.h>

#include "drain/sink.h"

// How far the horizon trails the clock.
#define TRAIL_NS (MS / 5)

// A PM_PROCFS that waits for its turn. Its text follows it.
struct procfs_record {
    uint64_t time_ns, size;
    bool is_urgent;
};

struct pm_drain {
    struct heartbeat heartbeat;
    struct block_writer writer;  // it has a lock of its own

    pthread_mutex_t lock;    // guards all below
    pthread_cond_t unwound;  // no sample waits for a rule
    int stored_fd, notice_fds[PM_CHANNELS], wake_fd, asking_fd, pressure_fd;
    struct ring *rings, **heap;
    struct pollfd *polls;  // wake_fd, then the rings
    size_t ring_count;
    struct buffer procfs_records;
    size_t procfs_records_taken;  // in bytes
    uint64_t horizon_ns;          // every record up to this time has been taken
    bool may_idle, is_idle, is_stopping;
    struct sink sink;
};

// Takes the lock, and empties the rings of all that had happened before the call.
void drain_lock_at_present(struct pm_drain *drain);

// The caller holds the lock for the rest.

// Empties the rings, and queues the blocks that are due.
void drain_step(struct pm_drain *drain);

// Ends the drain thread's long sleep, if it is in one.
static inline void drain_wake(struct pm_drain *drain) {
    if (drain->is_idle)
        eventfd_write(drain->wake_fd, 1);
    drain->is_idle = false;
}
