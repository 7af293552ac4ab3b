#pragma once

#include <poll.h>
#include <pthread.h>

#include "clock.h"
#include "sink.h"

#define SAMPLE_WAIT_NS (1000 * MS)

struct pm_drain {
    pthread_mutex_t lock;  // guards all below
    pthread_cond_t unwound;  // no sample waits for a rule
    int stored_fd, notice_fds[PM_CHANNELS], wake_fd, asking_fd, pressure_fd;
    struct ring *rings, **heap;
    struct pollfd *polls;  // wake_fd, then the rings
    size_t ring_count;
    struct buffer procfs_records;
    size_t procfs_records_taken;
    uint64_t horizon_ns;
    bool may_idle, is_idle, is_stopping;
    struct sink sink;
};

// The caller holds the lock for both. The first empties the rings, and stores what is due.
void drain_step(struct pm_drain *drain);
void drain_wake(struct pm_drain *drain);
