// Reads clocks, in nanoseconds.
#pragma once

#include <stdint.h>
#include <time.h>

#define MS 1000000ull

static inline uint64_t ns_of(struct timespec t) {
    return (uint64_t)t.tv_sec * 1000 * MS + (uint64_t)t.tv_nsec;
}

static inline struct timespec timespec_of(uint64_t ns) {
    return (struct timespec){(time_t)(ns / (1000 * MS)), (long)(ns % (1000 * MS))};
}

static inline uint64_t clock_ns(clockid_t clock) {
    struct timespec t;
    clock_gettime(clock, &t);
    return ns_of(t);
}

static inline uint64_t now_ns(void) {
    return clock_ns(CLOCK_MONOTONIC);
}
