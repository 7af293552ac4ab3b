// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Works out what a call did from how things stood before it and after.
//
// A call is noted when it has won the mmap write lock. What it did is reported just before it lets
// go, so the report is in order with other threads' changes, and is of what happened, not of what
// was asked. Where the lock cannot be hooked, the call's entry and exit serve.
#pragma once

#include "calls.h"
#include "common/vmas.h"
#include "mremap.h"
#include "pending.h"
#include "reports.h"

// Without the lock, other users of the address space may change it at any moment.
static int is_steady(u64 mm) {
    return UNDER_LOCK || half(mm + AT_mm_struct_mm_users) == 1;
}

// Records a call that may change the address space, and how things stand before it.
static void begin(void *ctx, u64 task, u64 current, u64 regs, u64 mm) {
    struct call call = {};
    u64 *args = call.args;
    u32 name = call.name = read_call(current, regs, args);
    if (name == PM_CALL_ENDING && UNDER_LOCK)
        name = call.name = PM_CALL_OTHER;
    if (name == PM_CALL_MPROTECT || (name == PM_CALL_OTHER && !UNDER_LOCK))
        return;
    if (name == PM_CALL_MMAP && !(args[3] & MAP_FIXED))
        return;
    if (name == PM_CALL_MADVISE && !is_about_forks(args[2]))
        return;
    if (name == PM_CALL_BRK && !args[0])
        return;  // only asks where the break is
    if (!is_current_wanted())
        return;
    call.mm = mm = UNDER_LOCK ? mm : mm_of(task);

    if (name == PM_CALL_ENDING) {
        observe(ctx, task, mm, PM_OBSERVED_AT_END);
        return;
    }
    if (name == PM_CALL_SHMAT) {  // a segment's id means nothing without its namespace
        SEND(PM_ATTACHING, 0, [PM_ATTACHING_NAMESPACE] = ipc_namespace(task));
        if (!UNDER_LOCK)
            return;
        name = call.name = PM_CALL_OTHER;
    }
    u16 kind = 0, flags = 0;
    u64 values[PM_VALUES] = {[PM_START] = args[0], [PM_END] = page_up(args[0] + args[1])};
    if (name == PM_CALL_CLONE) {
        kind = PM_DUP_MMAP;
        values[PM_START] = values[PM_END] = 0;
    } else if (name == PM_CALL_MADVISE) {
        kind = PM_ADVISED;
        flags = (u32)args[2] == MADV_DONTFORK ? PM_ADVISED_DONTFORK : 0;
    } else if (name == PM_CALL_MMAP) {  // in an MMAP2 it would look like mprotect
        kind = PM_MAP_FIXED_BEGIN;
        flags = PM_CALL_MMAP;
        call.before = makeup_of(mm);
    } else if (name == PM_CALL_BRK) {  // and this like mmap
        values[PM_START] = call.before = page_up(word(mm + AT_mm_struct_brk));
        values[PM_END] = page_up(args[0]);
        if (UNDER_LOCK && values[PM_END] == values[PM_START])
            return;
        if (values[PM_END] > values[PM_START]) {
            kind = PM_MAP_FIXED_BEGIN;
            flags = PM_CALL_BRK;
        }
    } else if (name == PM_CALL_MREMAP) {
        begin_mremap(&call);
    }
    if (kind)
        send(ctx, kind, flags, values);
    if (name == PM_CALL_CLONE || name == PM_CALL_MADVISE)
        return;
    if (!is_steady(mm))
        SEND(PM_SYSCALL_BEGIN, name, 0);
    call.total = total_of(mm);
    if (!open_call(task, &call))
        count_miss();
}

// Before Linux 6.13 an mremap shrinks its source before it checks the move, which may then fail.
static void report_lost_tail(void *ctx, struct call *call) {
    u64 start = call->args[0] + call->args[2], end = call->args[0] + call->args[1];
    if (!(call->args[3] & MREMAP_FIXED) || start >= end)
        return;
    struct place tail = place_of(call->mm, start);
    if (!tail.vma && tail.end >= end)
        SEND(PM_UNMAPPED, PM_CALL_MREMAP, [PM_START] = start, [PM_END] = end);
}

