// Flushes the drain, turns it to new files, and reads its counters.
#include "drain/state.h"

#define RULES_TIMEOUT_NS (1500 * MS)

// Waits for the rules that held samples need. Those that still lack one keep what callers they
// have.
static void finish_unwinding(struct pm_drain *drain) {
    struct timespec deadline = timespec_of(now_ns() + RULES_TIMEOUT_NS);
    int error = 0;
    while (drain->sink.unwinder.first && !error) {
        eventfd_write(drain->asking_fd, 1);
        error = pthread_cond_clockwait(&drain->unwound, &drain->lock, CLOCK_MONOTONIC, &deadline);
    }
    sink_take_unwound(&drain->sink, UINT64_MAX);
}

void pm_drain_flush(struct pm_drain *drain, const struct pm_files *files,
                    struct pm_progress *progress) {
    struct pm_files next = files ? *files : (struct pm_files){-1, -1, -1, -1};
    struct write_barrier barrier = {.fds = {[SAMPLE_FILE] = next.samples_fd,
                                            [JOURNAL_FILE] = next.journal_fd,
                                            [STACK_FILE] = next.stacks_fd,
                                            [WAIT_FILE] = next.waits_fd}};
    struct sink *sink = &drain->sink;
    drain_lock_at_present(drain);
    waits_release_older(&sink->waits, UINT64_MAX);
    finish_unwinding(drain);
    if (sink->unsampled.is_on)
        sink_flush_unsampled(sink, drain->horizon_ns, false);
    *progress = sink_report(sink);
    output_flush(&sink->output, drain->horizon_ns, &barrier, progress);
    if (files) {
        functions_begin_segment(&sink->runtimes.functions);
        sink->waits.counts.threshold_ns = 0;
    }
    pthread_mutex_unlock(&drain->lock);

    block_writer_wait(&drain->writer, &barrier);
    output_report_writes(&barrier.report, progress);
}

void pm_drain_progress(struct pm_drain *drain, struct pm_progress *progress) {
    pthread_mutex_lock(&drain->lock);
    if (drain->is_idle)
        drain_step(drain);
    *progress = sink_report(&drain->sink);
    output_report(&drain->sink.output, progress);
    struct write_report writes = block_writer_report(&drain->writer);
    pthread_mutex_unlock(&drain->lock);
    output_report_writes(&writes, progress);
}

void pm_drain_halt(struct pm_drain *drain) {
    pthread_mutex_lock(&drain->lock);
    drain->sink.output.is_halted = true;
    pthread_mutex_unlock(&drain->lock);
}
