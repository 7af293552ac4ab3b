#pragma once

#include <poll.h>
#include <pthread.h>

#include "sink.h"

struct pm_drain {
    pthread_mutex_t lock;  // guards all below
    pthread_cond_t unwound;  // no sample waits for a rule
    int stored_fd, notice_fds[PM_CHANNELS], wake_fd, asking_fd, strained_fd;
    struct ring *rings, **heap;
    struct pollfd *polls;  // wake_fd, then the rings
    size_t ring_count;
    struct buffer notes;
    size_t notes_taken;
    uint64_t horizon_ns;
    bool may_doze, is_dozing, is_stopping;
    struct sink sink;
};
