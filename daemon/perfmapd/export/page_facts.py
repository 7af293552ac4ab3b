"""What the page shows of a recording and its crashes, whether it is served or exported.

Its times are milliseconds by the wall clock.
"""

from typing import TypedDict

from perfmapd.model.units import LIVE_BYTES, MAPPED_BYTES, OFF_CPU, WALL
from perfmapd.query.gaps import CAUSES
from perfmapd.query.rows.maps import CrashRow
from perfmapd.query.rows.status import StatusRow
from perfmapd.stack_text import stack_lines

MS = 1_000_000  # nanoseconds

_TITLES = {
    OFF_CPU: "Waiting",
    WALL: "Running and waiting",
    MAPPED_BYTES: "Memory: mapped",
    LIVE_BYTES: "Memory: still mapped",
}


class EventChoice(TypedDict):
    """An entry of the menu of events."""

    name: str
    title: str
    isAbsent: bool


class GapFacts(TypedDict):
    """A stretch with nothing recorded, and why."""

    since: float
    until: float
    text: str


class About(TypedDict):
    """A recording. The first event is the one that the page opens on."""

    host: str
    recording: bool
    since: float
    until: float
    samples: int
    frequency: int | None
    lost: dict[str, int]
    gaps: list[GapFacts]
    events: list[EventChoice]
    hasMapStacks: bool


class CrashFacts(TypedDict):
    """A crash, with the lines of each of its stacks by title."""

    pid: int
    time: float
    explanation: str
    stacks: dict[str, list[str]]


def event_choice(status: StatusRow, event: str) -> EventChoice:
    is_cpu = status["event_units"].get(event) in ("nanoseconds", "cycles")
    title = _TITLES.get(event) or (f"CPU: {event}" if is_cpu else event)
    is_absent = event in (OFF_CPU, WALL) and OFF_CPU not in status["event_units"]
    if is_absent:
        title += " (not recorded)"
    return {"name": event, "title": title, "isAbsent": is_absent}


def about(status: StatusRow) -> About:
    sampled = [*status["events"], *status["data_events"], *status["event_units"]]
    events = dict.fromkeys([*(event for event in sampled if event not in _TITLES), *_TITLES])
    return {
        "host": status["host"],
        "recording": status["recording"],
        "since": status["started_wall_ns"] / MS,
        "until": status["tracked_wall_ns"] / MS,
        "samples": status["samples"] - status["expired_samples"],
        "frequency": status["frequency"],
        "lost": {cause: count for cause, count in status["lost_by_cause"].items() if count},
        "gaps": [
            {
                "since": gap["since_wall_ns"] / MS,
                "until": gap["until_wall_ns"] / MS,
                "text": CAUSES.get(gap["cause"], gap["cause"]),
            }
            for gap in status["gaps"]
        ],
        "events": [event_choice(status, event) for event in events],
        "hasMapStacks": status["takes_map_stacks"],
    }


def crash_facts(row: CrashRow) -> CrashFacts:
    stacks = {
        f"In thread {row['tid']} ({row['thread']})": row["stack"],
        "Unmapped by": row["unmapped_by"],
        "Protected by": row["protected_by"],
        "Mapped by": row["mapped_by"],
        "Most of its memory was mapped by": row["largest"][0]["stack"] if row["largest"] else None,
    }
    return {
        "pid": row["pid"],
        "time": row["wall_ns"] / MS,
        "explanation": f"{row['explanation'][0].upper()}{row['explanation'][1:]}.",
        "stacks": {title: stack_lines(stack) for title, stack in stacks.items() if stack},
    }
