"""The rows about address spaces: their mappings and changes, and who made those."""

from typing import TypedDict

from perfmapd.query.rows import Method
from perfmapd.query.rows.frames import FrameRow, NameFields
from perfmapd.query.rows.objects import ObjectFields


class BackingFields(TypedDict):
    """What a mapping shows."""

    device: str | None
    inode: int | None
    path: str


class MappingFields(TypedDict):
    """A line of /proc/PID/maps."""

    start: str
    end: str
    perms: str
    offset: int
    device: str | None
    inode: int | None
    path: str


class MappingRow(MappingFields):
    """A row of `maps`."""

    exact: bool


class ChangeRow(TypedDict):
    """A row of `watch`."""

    time_ns: int
    wall_ns: int
    pid: int
    kind: str
    effect: str | None
    start: str
    end: str
    perms: str | None
    path: str | None
    moved_from: str | None
    moved_to: str | None


class HistoryRow(ChangeRow):
    """A row of `history`."""

    stack: list[FrameRow] | None
    tid: int | None


class ResolutionRow(NameFields, ObjectFields):
    """A row of `resolve`."""

    mapped: bool
    source: str | None
    backdated: bool
    mapped_ns: int | None
    mapped_by: list[FrameRow] | None
    unmapped_by: list[FrameRow] | None
    unmapped_ns: int | None
    reason: str | None
    exact: bool


class LeakRow(TypedDict):
    """A row of `leaks PID`."""

    bytes: int
    reserved_bytes: int
    touched_bytes: int | None
    mappings: int
    oldest_ns: int
    oldest_wall_ns: int
    age_ns: int
    stack: list[FrameRow] | None
    reason: str | None
    exact: bool


class GrowthRow(TypedDict):
    """A row of `leaks` with no pid."""

    pid: int
    comm: str | None
    growth_bytes: int
    bytes: int
    reserved_bytes: int
    mappings: int
    since_ns: int
    elapsed_ns: int
    exact: bool


class CrashRow(TypedDict):
    """A row of `crashes`."""

    pid: int
    comm: str | None
    tid: int | None
    thread: str | None
    time_ns: int
    wall_ns: int
    signal: str
    fatal_signal: str
    cause: str
    explanation: str
    address: str | None
    access: str | None
    stack: list[FrameRow] | None
    symbol: str | None
    path: str | None
    mapped_by: list[FrameRow] | None
    mapped_ns: int | None
    mapped_tid: int | None
    mapped_thread: str | None
    unmapped_by: list[FrameRow] | None
    unmapped_ns: int | None
    unmapped_tid: int | None
    unmapped_thread: str | None
    protected_by: list[FrameRow] | None
    protected_ns: int | None
    protected_tid: int | None
    protected_thread: str | None
    largest: list[LeakRow]
    growing: list[LeakRow]
    exact: bool


class ReplayedRow(MappingRow):
    """A row of `replay`."""

    pid: int


class JournalRow(TypedDict):
    """A row of `replay --events`. The fields are those of the event's class in model/events.py."""

    time_ns: int
    pid: int | None
    event: str
    fields: dict[str, object]


MAPS = Method[MappingRow]("Maps")
RESOLVE = Method[ResolutionRow]("Resolve")
HISTORY = Method[HistoryRow]("History")
LEAKS = Method[LeakRow]("Leaks")
GROWTH = Method[GrowthRow]("Growth")
CRASHES = Method[CrashRow]("Crashes")
