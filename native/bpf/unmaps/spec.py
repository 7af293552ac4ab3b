"""Tells the loader which forms of the unmap probe to try on the running kernel, best first."""

import os
import re
from pathlib import Path
from typing import Any

# What each function of the probe is attached to, in the order of attaching.
_PROCESS_TRACEPOINTS = {
    "forked": "sched_process_fork",
    "loaded": "sched_process_exec",
    "exited": "sched_process_exit",
    "faulting": "signal_deliver",
    "crashing": "signal_deliver",  # those on one tracepoint run in this order
}
_LOCK_TRACEPOINTS = {
    "released": "mmap_lock_released",
    "searched": "vm_unmapped_area",
    "changing": "mmap_lock_acquire_returned",
    "acquired": "mmap_lock_acquire_returned",  # last, so that no call is begun and never finished
}
_SYSCALL_TRACEPOINTS = {
    "signalled": "signal_deliver",
    "returned": "sys_exit",
    "changing": "sys_enter",
    "entered": "sys_enter",
}
_KERNEL_FUNCTIONS = {
    "unmapping": "unmap_vmas",
    "moving": "copy_vma",
    "accounting": "vm_stat_account",
    "mapping": "perf_event_mmap",
    "advising": "find_vma_prev",
    "copying": "uprobe_dup_mmap",
    "replacing": "exec_mm_release",
    "ending": "taskstats_exit",
    "changing": "down_write_killable",
}
_COMMAND_LINE = Path("/proc/cmdline")
_FORMS = ("lock", "fentry", "kprobes", "syscalls")
_ARGUMENTS_WITH_MEMCG_PATH = 4


def _lock_arguments(btf: Any) -> int:
    """Counts those of mmap_lock_acquire_returned, or returns 0 if the lock has no tracepoints."""
    if not all(btf.has_name(f"btf_trace_{name}") for name in _LOCK_TRACEPOINTS.values()):
        return 0
    return int(btf.tracepoint_arguments(_LOCK_TRACEPOINTS["acquired"]))


def _release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:3]))


def _reports_layers(btf: Any) -> bool:
    """Tells whether MMAP2 may disagree with /proc about a file on an overlay. See overlays.h."""
    try:
        btf.offset("backing_file", "user_path")
    except ValueError:
        return False
    return not ((6, 12, 55) <= _release() < (6, 13) or _release() >= (6, 17, 5))


def _is_preemptible() -> bool:
    """Tells whether an fentry program can be preempted, after which its CPU skips it for a time."""
    words = {*_COMMAND_LINE.read_text(errors="replace").split(), *os.uname().version.split()}
    return bool(words & {"preempt=full", "preempt=lazy", "PREEMPT", "PREEMPT_RT"})


def forms(btf: Any) -> list[str]:
    """Returns the forms that are worth trying. The variable names others, separated by commas."""
    if named := [form for form in os.environ.get("PERFMAPD_PROBE_HOOK", "").split(",") if form]:
        return named
    if not btf.has_name("BPF_FUNC_task_pt_regs"):  # before Linux 5.15
        return ["syscalls"]
    on_functions = ["kprobes"] if _is_preemptible() else ["fentry", "kprobes"]
    # While a tracepoint with that path is in use, every process takes one global lock to build it.
    if not 0 < _lock_arguments(btf) < _ARGUMENTS_WITH_MEMCG_PATH:
        return [*on_functions, "syscalls"]
    # From 6.15 mremap is made otherwise than function_hooks.h expects.
    if _reports_layers(btf) and _release() < (6, 15):
        return [*on_functions, "lock", "syscalls"]
    return ["lock", "syscalls"]


def describe(form: str, btf: Any) -> dict[str, Any]:
    """Returns the fields of the loader's `Spec`. Raises ValueError if the kernel lacks a hook."""
    if form not in _FORMS:
        raise ValueError(f"PERFMAPD_PROBE_HOOK has {form}, which is none of {', '.join(_FORMS)}")
    on_functions = form in ("fentry", "kprobes")
    defines = {"UNDER_LOCK": int(form != "syscalls"), "ON_FUNCTIONS": int(on_functions)}
    tracepoints = dict(_PROCESS_TRACEPOINTS)
    if on_functions:
        defines["BY_KPROBES"] = int(form == "kprobes")
        defines["START_ARGUMENT"] = btf.parameters("unmap_vmas").index("start_addr")
        defines["NAMES_OVERLAYS"] = int(_reports_layers(btf))
    elif form == "lock":
        defines["LOCK_ARGUMENTS"] = _lock_arguments(btf)
        tracepoints |= _LOCK_TRACEPOINTS
    else:
        tracepoints |= _SYSCALL_TRACEPOINTS
    if btf.has_name("btf_trace_cgroup_attach_task"):
        tracepoints["moved"] = "cgroup_attach_task"
    hooks = [(name, "tracepoint", place) for name, place in tracepoints.items()]
    if on_functions:  # these first, since they are the likeliest to be refused
        hooks[:0] = [(name, form, place) for name, place in _KERNEL_FUNCTIONS.items()]
    return {
        "defines": defines,
        "map_headers": [
            "command.h",
            "reports.h",
            "samples.h",
            "function_hooks.h",
            "overlays.h",
            "call_hooks.h",
            "pending.h",
            "stacks.h",
            "stack_budget.h",
            "../common/targets.h",
            "../common/stack_outputs.h",
            "crashes.h",
        ],
        "maps": [
            "reports",
            "wakeups",
            "cgroup_migrations",
            "targets",
            "target_hints",
            "cgroup",
            "missed",
            "dropped",
            "reader",
            "small_stacks",
            "medium_stacks",
            "large_stacks",
            "stackless",
            "changing_reader",
            "faulting_reader",
        ],
        "stack_takers": ["changing", "faulting"],
        "perf_event_functions": ["sampled"],
        "hooks": hooks,
    }
