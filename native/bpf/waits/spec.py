"""Tells the loader how the program that follows waits can hook the running kernel."""

import os
import re
from pathlib import Path
from typing import Any

# A hook that runs as the thread that has just been given the CPU.
_RESUMING = {
    "tracepoint": "sched_exit_tp",
    "kprobes": "finish_task_switch.isra.0 finish_task_switch",  # compilers differ
}
_POSSIBLE_CPUS = Path("/sys/devices/system/cpu/possible")
_REGISTERS = {"x86_64": 21, "aarch64": 34}


def forms(btf: Any) -> list[str]:
    return ["tracepoint" if btf.has_name("btf_trace_sched_exit_tp") else "kprobes"]


def describe(form: str, btf: Any) -> dict[str, Any]:
    """Returns the fields of the loader's `Spec`. Raises ValueError if the kernel is too old."""
    if not btf.has_name("BPF_FUNC_task_pt_regs"):
        raise ValueError("waits need Linux 5.15")
    word, bit = divmod(btf.bit_offset("task_struct", "in_iowait"), 32)
    return {
        "defines": {
            "AT_IOWAIT_WORD": 4 * word,
            "IOWAIT_BIT": bit,
            "CPUS": int(re.findall(r"\d+", _POSSIBLE_CPUS.read_text())[-1]) + 1,
            "REGISTER_BYTES": 8 * _REGISTERS[os.uname().machine],
        },
        "map_headers": [
            *("../common/stack_outputs.h", "../common/targets.h"),
            *("scan.h", "waiters.h", "places.h"),
        ],
        "maps": ["places", "wait_settings", "lost_waits", "resumed_reader", "waking_reader"],
        "borrowed_maps": [
            *("targets", "target_hints", "cgroup"),
            *("small_stacks", "medium_stacks", "large_stacks"),
        ],
        "stack_takers": ["resumed", "waking"],
        "perf_event_functions": [],
        "hooks": [
            ("ended", "tracepoint", "sched_process_exit"),
            ("resumed", form, _RESUMING[form]),
            ("scanning", "iterator", "bpf_iter_task"),
            ("waking", "tracepoint", "sched_waking"),
            ("born", "tracepoint", "sched_wakeup_new"),
            ("executed", "tracepoint", "sched_process_exec"),
        ],
    }
