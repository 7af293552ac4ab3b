// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Lists the threads that are waiting, with their registers and the kernel's frames. It also takes
// in those that have been waiting since before the recording.
#pragma once

#include "waiters.h"

// By number, since an old bcc lacks them.
static long (*write_to)(void *file, const void *bytes, u32 size) = (void *)127;
static long (*kernel_stack_of)(void *task, void *to, u32 size, u64 flags) = (void *)141;

BPF_PERCPU_ARRAY(resting, struct pm_resting, 1);

// As is_current_wanted and may_wait, for another task.
static int is_to_be_listed(u64 task, const struct pm_wait_settings *settings) {
#ifdef FOLLOW_CGROUP
    u64 cgroup = word(word(task + AT_task_struct_cgroups) + AT_css_set_dfl_cgrp);
    u64 is_within = 0;
    ROLLED
    for (int level = 0; level < 32; level++) {
        u64 id = word(word(cgroup + AT_cgroup_kn) + AT_kernfs_node_id);
        is_within |= is_less(id ^ settings->cgroup_id, 1);
        cgroup = word(cgroup + AT_cgroup_subsys_state_parent);  // its state is its first member
    }
    if (!is_within)
        return 0;
#endif
    return may_wait(task);
}

INLINE int is_on_cpu(u64 task) {
    return (u8)half(task + AT_task_struct_on_cpu);
}

INLINE u32 cpu_of(u64 task) {
#ifdef AT_thread_info_cpu
    return half(task + AT_thread_info_cpu);
#else
    return half(task + AT_task_struct_cpu);
#endif
}

INLINE u64 switches_of(u64 task) {
    return sleeps_of(task) + word(task + AT_task_struct_nivcsw);
}

// Notes where a thread is that has no wait on record, since no hook may have seen it yet.
static void take_in(struct pm_waiter *waiter, u64 task, u64 since_ns) {
    u64 switches = switches_of(task);
    if (is_on_cpu(task)) {
        struct runner *runner = runner_on(cpu_of(task));
        if (runner && !runner->switches) {
            runner->switches = switches + 1;
            runner->task = task;
        }
        return;
    }
    waiter->switches = switches;
    begin_wait(waiter, PM_SLEEPING, since_ns);
    waiter->flags = PM_WAIT_BEGAN_EARLIER;
    int has_run = is_on_cpu(task) || switches_of(task) != switches;
    if (has_run && waiter->since_ns == since_ns)
        waiter->since_ns = 0;
}

// An iterator of tasks. Its context has what the iterator writes to, and the task.
int scanning(void *ctx) {
    void *file = *OWN(void **, ctx, 0);
    void *typed = OWN(void *, ctx, sizeof(u64));
    if (!typed)
        return 0;
    u64 task = word((u64)ctx + sizeof(u64));
    struct pm_wait_settings *settings = settings_if_on();
    if (!settings || !is_to_be_listed(task, settings))
        return 0;
    u32 first = 0;
    struct pm_resting *found = resting.lookup(&first);
    struct pm_place *place = follow(task);
    if (!found || !place)
        return 0;
    struct pm_waiter *waiter = &place->waiter;
    if (!waiter->since_ns)
        take_in(waiter, task, settings->since_ns);
    if (is_on_cpu(task))
        return 0;
    u64 since_ns = waiter->since_ns;
    if (!since_ns || debt_of(bpf_ktime_get_ns(), since_ns) < settings->shortest_ns)
        return 0;
    waiter->is_listed = 1;
    u8 state = state_of(task);
    if (!waiter->woken_ns && state == PM_RUNNABLE) {
        waiter->woken_ns = has_missed_waking(waiter, task) ? bpf_ktime_get_ns() : since_ns;
    } else if (!waiter->woken_ns) {
        waiter->state = state;
        waiter->sleeps = sleeps_of(task);
    }

    u64 regs = user_registers_of(typed);
    found->place = place->number;
    found->since_ns = since_ns;
    found->thread_pointer = thread_pointer_of(task);
    found->pid = process_id(task);
    found->tid = thread_id(task);
    found->uid = half(word(task + AT_task_struct_real_cred) + AT_cred_uid);
    found->cpu = cpu_of(task);
    found->depth = depth_of(task, OWN(u64, regs, AT_pt_regs_sp));
    bpf_probe_read_kernel(found->registers, REGISTER_BYTES, (void *)regs);
    long size = kernel_stack_of(typed, found->kernel, sizeof found->kernel, 0);
    found->kernel_depth = size > 0 ? (u64)size / sizeof(u64) : 0;
    write_to(file, found, sizeof *found);
    return 0;
}
