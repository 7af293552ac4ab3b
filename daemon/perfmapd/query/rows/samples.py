"""The rows of single samples and waits."""

from typing import NotRequired, TypedDict

from perfmapd.query.rows import Method
from perfmapd.query.rows.frames import FrameRow
from perfmapd.query.rows.objects import ObjectFields


class WakerRow(TypedDict):
    """The thread that ended a wait. One that was not being recorded has no name and no stack."""

    pid: int
    tid: int
    comm: str | None
    stack: list[FrameRow] | None


class EndingFields(TypedDict):
    """What ended a wait."""

    ended_by: str | None
    waker: WakerRow | None


class WaitRow(EndingFields):
    """A row of `waits`."""

    pid: int
    tid: int
    comm: str | None
    state: str
    since_ns: int
    since_wall_ns: int
    duration_ns: int
    began_earlier: bool
    goes_on: bool
    stack: list[FrameRow]


class SampleRow(ObjectFields):
    """A row of `samples`. The fields from `address` on are those of a data sample, or a wait."""

    time_ns: int
    wall_ns: int
    pid: int
    tid: int
    cpu: int
    comm: str | None
    event: str
    period: int
    ip: str | None
    symbol: str | None
    path: str | None
    source: str | None
    backdated: bool
    stack: list[FrameRow]
    truncated: bool | None
    truncation: str | None
    address: NotRequired[str | None]
    physical: NotRequired[str | None]
    page_size: NotRequired[int | None]
    latency: NotRequired[int | None]
    data_source: NotRequired[str | None]
    state: NotRequired[str]
    estimated: NotRequired[bool]
    goes_on: NotRequired[bool]
    ended_by: NotRequired[str | None]
    waker: NotRequired[WakerRow | None]


WAITS = Method[WaitRow]("Waits")
SAMPLES = Method[SampleRow]("Samples")
