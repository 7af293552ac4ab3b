// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Reads the kernel's memory, and the few facts about a task that the probe needs.
#pragma once

#include "arithmetic.h"
#include "messages.h"

// PF_EXITING, PF_IO_WORKER, PF_USER_WORKER and PF_KTHREAD. A worker has its maker's thread pointer.
#define RUNS_NO_USER_CODE 0x204014

INLINE u64 word(u64 address) {
    u64 value = 0;
    bpf_probe_read_kernel(&value, sizeof value, (void *)address);
    return value;
}

INLINE u32 half(u64 address) {
    u32 value = 0;
    bpf_probe_read_kernel(&value, sizeof value, (void *)address);
    return value;
}

// bpf_get_current_task_btf and bpf_task_pt_regs, by number, since bcc lacks them before 0.22.
static void *(*typed_current_task)(void) = (void *)158;
static u64 (*user_registers_of)(void *task) = (void *)175;

// A member of the current task or its registers. Under the lock the verifier knows their types, and
// allows a plain load.
#if UNDER_LOCK
#define OWN(type, base, offset) (*(type *)((char *)(base) + (offset)))
#else
#define OWN(type, base, offset) \
    (sizeof(type) == sizeof(u64) ? word((base) + (offset)) : half((base) + (offset)))
#endif

INLINE u64 page_up(u64 address) {
    return address + (-address & (PAGE_BYTES - 1));
}

INLINE u64 mm_of(u64 task) {
    return word(task + AT_task_struct_mm);
}

// When the task's process started. With the pid, that tells it from every other process.
INLINE u64 start_time_of(u64 task) {
    return word(word(task + AT_task_struct_group_leader) + AT_task_struct_start_time);
}

// The address space's total_vm, in bytes.
INLINE u64 total_of(u64 mm) {
    return word(mm + AT_mm_struct_total_vm) * PAGE_BYTES;
}

// How much of that is code and how much data, as one number. A call that fails may leave mappings
// split, but cannot change this unless it changes the total.
INLINE u64 makeup_of(u64 mm) {
    return word(mm + AT_mm_struct_exec_vm) << 32 ^ word(mm + AT_mm_struct_data_vm);
}

INLINE u32 ipc_namespace(u64 task) {
#ifdef AT_ipc_namespace_ns
    return half(word(word(task + AT_task_struct_nsproxy) + AT_nsproxy_ipc_ns) +
                AT_ipc_namespace_ns + AT_ns_common_inum);
#else
    return 0;
#endif
}

#ifdef PID_NAMESPACE

// The number of a struct pid as the recorder sees it, or 0 for one outside its namespace.
INLINE u32 number_of(u64 pid) {
    u32 deepest = half(pid + AT_pid_level);
    u32 found = 0;
    ROLLED
    for (u32 level = 1; level <= 32 && level <= deepest; level++) {
        u64 upid = pid + AT_pid_numbers + level * 2 * sizeof(u64);
        u64 namespace = word(upid + AT_upid_ns);
        if (half(namespace + AT_pid_namespace_ns + AT_ns_common_inum) != PID_NAMESPACE)
            continue;
        found = half(upid + AT_upid_nr);
        break;
    }
    return found;
}

INLINE u32 thread_id(u64 task) {
    return number_of(word(task + AT_task_struct_thread_pid));
}

INLINE u32 process_id(u64 task) {
    return thread_id(word(task + AT_task_struct_group_leader));
}

#else

INLINE u32 thread_id(u64 task) {
    return half(task + AT_task_struct_pid);
}

INLINE u32 process_id(u64 task) {
    return half(task + AT_task_struct_tgid);
}

#endif