// Reports what a call did. `result` is known only to the system calls' hooks.
static void finish(void *ctx, struct call *call, u64 result) {
    u64 mm = call->mm;
    u64 start = call->args[0] & -(u64)PAGE_BYTES;
    u64 total = total_of(mm);
    s64 growth = total - call->total;
    u32 name = call->name;
    int has_failed = result > -4096ull;
    int has_removed = UNDER_LOCK ? growth < 0 : !has_failed;
    u16 kind = 0;
    u16 flags = name;
    u64 values[PM_VALUES] = {
        [PM_START] = start, [PM_END] = start, [PM_TOTAL_VM] = is_steady(mm) ? total : 0};
    // Whatever a call did, the total shows whether it has been reported in full.
    int must_report = growth < 0 || !UNDER_LOCK;
    if (name == PM_CALL_MUNMAP) {
        if (has_removed) {
            kind = PM_UNMAPPED;
            values[PM_END] = page_up(start + call->args[1]);
        }
    } else if (name == PM_CALL_SHMDT) {
        if (has_removed) {
            kind = PM_DETACHED;
            values[PM_END] = first_remains(mm, start);
            values[PM_REMOVED_BYTES] = growth < 0 ? -growth : 0;
        }
    } else if (name == PM_CALL_BRK) {
        u64 end = page_up(word(mm + AT_mm_struct_brk));
        if (end < call->before) {
            kind = PM_UNMAPPED;
            values[PM_START] = end;
            values[PM_END] = call->before;
        }
        must_report |= end == call->before;  // so that the next MMAP2 is not taken for its work
    } else if (name == PM_CALL_MREMAP ||
               (must_report && (UNDER_LOCK || has_failed || name != PM_CALL_MMAP))) {
        struct place place = place_of(mm, start);
        if (name == PM_CALL_MREMAP) {
            u16 is_unsure = 0;
            kind = finish_mremap(call, place, growth, address_in(result), values, &is_unsure);
            if (kind == PM_MOVED) {
                int keeps_source = call->args[3] & MREMAP_DONTUNMAP || !call->args[1];
                flags = keeps_source * PM_MOVED_KEEPS_SOURCE | is_unsure * PM_MOVED_MAY_BE_PARTIAL;
            } else if (!kind) {
                values[PM_START] = values[PM_END] = 0;
            }
            must_report |= growth != 0;
        } else if (!place.vma && place.end) {
            // A failed MAP_FIXED leaves a hole there, and so does io_destroy.
            values[PM_END] = place.end;
        }
    } else if (name == PM_CALL_MMAP) {
        must_report |= !growth && makeup_of(mm) == call->before;  // it may have failed
    }
    if (!kind && must_report) {
        kind = PM_IMPLICIT_UNMAP;
        values[PM_REMOVED_BYTES] = growth < 0 && values[PM_TOTAL_VM] ? -growth : 0;
    }
    if (name == PM_CALL_MREMAP && kind != PM_MOVED && growth < 0)
        report_lost_tail(ctx, call);
    if (kind)
        send(ctx, kind, flags, values);
}

#if UNDER_LOCK

static int locked(void *ctx, u64 mm) {
    void *current = typed_current_task();
    u64 task = bpf_get_current_task();
    // Fork locks the child's space too, and a dying task its old one with a call still in its
    // registers.
    if (OWN(u64, current, AT_task_struct_mm) == mm) {
        begin(ctx, task, (u64)current, user_registers_of(current), mm);
        // This comes last, or the verifier would walk the loops above once for each of its paths.
        wake_drain(ctx);
        return 0;
    }
    u64 own = mm_of(task);
    // An exec begins by locking an empty space. Before Linux 6.16 a dying task lets go of its own
    // ahead of sched_process_exit, and locks it to take it down.
    int is_ending = own ? !total_of(mm) : !DUMPABLE_IS_OF_TASK;
    if (is_ending && is_wanted(task))
        observe(ctx, task, own ? own : mm, PM_OBSERVED_AT_END);
    return 0;
}

// mmap_lock_acquire_returned(mm, write, success). Older kernels have a memcg_path after mm.
int acquired(struct bpf_raw_tracepoint_args *ctx) {
    return (u8)ctx->args[LOCK_ARGUMENTS - 2] && (u8)ctx->args[LOCK_ARGUMENTS - 1]
               ? locked(ctx, ctx->args[0])
               : 0;
}

// mmap_lock_released(mm, ...). The write lock may have been downgraded, so any release counts.
int released(struct bpf_raw_tracepoint_args *ctx) {
    u64 task = bpf_get_current_task();
    struct call *call = call_of(task);
    if (!call || call->mm != ctx->args[0])
        return 0;
    finish(ctx, call, 0);
    close_call(task, call);
    return 0;
}

// vm_unmapped_area(address, info)
int searched(struct bpf_raw_tracepoint_args *ctx) {
    u64 task = bpf_get_current_task();
    u64 address = ctx->args[0];
    struct call *call = call_of(task);
    if (call && !(address & (PAGE_BYTES - 1)))
        call->found = address;
    return 0;
}

#else

// sys_enter(regs, number)
int entered(struct bpf_raw_tracepoint_args *ctx) {
    u64 task = bpf_get_current_task();
    begin(ctx, task, task, ctx->args[0], 0);
    return 0;
}

// sys_exit(regs, result)
int returned(struct bpf_raw_tracepoint_args *ctx) {
    u64 task = bpf_get_current_task();
    u64 result = ctx->args[1];
    struct call *call = call_of(task);
    if (!call)
        return 0;
    finish(ctx, call, result);
    close_call(task, call);
    return 0;
}

// signal_deliver(signal, info, action). With no handler, it is likely to end the process.
int signalled(struct bpf_raw_tracepoint_args *ctx) {
    u64 task = bpf_get_current_task();
    u64 action = ctx->args[2];
    u64 mm = mm_of(task);
    if (mm && !word(action) && is_current_wanted())
        observe(ctx, task, mm, PM_OBSERVED_AT_END);
    return 0;
}

#endif
