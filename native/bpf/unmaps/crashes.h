// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Reports the signals that end a process as a crash, and kills for lack of memory.
//
// A fault that has a handler is no crash. But the handler may go on to abort, or to raise the
// signal again, so each thread's last is remembered, and is reported if the thread then crashes.
#pragma once

#include "reports.h"
#include "stacks.h"

enum { SIGILL = 4, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGKILL, SIGSEGV = 11, SIGSYS = 31 };
#define CRASHING_SIGNALS                                                                          \
    (1u << SIGILL | 1u << SIGTRAP | 1u << SIGABRT | 1u << SIGBUS | 1u << SIGFPE | 1u << SIGSEGV | \
     1u << SIGSYS)

// Of siginfo_t, which is ABI. A code above 0 is the kernel's, and one below is a sender's.
#define INFO_CODE 8
#define INFO_ADDRESS 16
#define INFO_SENDER 16
#define SI_KERNEL 128

#define SIGNAL_UNKILLABLE 0x40
#define FAULT_SLOTS 4096

struct fault {
    u32 tid, flags;
    u64 values[PM_VALUES];
};

BPF_ARRAY(handled_faults, struct fault, FAULT_SLOTS);
BPF_PROG_ARRAY(faulting_reader, 1);

// Says what kind of access the thread's last page fault was, as a flag.
INLINE u32 access_of(u64 task) {
    u64 thread = task + AT_task_struct_thread;
#ifdef TARGET_aarch64
    u64 syndrome = word(thread + AT_thread_struct_fault_code);
    u64 class = syndrome >> 26 & 63;
    int is_fetch = class == 0x20, is_data = class == 0x24, is_write = syndrome & 64;
#else
    u64 error = word(thread + AT_thread_struct_error_code);
    int is_data = word(thread + AT_thread_struct_trap_nr) == 14;
    int is_fetch = is_data && error & 16, is_write = error & 2;
#endif
    if (is_fetch)
        return PM_CRASHED_EXECUTING;
    return !is_data ? 0 : is_write ? PM_CRASHED_WRITING : PM_CRASHED_READING;
}

// The current thread's register, or 0 where it cannot be had.
INLINE u64 user_register(u64 offset) {
#if UNDER_LOCK
    return OWN(u64, user_registers_of(typed_current_task()), offset);
#else
    return 0;
#endif
}

static void describe_signal(struct fault *fault, u64 task, u32 signal, u64 info) {
    int code = half(info + INFO_CODE);
    fault->tid = bpf_get_current_pid_tgid();
    fault->values[PM_CRASHED_NS] = bpf_ktime_get_ns();
    fault->values[PM_CRASHED_SIGNAL] = (u64)code << 32 | signal;
    fault->values[PM_CRASHED_PC] = user_register(AT_PC);
    if (code > 0 && code != SI_KERNEL) {
        fault->values[PM_CRASHED_ADDRESS] = word(info + INFO_ADDRESS);
        fault->flags = PM_CRASHED_HAS_ADDRESS;
        if (signal == SIGSEGV || signal == SIGBUS)
            fault->flags |= access_of(task);
    } else if (code <= 0) {
        // The sender is given by its pid in the task's own namespace.
        u64 pid = word(word(task + AT_task_struct_group_leader) + AT_task_struct_thread_pid);
        u64 upid = pid + AT_pid_numbers + half(pid + AT_pid_level) * 2 * sizeof(u64);
        if (half(info + INFO_SENDER) != half(upid + AT_upid_nr))
            fault->flags = PM_CRASHED_BY_ANOTHER;
    }
}

enum fate { HARMLESS, HANDLED, FATAL };

// Of signal_deliver(signal, info, action).
static enum fate fate_of(struct bpf_raw_tracepoint_args *ctx, u64 task) {
    u32 signal = ctx->args[0];
    if (signal > SIGSYS || !(CRASHING_SIGNALS >> signal & 1) || !is_current_wanted())
        return HARMLESS;
    if (word(ctx->args[2]))
        return (int)half(ctx->args[1] + INFO_CODE) > 0 ? HANDLED : HARMLESS;
    u32 flags = half(word(task + AT_task_struct_signal) + AT_signal_struct_flags);
    return flags & SIGNAL_UNKILLABLE ? HARMLESS : FATAL;
}

// signal_deliver. It takes the stack, and leaves the report to `crashing`, which must follow the
// runtime's frames.
int faulting(struct bpf_raw_tracepoint_args *ctx) {
    u64 task = bpf_get_current_task();
    enum fate fate = fate_of(ctx, task);
    if (fate == HARMLESS)
        return 0;
    struct fault fault = {};
    describe_signal(&fault, task, ctx->args[0], ctx->args[1]);
    struct pm_occasion occasion = {
        .time_ns = fault.values[PM_CRASHED_NS],
        .call = PM_CALL_CRASH,
        .is_bad_jump = (fault.flags & PM_CRASHED_EXECUTING) != 0,
    };
    if (fate == HANDLED) {
        u32 slot = fault.tid % FAULT_SLOTS;
        fault.flags |= PM_CRASHED_HANDLED;
        handled_faults.update(&slot, &fault);
        u32 tgid = bpf_get_current_pid_tgid() >> 32;
        if (!can_afford_fault(tgid, fault.values[PM_CRASHED_PC], occasion.time_ns))
            return 0;
#if UNDER_LOCK
        wake_drain(ctx);  // a JVM has only moments to live, if this is fatal
#endif
        occasion.call = PM_CALL_HANDLED_FAULT;
        occasion.depth = depth_of(task, user_register(AT_pt_regs_sp));
    }
    if (send_stack(ctx, &occasion, sizeof occasion))
        faulting_reader.call(ctx, 0);
    return 0;
}

// For a thread that takes SIGKILL, and again as a process's last thread exits. The first may be too
// early, since a victim is marked after it is signalled, and on some kernels the second follows
// EXIT.
static void report_if_out_of_memory(void *ctx, u64 task) {
    u64 signal = word(task + AT_task_struct_signal);
    // The kernel also marks a process that was exiting anyway.
    if (word(signal + AT_signal_struct_oom_mm) &&
        half(signal + AT_signal_struct_group_exit_code) == SIGKILL)
        SEND(
            PM_CRASHED,
            PM_CRASHED_BY_OOM, [PM_CRASHED_NS] = bpf_ktime_get_ns(), [PM_CRASHED_SIGNAL] = SIGKILL);
}

// signal_deliver.
int crashing(struct bpf_raw_tracepoint_args *ctx) {
    u64 task = bpf_get_current_task();
    if ((u32)ctx->args[0] == SIGKILL && is_current_wanted())
        report_if_out_of_memory(ctx, task);
    if (fate_of(ctx, task) != FATAL)
        return 0;
    struct fault fault = {};
    describe_signal(&fault, task, ctx->args[0], ctx->args[1]);
    u32 slot = fault.tid % FAULT_SLOTS;
    struct fault *handled = handled_faults.lookup(&slot);
    if (handled && handled->tid == fault.tid)
        send(ctx, PM_CRASHED, handled->flags, handled->values);
    send(ctx, PM_CRASHED, fault.flags, fault.values);
    // A core dump may take minutes, and the process is its owner's until now.
    observe(ctx, task, mm_of(task), 0);
#if UNDER_LOCK
    wake_drain(ctx);
#endif
    return 0;
}
