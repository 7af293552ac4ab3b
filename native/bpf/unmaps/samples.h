// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Runs at each sample. It chooses among those of CPU-wide events, counts those that the kernel has
// dropped, and passes the rest to the reader of a runtime's frames.
#pragma once

#include "reports.h"

#define EXITING_SLOTS 4096
#define EVENT_SLOTS 64

// Of struct perf_event_attr, which is ABI.
#define ATTR_CONFIG 8
#define ATTR_FLAGS 40
#define EXCLUDES_USER_OR_KERNEL 0x30
#define SOFTWARE 1
#define TASK_CLOCK 1  // the CPU clock is 0

// An event, when this last ran for it.
struct reading {
    u64 id, count, period, was_wanted;
};

// By pid: the start time of a target that has left `targets`.
BPF_ARRAY(exiting, u64, EXITING_SLOTS);
BPF_PERCPU_ARRAY(readings, struct reading, EVENT_SLOTS);
BPF_ARRAY(dropped, u64, 1);
BPF_PROG_ARRAY(reader, 1);

// From Linux 6.16 a process frees its memory after sched_process_exit, and that is much of a short
// one's time.
static int is_sample_wanted(u64 event, u64 task) {
    if (word(event + AT_perf_event_hw + AT_hw_perf_event_target))  // it is the thread's own
        return 1;
#ifdef FOLLOW_PIDS
    u32 pid = process_id(task);
    u32 slot = pid % EXITING_SLOTS;
    u32 *state = targets.lookup(&pid);
    if (state)
        return *state == PM_TARGET_SAMPLED;
    u64 *started = exiting.lookup(&slot);
    return pid && started && *started == start_time_of(task);
#else
    return bpf_get_current_pid_tgid() != 0;  // the idle task's
#endif
}

// While a CPU is in a BPF map's system call, or in another program on a kprobe or a tracepoint, the
// kernel skips this one, and drops the sample with no record. The event's count goes on.
static void count_dropped(u64 event, int is_wanted) {
    u64 id = word(event + AT_perf_event_id);
    u32 slot = (id * 0x9e3779b97f4a7c15ull >> 32) % EVENT_SLOTS;
    u32 first = 0;
    struct reading *last = readings.lookup(&slot);
    u64 *total = dropped.lookup(&first);
    if (!last || !total)
        return;
    u64 attr = event + AT_perf_event_attr;
    u64 count = word(event + AT_perf_event_count);
    u64 period = word(event + AT_perf_event_hw + AT_hw_perf_event_last_period);
    s64 elapsed = count - last->count;
    if (half(attr) == SOFTWARE && word(attr + ATTR_CONFIG) <= TASK_CLOCK) {
        if (word(attr + ATTR_FLAGS) & EXCLUDES_USER_OR_KERNEL)  // it counts what it leaves out
            return;
        // A timer that is late, as after a hypervisor's pause, has skipped nothing of ours.
        u64 timer = event + AT_perf_event_hw + AT_hw_perf_event_hrtimer;
        elapsed -= bpf_ktime_get_ns() - word(timer + AT_hrtimer__softexpires);
    }
    u64 longest = period > last->period ? period : last->period;
    u64 periods = elapsed > 0 && longest ? (elapsed + longest / 4) / longest : 0;
    if (last->id == id && periods > 1 && (is_wanted || last->was_wanted))
        __sync_fetch_and_add(total, periods - 1);
    *last = (struct reading){id, count, period, is_wanted};
}

// The sample is written only if this returns non-zero.
int sampled(void *ctx) {
    u64 event = word((u64)ctx + AT_bpf_perf_event_data_kern_event);
    int is_wanted = is_sample_wanted(event, bpf_get_current_task());
    count_dropped(event, is_wanted);
    if (is_wanted)
        reader.call(ctx, 0);
    return is_wanted;
}
