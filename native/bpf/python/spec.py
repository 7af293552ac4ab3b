"""Describes the reader of CPython's frames to the loader. It has one form."""

from typing import Any


def forms(btf: Any) -> list[str]:
    return ["tail calls"]


def describe(form: str, btf: Any) -> dict[str, Any]:
    """Returns the fields of the loader's `Spec`."""
    return {
        "defines": {},
        "map_headers": ["interpreters.h", "maps.h"],
        "maps": ["messages", "builds", "settings", "steps", "for_samples"],
        "own_maps": ["messages", "steps", "for_samples", "walks", "descriptions"],
        "perf_event_functions": ["begin"],
        "hooks": [],
        "steps": ["search", "find_thread", "take_frames"],  # in the order of enum step
    }
