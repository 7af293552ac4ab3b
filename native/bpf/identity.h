// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Who a process is, and in which cgroup. /proc can say, but not of one that is soon gone.
#pragma once

#include "tasks.h"

// The flags of a report. Credentials change with no tracepoint, so they are read at both ends of
// each program's life.
enum { IS_DUMPABLE = 1, IS_CAPABLE = 2, IS_BEGINNING = 4, IS_ENDING = 8 };

#ifdef AT_task_exec_state_dumpable
#define DUMPABLE_IS_OF_TASK 1
INLINE int is_dumpable(u64 task, u64 mm) {
    return half(word(task + AT_task_struct_exec_state) + AT_task_exec_state_dumpable) == 1;
}
#else
#define DUMPABLE_IS_OF_TASK 0
INLINE int is_dumpable(u64 task, u64 mm) { return (word(mm + AT_mm_struct_flags) & 3) == 1; }
#endif

INLINE u64 cgroup_id(u64 task) {
#ifdef AT_task_struct_cgroups
    u64 cgroup = word(word(task + AT_task_struct_cgroups) + AT_css_set_dfl_cgrp);
    return word(word(cgroup + AT_cgroup_kn) + AT_kernfs_node_id);
#else
    return 0;
#endif
}

// Returns the flags.
INLINE u16 read_identity(u64 task, u64 mm, u64 *values) {
    u64 cred = word(task + AT_task_struct_real_cred);
    _Static_assert(AT_cred_egid - AT_cred_uid == 5 * sizeof(u32), "struct cred has changed");
    values[0] = process_id(task);
    bpf_probe_read_kernel(&values[1], 3 * sizeof(u64), (void *)(cred + AT_cred_uid));
    values[4] = cgroup_id(task);
    return (is_dumpable(task, mm) ? IS_DUMPABLE : 0) | (word(cred + AT_cred_cap_permitted) ? IS_CAPABLE : 0);
}
