// Measures how long a loop has run, without the pauses of a virtual machine.
// The kernel counts such a pause as CPU time, though it can take no sample during it. A loop that
// went by the clock alone would end early, with too few samples for its test.
#include <time.h>

#define MAX_STEP_SECONDS 0.002

struct stopwatch {
    double last_reading, seconds;
};

static inline double thread_seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static inline struct stopwatch start_stopwatch(void) {
    return (struct stopwatch){.last_reading = thread_seconds()};
}

// Returns the seconds run so far. Call it at least once a millisecond: a longer step is a pause.
static inline double seconds_run(struct stopwatch *watch) {
    double reading = thread_seconds(), step = reading - watch->last_reading;
    watch->last_reading = reading;
    watch->seconds += step < MAX_STEP_SECONDS ? step : MAX_STEP_SECONDS;
    return watch->seconds;
}
