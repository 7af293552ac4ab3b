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
#define TASK_CLOCK 1  // the CPU clock is 0

#define IS_SOFTWARE 1  // among an event's caps. The kernel gives a clock's attr a type of its own

// An event, when this last ran for it.
struct reading {
    u64 id, count, period;
    u32 interrupts, was_wanted;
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
    return process_id(task) != 0;  // as it is for the idle task, and outside our pid namespace
#endif
}

// Counts this CPU's timer interrupts, but for those of its tick.
INLINE u32 timer_interrupts(u64 hw) {
#ifdef AT_hrtimer_cpu_base_nr_events
    u64 base = word(hw + AT_hw_perf_event_hrtimer + AT_hrtimer_base);
    u32 all = half(word(base + AT_hrtimer_clock_base_cpu_base) + AT_hrtimer_cpu_base_nr_events);
    return all - half(hw + AT_hw_perf_event_interrupts_seq);
#else
    return 0;
#endif
}

// While a CPU is in a BPF map's system call, or in another program on a kprobe or a tracepoint, the
// kernel skips this one, and drops the sample with no record. The event's count goes on.
//
// So does a clock's while a hypervisor has paused the CPU, but then nothing is skipped: the timer
// is late or, if the pause came while it ran, takes no interrupt for the periods between.
static void count_dropped(u64 event, int is_wanted) {
    u64 attr = event + AT_perf_event_attr, hw = event + AT_perf_event_hw;
    struct reading now = {
        .id = word(event + AT_perf_event_id),
        .count = word(event + AT_perf_event_count),
        .period = word(hw + AT_hw_perf_event_last_period),
        .was_wanted = is_wanted,
    };
    u32 slot = (now.id * MIXER >> 32) % EVENT_SLOTS;
    u32 first = 0;
    struct reading *last = readings.lookup(&slot);
    u64 *total = dropped.lookup(&first);
    if (!last || !total)
        return;
    s64 elapsed = now.count - last->count;
    s64 most_periods = elapsed;
    if (half(event + AT_perf_event_event_caps) & IS_SOFTWARE &&
        word(attr + ATTR_CONFIG) <= TASK_CLOCK) {
        if (word(attr + ATTR_FLAGS) & EXCLUDES_USER_OR_KERNEL)  // it counts what it leaves out
            return;
        elapsed -=
            bpf_ktime_get_ns() - word(hw + AT_hw_perf_event_hrtimer + AT_hrtimer__softexpires);
        now.interrupts = timer_interrupts(hw);
        most_periods = (s32)(now.interrupts - last->interrupts);
    }
    u64 period = now.period > last->period ? now.period : last->period;
    s64 periods = elapsed > 0 && period ? (elapsed + period / 4) / period : 0;
    if (periods > most_periods)
        periods = most_periods;
    if (last->id == now.id && periods > 1 && (is_wanted || last->was_wanted))
        __sync_fetch_and_add(total, periods - 1);
    *last = now;
}

// The sample is written only if this returns non-zero.
int sampled(void *ctx) {
    u64 event = word((u64)ctx + AT_bpf_perf_event_data_kern_event);
    int is_wanted = is_sample_wanted(event, bpf_get_current_task());
    count_dropped(event, is_wanted);
    if (is_wanted)
        reader.call(ctx, 0);
#ifdef FOLLOW_PIDS
    return is_wanted;
#else
    // The drain counts those outside our pid namespace as skipped, but not the idle task's.
    return bpf_get_current_pid_tgid() != 0;
#endif
}
