// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// What the hooks and the scan both ask of a task.
#pragma once

#include "choice.h"
#include "common/user_threads.h"
#include "places.h"

#define ACCOUNTS 8192

#ifdef AT_task_struct___state
#define AT_STATE AT_task_struct___state
#else
#define AT_STATE AT_task_struct_state
#endif
enum { TASK_UNINTERRUPTIBLE = 2, TASK_WAKEKILL = 0x100, TASK_NOLOAD = 0x400 };

// The thread that a CPU was last given to, with 0 for the idle task.
struct runner {
    u64 task;
    u64 switches;        // as it will have them when it has left
    u64 wakers_paid_ns;  // for the stacks of wakers on this CPU
    u64 rest_of_cache_line[5];
};

BPF_ARRAY(runners, struct runner, CPUS);
BPF_ARRAY(wait_settings, struct pm_wait_settings, 1);
BPF_ARRAY(lost_waits, u64, 1);  // for want of room in the table, or in a ring

static u32 random_number(void) {
    return bpf_get_prandom_u32();
}

// Returns NULL while nothing is being recorded.
static struct pm_wait_settings *settings_if_on(void) {
    u32 first = 0;
    struct pm_wait_settings *settings = wait_settings.lookup(&first);
    return settings && settings->price_ns ? settings : NULL;
}

static void count_lost(void) {
    u32 first = 0;
    u64 *count = lost_waits.lookup(&first);
    if (count)
        __sync_fetch_and_add(count, 1);
}

// Begins to follow a thread, and returns its place, or NULL. One that has a place stays as it is.
static struct pm_place *follow(u64 task) {
    struct pm_place *place = place_of(task) ?: give_place(task);
    if (place)
        place->waiter.account = half(task + AT_task_struct_tgid) % ACCOUNTS;
    else
        count_lost();
    return place;
}

static struct runner *runner_on(u32 cpu) {
    return runners.lookup(&cpu);
}

INLINE u64 sleeps_of(u64 task) {
    return word(task + AT_task_struct_nvcsw);
}

INLINE int is_in_iowait(u64 task) {
    return half(task + AT_IOWAIT_WORD) >> IOWAIT_BIT & 1;
}

// Whether a task that is no longer asleep has been woken with no call of the hook.
INLINE int has_missed_waking(const struct pm_waiter *waiter, u64 task) {
    return !waiter->woken_ns && waiter->sleeps && waiter->sleeps == sleeps_of(task);
}

// Of a task that is off the CPU. A file system waits for its journal with no mark of I/O, so a
// plain uninterruptible sleep counts as the disk's, as it does for ps.
INLINE u8 state_of(u64 task) {
    u32 state = half(task + AT_STATE);
    if (!state)
        return PM_RUNNABLE;
    u32 kind = state & (TASK_UNINTERRUPTIBLE | TASK_WAKEKILL | TASK_NOLOAD);
    int is_for_io = is_in_iowait(task) & state >> 1;
    return is_for_io || kind == TASK_UNINTERRUPTIBLE ? PM_ON_DISK : PM_SLEEPING;
}

// Whether a task runs a program, and that is not the recorder or a command that it holds back.
static int may_wait(u64 task) {
    if (half(task + AT_task_struct_flags) & RUNS_NO_USER_CODE)
        return 0;
    u32 pid = process_id(task);
#ifdef FOLLOW_PIDS
    u32 *state = targets.lookup(&pid);
    if (!state || *state != PM_TARGET_SAMPLED)
        return 0;
#endif
    struct pm_wait_settings *settings = settings_if_on();
    return pid && settings && pid != settings->own_pid;
}
