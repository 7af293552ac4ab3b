// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Reads a process's credentials and cgroup. /proc has them too, but not of one that is soon gone.
// Credentials change with no tracepoint, so they are read at both ends of each program's life.
#pragma once

#include "common/records.h"
#include "common/tasks.h"

#ifdef AT_task_exec_state_dumpable
#define DUMPABLE_IS_OF_TASK 1
INLINE int is_dumpable(u64 task, u64 mm) {
    return half(word(task + AT_task_struct_exec_state) + AT_task_exec_state_dumpable) == 1;
}
#else
#define DUMPABLE_IS_OF_TASK 0
INLINE int is_dumpable(u64 task, u64 mm) {
    return (word(mm + AT_mm_struct_flags) & 3) == 1;
}
#endif

INLINE u64 cgroup_id(u64 task) {
#ifdef AT_task_struct_cgroups
    u64 cgroup = word(word(task + AT_task_struct_cgroups) + AT_css_set_dfl_cgrp);
    return word(word(cgroup + AT_cgroup_kn) + AT_kernfs_node_id);
#else
    return 0;
#endif
}

// Fills the values of a PM_OBSERVED, and returns its flags.
INLINE u16 read_identity(u64 task, u64 mm, u64 *values) {
    u64 cred = word(task + AT_task_struct_real_cred);
    _Static_assert(AT_cred_egid - AT_cred_uid == 5 * sizeof(u32), "struct cred has changed");
    values[PM_OBSERVED_PID] = process_id(task);
    bpf_probe_read_kernel(&values[PM_OBSERVED_REAL_IDS], 3 * sizeof(u64),
                          (void *)(cred + AT_cred_uid));
    values[PM_OBSERVED_CGROUP] = cgroup_id(task);
    return (is_dumpable(task, mm) ? PM_OBSERVED_DUMPABLE : 0) |
           (word(cred + AT_cred_cap_permitted) ? PM_OBSERVED_CAPABLE : 0);
}
