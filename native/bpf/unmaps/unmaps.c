// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Reports the changes to an address space that perf_event does not, who made each, crashes,
// credentials and command lines.
//
// This file has the hooks on a process's life. Those on its mappings take one of two forms.
//
// bcc compiles this with no kernel headers. The loader defines:
//   AT_<struct>_<member>  offsets, from the running kernel's BTF
//   PAGE_BYTES
//   PID_NAMESPACE         the inode of the recorder's pid namespace, unless it is the initial one
//   FOLLOW_PIDS or FOLLOW_CGROUP, as targets.h says
// and, from spec.py:
//   UNDER_LOCK            1, or 0 for the system calls' hooks
//   ON_FUNCTIONS          1, or 0 for tracepoints
//   LOCK_ARGUMENTS        how many arguments mmap_lock_acquire_returned has

#define BPF_LICENSE GPL

#include "command.h"
#include "reports.h"
#include "samples.h"
#if ON_FUNCTIONS
#include "function_hooks.h"
#else
#include "call_hooks.h"
#endif
// These take their arguments as the hooks above do.
#include "stacks.h"

#include "crashes.h"

BPF_PERF_OUTPUT(cgroup_migrations);  // these wake the drain and the tracker

// sched_process_fork(parent, child), before the child first runs.
int forked(struct bpf_raw_tracepoint_args *ctx) {
    u64 parent = ctx->args[0];
    u64 child = ctx->args[1];
    u64 mm = mm_of(child);
    if (!mm || word(child + AT_task_struct_group_leader) != child || !is_wanted(parent))
        return 0;
    u32 pid = process_id(child);
    u32 yes = PM_TARGET_SAMPLED;
    u16 shares = mm == mm_of(parent);
    u16 is_unprobed = 0;
#ifdef FOLLOW_PIDS
    u32 slot = pid % PM_TARGET_HINTS;
    u32 *hint = target_hints.lookup(&slot);
    if (hint)
        *hint = 1;
    if (targets.update(&pid, &yes)) {
        is_unprobed = 1;
        count_miss();
    }
#endif
    set_stage(child, RUNNING);
    SEND(PM_FORKED, shares * PM_FORKED_SHARES_MM | is_unprobed * PM_FORKED_UNPROBED,
         [PM_FORKED_PID] = pid, [PM_FORKED_BRK] = page_up(word(mm + AT_mm_struct_brk)),
         [PM_TOTAL_VM] = shares ? 0 : total_of(mm));
    observe(ctx, child, mm, PM_OBSERVED_AT_BEGINNING);
    return 0;
}

// sched_process_exec(task, ...), when the new program is about to run.
int loaded(struct bpf_raw_tracepoint_args *ctx) {
    u64 task = ctx->args[0];
    u64 mm = mm_of(task);
    if (!is_wanted(task))
        return 0;
#ifdef FOLLOW_PIDS
    u32 pid = process_id(task);
    u32 *state = targets.lookup(&pid);
    if (state)
        *state = PM_TARGET_SAMPLED;
#endif
    set_stage(task, LOADING);
    SEND(PM_EXEC_DONE, 0, [PM_EXEC_DONE_HEAP] = word(mm + AT_mm_struct_start_brk),
         [PM_EXEC_DONE_STACK] = word(mm + AT_mm_struct_start_stack), [PM_TOTAL_VM] = total_of(mm));
    observe(ctx, task, mm, PM_OBSERVED_AT_BEGINNING);
    report_command(ctx, mm);
    return 0;
}

// cgroup_attach_task(cgroup, path, task, whole_group), after the move.
int moved(struct bpf_raw_tracepoint_args *ctx) {
    u64 task = ctx->args[2];
    u64 mm = mm_of(task);
    u32 payload = PM_CGROUP_MIGRATION;
    if (is_wanted(task))
        cgroup_migrations.perf_submit(ctx, &payload, sizeof payload);
    if (mm && word(task + AT_task_struct_group_leader) == task && is_wanted(task))
        observe(ctx, task, mm, 0);
    return 0;
}

// sched_process_exit(task), for each thread.
int exited(struct bpf_raw_tracepoint_args *ctx) {
    u64 task = ctx->args[0];
    u64 mm = mm_of(task);
#if !ON_FUNCTIONS
    forget_thread(task);
#endif
    if (half(word(task + AT_task_struct_signal) + AT_signal_struct_live) || !is_wanted(task))
        return 0;
    report_if_out_of_memory(ctx, task);
    if (mm || DUMPABLE_IS_OF_TASK)
        observe(ctx, task, mm, PM_OBSERVED_AT_END);
#ifdef FOLLOW_PIDS
    u32 pid = process_id(task);
    u32 slot = pid % EXITING_SLOTS;
    u64 *started = exiting.lookup(&slot);
    if (started)
        *started = start_time_of(task);
    targets.delete(&pid);
#endif
    return 0;
}
