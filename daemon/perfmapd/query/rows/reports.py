"""The rows that add samples up: by process, by function and by line."""

from typing import NotRequired, TypedDict

from perfmapd.query.rows import Method


class ProcessRow(TypedDict):
    """A row of `ps`."""

    pid: int
    ppid: int | None
    comm: str | None
    cmdline: str | None
    started_ns: int | None
    ended_ns: int | None
    samples: int
    data_samples: int
    started_wall_ns: int | None
    ended_wall_ns: int | None
    uid: int | None
    cgroup: str | None
    unit: str | None
    container_id: str | None
    event: str | None
    share: float
    seconds: float | None


class ReportKey(TypedDict):
    """What tells the rows of a report apart. `--by` decides which fields are present."""

    symbol: str | None
    path: str | None
    label: NotRequired[str]  # of a stripped function
    build: NotRequired[str]  # with a label: the SHA-256 of its binary
    file: NotRequired[str | None]
    line: NotRequired[int | None]
    pid: NotRequired[int]
    tid: NotRequired[int]
    comm: NotRequired[str | None]
    cmdline: NotRequired[str | None]
    cgroup: NotRequired[str | None]
    unit: NotRequired[str | None]
    state: NotRequired[str]
    depth: NotRequired[int]  # in a tree


class ShareFields(TypedDict):
    """The cost of one row of a report."""

    self: int
    total: int
    self_share: float
    total_share: float
    self_seconds: float | None
    total_seconds: float | None
    self_cores: float | None
    total_cores: float | None
    backdated: int
    self_bytes: NotRequired[int]
    total_bytes: NotRequired[int]


class EventTotals(TypedDict):
    """The figures that all the rows of one event have in common."""

    event: str
    event_samples: int
    event_period: int
    event_seconds: float | None
    event_cores: float | None
    elapsed_seconds: float
    whole_job: bool
    unsampled_share: float
    unsampled_seconds: float | None
    unnamed_share: float
    lost_share: float


class ReportRow(ReportKey, ShareFields, EventTotals):
    """A row of `report`."""


class AnnotationRow(TypedDict):
    """A row of `annotate`: one source line of a function, or one instruction."""

    symbol: str
    path: str | None
    frame_kind: str
    event: str
    kind: str  # line or instruction
    file: str | None
    line: int | None
    self: int
    total: int
    self_share: float  # like the next, of the function's total
    total_share: float
    start: str | None  # of an instruction's function, which may have been compiled several times
    address: str | None
    bytes: str | None
    instruction: str | None
    inlined: str | None  # the function that was inlined there
    loaded_wall_ns: int  # when the earliest process that ran the function began
    in_container: bool


PS = Method[ProcessRow]("Ps")
REPORT = Method[ReportRow]("Report")
ANNOTATE = Method[AnnotationRow]("Annotate")
