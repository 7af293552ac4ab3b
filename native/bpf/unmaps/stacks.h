// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Takes the stack of each call that may change a map, as the call begins. The drain holds it, and
// gives it to the changes that the thread reports next.
//
// A call may fail, and change nothing. So the drain is told when a later one gets no stack.
//
// The hook is a program of its own, so that the kernel never skips a report because a stack is
// being taken.
#pragma once

#include "../common/stack_outputs.h"
#include "common/user_threads.h"
#include "reports.h"
#include "stack_budget.h"

#ifdef TARGET_aarch64
#define AT_PC AT_pt_regs_pc
#else
#define AT_PC AT_pt_regs_ip
#endif

BPF_ARRAY(stack_holders, u32, PM_STACK_SLOTS);  // by slot: the thread whose stack the drain has
BPF_PERCPU_ARRAY(stackless, u64, 1);            // calls over the budget, or with no room in a ring
BPF_PROG_ARRAY(changing_reader, 1);

static void count_stackless(void) {
    u32 first = 0;
    u64 *count = stackless.lookup(&first);
    if (count)
        ++*count;
}

// Returns how many bytes a call is about, or 0 if it is not one that gets a stack.
static u64 size_of_call(u64 task, u32 name, const u64 *args) {
    if (name == PM_CALL_MMAP || name == PM_CALL_MUNMAP || name == PM_CALL_MPROTECT)
        return args[1];
    if (name == PM_CALL_MREMAP)
        return args[2];
    if (name == PM_CALL_SHMAT || name == PM_CALL_SHMDT)
        return LARGE_BYTES;
    if (name != PM_CALL_BRK || !args[0])
        return 0;
    s64 growth = page_up(args[0]) - page_up(word(mm_of(task) + AT_mm_struct_brk));
    return growth < 0 ? -growth : growth;
}

// Sends the stack of the current call, if it is to have one. Returns whether it did.
static int try_stack(void *ctx, u64 current, u64 regs, u32 slot) {
    u64 task = bpf_get_current_task();
    u32 tgid = bpf_get_current_pid_tgid() >> 32;
    u64 args[5];
    u32 name = read_call(current, regs, args);
    u64 size = size_of_call(task, name, args);
    struct account *account = account_of(tgid);
    if (!size || !account)
        return 0;
    u64 prot = name == PM_CALL_MMAP || name == PM_CALL_MPROTECT ? args[2] : 0;
    u64 sp = OWN(u64, regs, AT_pt_regs_sp);
    // The first call of the program's own always has one, so all before it is known to be start-up.
    int is_first = account->stage != RUNNING && account->tgid == tgid;
    if (is_first && is_loaders(account, task, OWN(u64, regs, AT_PC), name, prot))
        return 0;
    if (is_first || can_afford_call(account, tgid, name, size, prot, sp)) {
        struct pm_occasion occasion = {
            .start = args[0],
            .end = args[0] + size,
            .depth = depth_of(task, sp),
            .slot = slot,
            .call = name,
        };
        if (send_stack(ctx, &occasion, sizeof occasion))
            return 1;
    }
    count_stackless();
    return 0;
}

static int take_stack(void *ctx, u64 current, u64 regs) {
    u32 tid = bpf_get_current_pid_tgid();
    u32 slot = tid % PM_STACK_SLOTS;
    if (!is_current_wanted())
        return 0;
    int is_sent = try_stack(ctx, current, regs, slot);
    u32 *holder = stack_holders.lookup(&slot);
    if (holder && is_sent) {
        *holder = tid;
        changing_reader.call(ctx, 0);
    } else if (holder && *holder == tid) {
        *holder = 0;
        SEND(PM_STACKLESS, 0, 0);
    }
    return 0;
}

#if ON_FUNCTIONS

// down_write_killable(semaphore), with which each of those calls takes the mmap lock.
int changing(void *ctx) {
    void *current = typed_current_task();
    if (pointer_argument(ctx, 0) !=
        word((u64)bpf_get_current_task() + AT_task_struct_mm) + AT_mm_struct_mmap_lock)
        return 0;
    return take_stack(ctx, (u64)current, user_registers_of(current));
}

#elif UNDER_LOCK

// mmap_lock_acquire_returned(mm, write, success)
int changing(struct bpf_raw_tracepoint_args *ctx) {
    if (!(u8)ctx->args[LOCK_ARGUMENTS - 2] || !(u8)ctx->args[LOCK_ARGUMENTS - 1])
        return 0;
    void *current = typed_current_task();
    if (OWN(u64, current, AT_task_struct_mm) != ctx->args[0])
        return 0;
    return take_stack(ctx, (u64)current, user_registers_of(current));
}

#else

// sys_enter(regs, number)
int changing(struct bpf_raw_tracepoint_args *ctx) {
    return take_stack(ctx, bpf_get_current_task(), ctx->args[0]);
}

#endif
