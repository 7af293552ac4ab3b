"""Tells the loader how to compile and attach the unmap probe on the running kernel."""

import os
from typing import Any

# The tracepoint for each function, in the order of attaching.
_PROCESS_HOOKS = {
    "forked": "sched_process_fork",
    "loaded": "sched_process_exec",
    "exited": "sched_process_exit",
}
_LOCK_HOOKS = {
    "released": "mmap_lock_released",
    "searched": "vm_unmapped_area",
    "acquired": "mmap_lock_acquire_returned",  # last, so that no call is begun and never finished
}
_SYSCALL_HOOKS = {"returned": "sys_exit", "entered": "sys_enter"}


def _can_hook_the_lock(btf: Any) -> bool:
    """Returns true from Linux 5.15. The variable lets a newer kernel be treated as an older."""
    needs = ["BPF_FUNC_task_pt_regs", *(f"btf_trace_{name}" for name in _LOCK_HOOKS.values())]
    return os.environ.get("PERFMAPD_PROBE_HOOK") != "syscalls" and all(map(btf.has_name, needs))


def describe(btf: Any, follows_pids: bool) -> dict[str, Any]:
    """Returns the fields of the loader's `Spec`."""
    under_lock = _can_hook_the_lock(btf)
    defines = {"UNDER_LOCK": int(under_lock)}
    if under_lock:
        defines["LOCK_ARGUMENTS"] = btf.tracepoint_arguments(_LOCK_HOOKS["acquired"])
    tracepoints = _PROCESS_HOOKS | (_LOCK_HOOKS if under_lock else _SYSCALL_HOOKS)
    if btf.has_name("btf_trace_cgroup_attach_task"):
        tracepoints["moved"] = "cgroup_attach_task"
    return {
        "variant": "lock" if under_lock else "syscalls",
        "defines": defines,
        "map_headers": ["pending.h"],
        "maps": ["reports", "wakeups", "cgroup_migrations", "targets", "missed"],
        "perf_event_functions": ["sampled"] if follows_pids else [],
        "tracepoints": tracepoints,
    }
