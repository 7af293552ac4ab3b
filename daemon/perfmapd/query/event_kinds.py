"""Tells from an event's name what its periods count."""

import re

_CLOCKS = ("cpu-clock", "task-clock")
_CYCLES = ("cycles", "cpu-cycles")


def _bare_name(event: str) -> str:
    """Without perf's modifiers and terms, as in `cycles:u` and `cpu-clock/freq=99/`."""
    return re.split("[:/]", event)[0]


def is_clock(event: str) -> bool:
    """Whether the event's periods are nanoseconds."""
    return _bare_name(event) in _CLOCKS


def is_cycles(event: str) -> bool:
    return _bare_name(event) in _CYCLES
