"""What the period of an event's sample measures."""

import re
from enum import StrEnum


class EventUnit(StrEnum):
    """The unit of an event's periods. The values are stored in summaries, and shown by `status`."""

    NANOSECONDS = "nanoseconds"
    CYCLES = "cycles"
    BYTES = "bytes"
    COUNT = "count"  # occurrences of the event


# These are worked out from the history of maps, when a query names one. They count bytes.
LIVE_BYTES, MAPPED_BYTES = BYTE_EVENTS = "live-bytes", "mapped-bytes"
# Time off the CPU, and that added to time on it. They count nanoseconds.
OFF_CPU, WALL = WAIT_EVENTS = "off-cpu", "wall"
# What a thread may be doing. The first three are in the order of their numbers in records.h.
SLEEPING, DISK, RUNNABLE, RUNNING = STATES = "sleeping", "disk", "runnable", "running"
LOWEST_THRESHOLD_NS = 1_000_000  # from which every wait is recorded whole

_PERF_EVENT_UNITS = {
    "cpu-clock": EventUnit.NANOSECONDS,
    "task-clock": EventUnit.NANOSECONDS,
    "cycles": EventUnit.CYCLES,
    "cpu-cycles": EventUnit.CYCLES,
}


def perf_event_units(events: list[str]) -> dict[str, EventUnit]:
    """Gives the unit of each of perf's events, for whoever writes a summary.

    A name may have modifiers or terms, as in `cycles:u` and `cpu-clock/freq=99/`.
    """
    return {
        event: _PERF_EVENT_UNITS.get(re.split("[:/]", event)[0], EventUnit.COUNT)
        for event in events
    }


IMPORTED_DATA = "perf"  # the method of the data samples in a perf.data
