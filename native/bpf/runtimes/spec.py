"""Describes the reader of runtimes to the loader. It has one form."""

from typing import Any


def forms(btf: Any) -> list[str]:
    return ["tail calls"]


def describe(form: str, btf: Any) -> dict[str, Any]:
    """Returns the fields of the loader's `Spec`."""
    return {
        "defines": {"HAS_USER_REGISTERS": int(btf.has_name("BPF_FUNC_task_pt_regs"))},
        "map_headers": ["interpreters.h", "jvms.h", "maps.h"],
        "maps": ["messages", "builds", "jvms", "settings", "steps", "for_samples"],
        "own_maps": ["messages", "steps", "for_samples", "walks", "descriptions"],
        "perf_event_functions": ["begin"],
        "hooks": [],
        "steps": ["search", "find_thread", "take_frames"],  # in the order of enum step
    }
