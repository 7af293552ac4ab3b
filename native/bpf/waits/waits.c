// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Times each wait of the recorded threads, and takes the stacks of some as they end.
//
// A stack does not change while its thread waits. So it is taken when the thread runs again, once
// the wait's length has shown that it is wanted. Merely entering a hook is most of the cost, so one
// serves for both sides of a switch: the thread that is given a CPU notes that the last has left.
//
// The loader defines what it does for the unmap probe, whose targets and outputs this shares, and
// spec.py defines:
//   AT_IOWAIT_WORD, IOWAIT_BIT  where a task has in_iowait
//   REGISTER_BYTES              how much of struct pt_regs is the user's
//   CPUS                        how many there can be

#define BPF_LICENSE GPL
#define UNDER_LOCK 1  // which means that tasks have types

#include "../common/stack_outputs.h"
#include "../common/targets.h"
#include "scan.h"
#include "waiters.h"

// One call may wake thousands, whose own stacks need the ring.
#define WAKER_PRICE_NS 250000
#define WAKER_BURST 8

struct message {
    struct pm_occasion occasion;
    struct pm_wait_report report;
};

enum { OF_WAIT, OF_WAKING };

BPF_PERCPU_ARRAY(messages, struct message, 2);
BPF_ARRAY(accounts, struct wait_account, ACCOUNTS);
BPF_ARRAY(machine_paid, u64, 1);
BPF_PROG_ARRAY(resumed_reader, 1);
BPF_PROG_ARRAY(waking_reader, 1);

struct budget {
    u64 *paid_ns;
    struct wait_account *account;
    struct pm_wait_settings *settings;
};

static int find_budget(const struct pm_waiter *waiter, struct budget *budget) {
    u32 first = 0, slot = waiter->account;
    budget->paid_ns = machine_paid.lookup(&first);
    if (!budget->paid_ns)
        return 0;
    budget->account = accounts.lookup(&slot);
    if (!budget->account)
        return 0;
    budget->settings = settings_if_on();
    return budget->settings != NULL;
}

static struct message *message_of(u32 index) {
    return messages.lookup(&index);
}

// Sends a message with the current thread's stacks. Returns whether there was room.
static int send_message(void *ctx, struct message *message, int is_first_run) {
    u64 task = bpf_get_current_task();
    struct pm_wait *wait = &message->report.wait;
    long size = bpf_get_stack(ctx, message->report.kernel, sizeof message->report.kernel, 0);
    u64 bytes = opaque(size);
    if (is_first_run || bytes > sizeof message->report.kernel)  // then there is only the hook
        bytes = 0;
    wait->kernel_depth = bytes / sizeof(u64);
    wait->has_user_stack = !(half(task + AT_task_struct_flags) & RUNS_NO_USER_CODE);
    wait->is_new_thread = is_first_run && word(task + AT_task_struct_group_leader) != task;
    u64 sp = OWN(u64, user_registers_of(typed_current_task()), AT_pt_regs_sp);
    message->occasion.depth = wait->has_user_stack ? depth_of(task, sp) : 1;
    u64 header = __builtin_offsetof(struct message, report.kernel);
    return send_stack(ctx, &message->occasion, header + bytes);
}

// Notes that a thread has left its CPU, unless it has been given another since.
static void note_leaving(const struct runner *last, u64 now) {
    struct pm_waiter *waiter = waiter_of(last->task);
    if (waiter && waiter->switches <= last->switches) {
        waiter->switches = last->switches;
        begin_wait(waiter, PM_SLEEPING, now);
    }
}

// Keeps the current thread's sleep from passing for a wait in the queue, if the kernel has not told
// of its waking. Its time in the queue is then not known, and counts as sleep.
static void allow_for_missed_waking(struct pm_waiter *waiter, u64 threshold_ns, u64 now) {
    u64 task = bpf_get_current_task();
    if (!has_missed_waking(waiter, task))
        return;
    waiter->woken_ns = now;
    waiter->is_long = is_long(waiter, now - waiter->since_ns, threshold_ns, now);
    if (is_in_iowait(task))
        waiter->state = PM_ON_DISK;
}

// Ends the current thread's wait. Returns whether its stacks have been sent.
static int finish_wait(void *ctx, struct pm_waiter *waiter, u64 now) {
    struct budget budget;
    struct message *message = message_of(OF_WAIT);
    if (!message || !find_budget(waiter, &budget))
        return 0;
    u64 threshold_ns = threshold_of(*budget.paid_ns, budget.account, now);
    allow_for_missed_waking(waiter, threshold_ns, now);
    if (!end_wait(waiter, threshold_ns, now, &message->report.wait) || !is_current_wanted())
        return 0;
    charge(budget.paid_ns, budget.settings->price_ns, budget.account, now);
    message->occasion.call = PM_CALL_WAIT;
    if (send_message(ctx, message, waiter->switches == 0))
        return 1;
    count_lost();
    return 0;
}

