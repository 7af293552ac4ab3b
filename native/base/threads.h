// What the C's threads share: a lock that lends priority, and a heartbeat.
#pragma once

#include <pthread.h>

#include "base/clock.h"

// Initialises a lock whose holder inherits the priority of whoever waits for it. Otherwise, on a
// busy machine, an ordinary thread that holds it could stall a real-time one.
static inline void lock_init(pthread_mutex_t *lock) {
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setprotocol(&attributes, PTHREAD_PRIO_INHERIT);
    if (pthread_mutex_init(lock, &attributes))
        pthread_mutex_init(lock, NULL);
    pthread_mutexattr_destroy(&attributes);
}

// Says since when a thread has been at work. It has no lock, which a stuck thread might be holding.
struct heartbeat {
    uint64_t busy_since_ns;  // 0 while the thread waits for work
};

static inline void heartbeat_busy(struct heartbeat *heartbeat) {
    __atomic_store_n(&heartbeat->busy_since_ns, now_ns(), __ATOMIC_RELAXED);
}

static inline void heartbeat_idle(struct heartbeat *heartbeat) {
    __atomic_store_n(&heartbeat->busy_since_ns, 0, __ATOMIC_RELAXED);
}

static inline uint64_t heartbeat_read(const struct heartbeat *heartbeat) {
    return __atomic_load_n(&heartbeat->busy_since_ns, __ATOMIC_RELAXED);
}
