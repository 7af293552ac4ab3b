"""The rows that the exports, the viewer and `push` are made from."""

from typing import NotRequired, TypedDict

from perfmapd.query.rows import Method
from perfmapd.query.rows.frames import FrameRow, PlaceRow
from perfmapd.query.rows.maps import BackingFields, MappingFields


class SegmentFields(TypedDict):
    """The segment that a row came from. `segment_ns` is its start."""

    host: str
    boot_id: str
    segment_ns: int


class ClockSyncRow(TypedDict):
    """The offset of the wall clock, from a time on."""

    since_ns: int
    wall_offset_ns: int


class SegmentRow(SegmentFields):
    """A row of `Segments`."""

    number: int
    run: int
    since_ns: int
    until_ns: int
    eras: list[ClockSyncRow]
    ended: bool
    events: list[str]  # those that `Profile` can be asked for, but for data events and `wall`


class LifetimeRow(SegmentFields, MappingFields):
    """A row of `Lifetimes`: a mapping, and when it began and ended within one segment."""

    pid: int
    comm: str | None
    since_ns: int
    until_ns: int
    since_wall_ns: int
    until_wall_ns: int
    begun: bool
    ended: bool
    exact: bool
    begun_by: list[FrameRow] | None
    ended_by: list[FrameRow] | None


class ThreadRow(TypedDict):
    """A thread of a profile, under one name and for one event."""

    event: str
    pid: int
    tid: int
    comm: str | None
    process: str | None
    cmdline: str | None
    program: str | None
    cgroup: str | None
    unit: str | None
    container_id: str | None
    state: str | None
    timed: bool  # each of its samples is a wait that lasted for its period


class ModuleRow(TypedDict):
    """The mapping of a binary that a frame of a profile lies in."""

    start: str
    end: str
    offset: int
    build_id: str | None


class CodeRow(TypedDict):
    """A frame of a profile."""

    symbol: str | None
    path: str | None
    kind: str
    label: NotRequired[str]
    inlined: NotRequired[bool]
    places: NotRequired[list[PlaceRow]]
    address: NotRequired[str]
    module: NotRequired[ModuleRow]


class JitFunctionRow(TypedDict):
    """A sampled JIT function, and a time throughout which it was at these addresses."""

    pid: int
    symbol: str
    start: str
    end: str
    since_ns: int
    until_ns: int


class SliceRow(SegmentFields):
    """A row of `Profile`. The packed fields are base64 if they came through a socket."""

    since_ns: int
    until_ns: int
    eras: list[ClockSyncRow]
    seconds_per_period: dict[str, float]  # by event, of those whose periods are time
    done: float
    threads: list[ThreadRow]
    frames: list[CodeRow]
    functions: list[JitFunctionRow]
    nodes: bytes | str
    totals: bytes | str
    samples: bytes | str


class RectanglesRow(SegmentFields):
    """A row of `Rectangles`. The records are base64 if they came through a socket."""

    eras: list[ClockSyncRow]
    comms: list[str | None]
    backings: list[BackingFields]
    records: bytes | str


class SeriesRow(TypedDict):
    """Whose a share of the load is."""

    event: str
    measure: str  # seconds, bytes or count
    program: str | None
    unit: str | None
    container_id: str | None


class MarkRow(TypedDict):
    """A crash, or a stretch of time in which something was lost."""

    kind: str  # crash or loss
    since_wall_ns: int
    until_wall_ns: int
    text: str
    pid: int | None


class LoadRow(TypedDict):
    """A row of `Load`. The cells are base64 if they came through a socket."""

    done: float
    series: list[SeriesRow]
    cells: bytes | str
    marks: list[MarkRow]


LOAD = Method[LoadRow]("Load")
LIFETIMES = Method[LifetimeRow]("Lifetimes")
RECTANGLES = Method[RectanglesRow]("Rectangles")
PROFILE = Method[SliceRow]("Profile")
SEGMENTS = Method[SegmentRow]("Segments")