// sched_exit_tp or finish_task_switch, as the thread that has been given the CPU.
int resumed(void *ctx) {
    void *current = typed_current_task();
    u64 task = bpf_get_current_task();
    u64 sleeps = OWN(u64, current, AT_task_struct_nvcsw);
    u64 switches = sleeps + OWN(u64, current, AT_task_struct_nivcsw);
    struct runner *runner = runner_on(bpf_get_smp_processor_id());
    if (!runner || (runner->task == task && runner->switches > switches))  // it has kept the CPU
        return 0;
    u64 now = bpf_ktime_get_ns();
    if (runner->task)
        note_leaving(runner, now);
    int is_idle = !OWN(u32, current, AT_task_struct_pid);
    runner->task = is_idle ? 0 : task;
    runner->switches = switches + 1;
    struct pm_waiter *waiter = is_idle ? NULL : waiter_of(task);
    if (!waiter) {
        if (!is_idle && is_current_wanted() && may_wait(task))
            follow(task);
        return 0;
    }
    int is_sent = 0;
    if (waiter->since_ns && waiter->switches != switches)  // the kernel has skipped this hook
        count_lost();
    else if (waiter->since_ns && !end_if_trifling(waiter, now))
        is_sent = finish_wait(ctx, waiter, now);
    waiter->since_ns = 0;
    waiter->switches = switches + 1;
    waiter->sleeps = sleeps + 1;
    if (is_sent)
        resumed_reader.call(ctx, 0);
    return 0;
}

// Whether the current task has merely been interrupted by whatever is running.
static int is_in_interrupt(void *ctx) {
    u64 task = bpf_get_current_task();
#ifdef TARGET_aarch64
    const u32 hard_soft_or_nmi = 0xff0100;
    return (half(task + AT_thread_info_preempt_count) & hard_soft_or_nmi) != 0;
#else
    // One that comes in the kernel has a stack of its own, and any other is in no system call.
    u64 regs = user_registers_of(typed_current_task());
    u64 pointers[] = {(u64)ctx, regs}, numbers[2];
    bpf_probe_read_kernel(numbers, sizeof numbers, pointers);
    if (numbers[0] < word(task + AT_task_struct_stack) || numbers[0] > numbers[1])
        return 1;
    int is_users = !(half(task + AT_task_struct_flags) & RUNS_NO_USER_CODE);
    return is_users && OWN(s64, regs, AT_pt_regs_orig_ax) < 0;
#endif
}

// Sends the current thread's stacks, as those of a task's waker. Returns whether it has.
static int send_waker(void *ctx, u64 task, u64 now) {
    struct message *message = message_of(OF_WAKING);
    struct runner *runner = message ? runner_on(bpf_get_smp_processor_id()) : NULL;
    if (!runner)
        return 0;
    u64 debt_ns = debt_of(runner->wakers_paid_ns, now);
    if (debt_ns > WAKER_BURST * WAKER_PRICE_NS)
        return 0;
    runner->wakers_paid_ns = now + debt_ns + WAKER_PRICE_NS;
    message->occasion.call = PM_CALL_WAKING;
    message->occasion.time_ns = now;
    message->report.wait.other_pid = process_id(task);
    message->report.wait.other_tid = thread_id(task);
    return send_message(ctx, message, 0);
}

// sched_waking(task), as whoever wakes it.
int waking(struct bpf_raw_tracepoint_args *ctx) {
    u64 task = ctx->args[0];
    struct pm_waiter *waiter = waiter_of(task);
    if (!waiter)
        return 0;
    waiter->sleeps = 0;
    if (!waiter->since_ns || waiter->woken_ns)
        return 0;
    u64 now = waiter->woken_ns = bpf_ktime_get_ns();
    u64 length_ns = debt_of(now, waiter->since_ns);
    if (!is_trifling(waiter, length_ns))
        waiter->state = state_of(task);
    struct budget budget;
    if (length_ns < PM_LOWEST_THRESHOLD_NS || !find_budget(waiter, &budget))
        return 0;
    u64 threshold_ns = threshold_of(*budget.paid_ns, budget.account, now);
    if (!waiter->is_listed && !is_long(waiter, length_ns, threshold_ns, now))
        return 0;
    waiter->is_long = 1;
    if (is_in_interrupt(ctx)) {
        waiter->flags |= PM_WAIT_INTERRUPTED;
        return 0;
    }
    if (is_current_wanted() && send_waker(ctx, task, now)) {
        charge(budget.paid_ns, budget.settings->price_ns, budget.account, now);
        waking_reader.call(ctx, 0);
        return 0;
    }
    waiter->waker_pid = process_id(bpf_get_current_task());
    waiter->waker_tid = thread_id(bpf_get_current_task());
    return 0;
}

// sched_wakeup_new(task), as its maker.
int born(struct bpf_raw_tracepoint_args *ctx) {
    u64 task = ctx->args[0];
    struct pm_place *place = is_current_wanted() && may_wait(task) ? follow(task) : NULL;
    if (place) {
        place->waiter.switches = 0;
        begin_wait(&place->waiter, PM_RUNNABLE, bpf_ktime_get_ns());
    }
    return 0;
}

// sched_process_exec, which is when a command, or a process that joins a cgroup, comes to be
// wanted.
int executed(struct bpf_raw_tracepoint_args *ctx) {
    if (is_current_wanted() && may_wait(ctx->args[0]))
        follow(ctx->args[0]);
    return 0;
}

// sched_process_exit(task), for each thread.
int ended(struct bpf_raw_tracepoint_args *ctx) {
    take_place_back(ctx->args[0]);
    return 0;
}
