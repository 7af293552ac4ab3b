// SPDX-License-Identifier: Apache-2.0 OR GPL-2.0-only
//
// Chooses whom to record. The loader defines FOLLOW_PIDS when only the processes in `targets` are
// wanted, and FOLLOW_CGROUP when only those in `cgroup` are.
#pragma once

#include "common/records.h"
#include "common/tasks.h"

BPF_HASH(targets, u32, u32, 32768);
// By the low bits of a pid: whether any target has had them. It is far quicker to look in.
BPF_ARRAY(target_hints, u32, PM_TARGET_HINTS);
BPF_CGROUP_ARRAY(cgroup, 1);

static int is_target(u32 pid) {
#ifdef FOLLOW_PIDS
    u32 slot = pid % PM_TARGET_HINTS;
    u32 *hint = target_hints.lookup(&slot);
    return hint && *hint && targets.lookup(&pid);
#else
    return pid != 0;
#endif
}

static int is_wanted(u64 task) {
    return is_target(process_id(task));
}

// As is_wanted, for the current task. This is all that most hooks cost a bystander.
static int is_current_wanted(void) {
#if defined(FOLLOW_CGROUP)  // its outputs would drop the reports, but only once they were made
    return cgroup.check_current_task(0) == 1;
#elif defined(PID_NAMESPACE)
    return is_wanted(bpf_get_current_task());
#else
    return is_target(bpf_get_current_pid_tgid() >> 32);
#endif
}
