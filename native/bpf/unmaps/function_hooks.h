// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Reports each change from the entry of a kernel function that makes it, by fentry or kprobes.
//
// This is for kernels on which the mmap lock's tracepoints slow every process. Each function here
// runs under the lock, when the change can no longer fail, and none runs in a common page fault.
// Each is called from another of the kernel's files, so that no compiler has inlined or split it.
//
// spec.py defines:
//   BY_KPROBES       1, or 0 for fentry
//   START_ARGUMENT   which of unmap_vmas's arguments is the start. The end is the next
//   NAMES_OVERLAYS   1 where overlays.h is needed
#pragma once

#include "calls.h"
#include "common/vmas.h"
#include "reports.h"
#if NAMES_OVERLAYS
#include "overlays.h"
#endif

// Where an argument of the hooked function lies in the context.
INLINE u64 place_of_argument(int index) {
#if !BY_KPROBES
    return index * sizeof(u64);
#elif defined(TARGET_aarch64)
    return AT_pt_regs_regs + index * sizeof(u64);
#else
    const u64 places[] = {AT_pt_regs_di, AT_pt_regs_si, AT_pt_regs_dx, AT_pt_regs_cx,
                          AT_pt_regs_r8};
    return places[index];
#endif
}

INLINE u64 argument(void *ctx, int index) {
    return OWN(u64, ctx, place_of_argument(index));
}

// Reads a pointer as a plain number. The verifier refuses some of their types.
INLINE u64 pointer_argument(void *ctx, int index) {
    return word((u64)ctx + place_of_argument(index));
}

INLINE u32 read_current_call(u64 *args) {
    void *current = typed_current_task();
    return read_call((u64)current, user_registers_of(current), args);
}

INLINE u64 current_mm(void) {
    return OWN(u64, typed_current_task(), AT_task_struct_mm);
}

// unmap_vmas(tlb, ..., first, start, end, ...), for every mapping that is removed.
int unmapping(void *ctx) {
    if (!is_current_wanted())
        return 0;
    u64 first = pointer_argument(ctx, START_ARGUMENT - 1);
    u64 start = argument(ctx, START_ARGUMENT);
    u64 end = argument(ctx, START_ARGUMENT + 1);
    u64 mm = word(first + AT_vm_area_struct_vm_mm);
    if (mm != current_mm())
        return 0;  // a whole space is being taken down
    u64 args[5];
    u32 name = read_current_call(args);
    // The total has yet to fall. By how much is known if one mapping fills the range. An mmap that
    // fails comes here twice, the second time with memory that was never counted.
    int is_one = word(first + AT_vm_area_struct_vm_start) == start &&
                 word(first + AT_vm_area_struct_vm_end) == end;
    int is_counted = name == PM_CALL_MUNMAP || name == PM_CALL_MREMAP || name == PM_CALL_BRK;
    u64 total = is_one && is_counted ? total_of(mm) - (end - start) : 0;
    if (name == PM_CALL_MREMAP && args[3] & MREMAP_FIXED && start == args[4])
        name = PM_CALL_MMAP;  // it clears the way, as MAP_FIXED does
    SEND(PM_UNMAPPED, name, [PM_START] = start, [PM_END] = end, [PM_TOTAL_VM] = total);
    wake_drain(ctx);
    return 0;
}

// copy_vma(&source, to, new_length, ...), when mremap has shrunk the source and cleared the target.
// If the move fails after all, the target is unmapped next, with a total that gives that away.
int moving(void *ctx) {
    if (!is_current_wanted())
        return 0;
    u64 args[5];
    read_current_call(args);
    u64 rest = page_size_of(word(pointer_argument(ctx, 0))) - 1;
    u64 length = args[1] + (-args[1] & rest);
    u64 new_length = argument(ctx, 2);
    if (length > new_length)
        length = new_length;
    int keeps_source = args[3] & MREMAP_DONTUNMAP || !length;
    SEND(
        PM_MOVED,
        keeps_source * PM_MOVED_KEEPS_SOURCE, [PM_MOVED_FROM] = args[0], [PM_MOVED_LENGTH] = length,
        [PM_MOVED_TO] = argument(ctx, 1), [PM_MOVED_NEW_LENGTH] = new_length,
        [PM_TOTAL_VM] = total_of(current_mm()) + new_length - (keeps_source ? 0 : length));
    wake_drain(ctx);
    return 0;
}

// vm_stat_account(mm, flags, pages). An mremap in place counts its growth, and a move all it has.
int accounting(void *ctx) {
    u64 args[5];
    s64 growth = argument(ctx, 2) * PAGE_BYTES;
    if (growth <= 0 || !is_current_wanted() || read_current_call(args) != PM_CALL_MREMAP)
        return 0;
    u64 length = page_up(args[1]), new_length = page_up(args[2]);
    if (!length || length + growth != new_length)
        return 0;
    SEND(PM_MOVED,
         0, [PM_MOVED_FROM] = args[0], [PM_MOVED_LENGTH] = length, [PM_MOVED_TO] = args[0],
         [PM_MOVED_NEW_LENGTH] = new_length, [PM_TOTAL_VM] = total_of(current_mm()) + growth);
    wake_drain(ctx);
    return 0;
}

// perf_event_mmap(vma), just ahead of each MMAP2, to say what that will not.
int mapping(void *ctx) {
    if (!is_current_wanted())
        return 0;
    u64 args[5];
    u32 name = read_current_call(args);
    if (name == PM_CALL_BRK) {
        SEND(PM_MAP_FIXED_BEGIN, name, [PM_START] = page_up(word(current_mm() + AT_mm_struct_brk)),
             [PM_END] = page_up(args[0]));
    } else if (name == PM_CALL_SHMAT) {
        SEND(PM_ATTACHING, 0, [PM_ATTACHING_NAMESPACE] = ipc_namespace(bpf_get_current_task()));
    }
#if NAMES_OVERLAYS
    report_if_overlaid(ctx, pointer_argument(ctx, 0));
#endif
    wake_drain(ctx);
    return 0;
}

// find_vma_prev(mm, address, ...), with which madvise begins its walk.
int advising(void *ctx) {
    u64 args[5];
    if (!is_current_wanted() || read_current_call(args) != PM_CALL_MADVISE ||
        !is_about_forks(args[2]))
        return 0;
    SEND(PM_ADVISED, (u32)args[2] == MADV_DONTFORK ? PM_ADVISED_DONTFORK : 0, [PM_START] = args[0],
         [PM_END] = page_up(args[0] + args[1]));
    return 0;
}

// uprobe_dup_mmap(old, new), when a fork is about to copy the mappings.
int copying(void *ctx) {
    if (!is_current_wanted())
        return 0;
    SEND(PM_DUP_MMAP, 0, 0);
    wake_drain(ctx);
    return 0;
}

INLINE void observe_ending(void *ctx) {
    if (current_mm() && is_current_wanted()) {
        observe(ctx, bpf_get_current_task(), current_mm(), PM_OBSERVED_AT_END);
        wake_drain(ctx);
    }
}

// exec_mm_release(task, mm), when an exec has passed its point of no return.
int replacing(void *ctx) {
    observe_ending(ctx);
    return 0;
}

// taskstats_exit(task, is_last_thread). It comes before both EXIT and the loss of the task's space,
// whose order differs between kernels.
int ending(void *ctx) {
    if ((u32)argument(ctx, 1))
        observe_ending(ctx);
    return 0;
}
