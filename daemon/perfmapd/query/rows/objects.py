"""The rows about memory objects, and the data samples that fell in them."""

from typing import TypedDict

from perfmapd.query.rows import Method


class ObjectFields(TypedDict, total=False):
    """The memory object at a data address. A sample that is no data sample lacks these."""

    object_id: str | None
    object_offset: int | None
    object_kind: str | None
    object_name: str | None
    variable: str | None


class ObjectRow(TypedDict):
    """A row of `report --by object`."""

    object_id: str | None
    kind: str | None
    name: str | None
    variable: str | None
    path: str | None
    pids: list[int]
    samples: int
    share: float
    latency: float | None
    event: str


class TallyFields(TypedDict):
    """A number of data samples, and the sum of their periods."""

    samples: int
    period: int


class AccessorRow(TallyFields):
    """A function that accessed a shared object."""

    symbol: str | None
    path: str | None


class RangeRow(TypedDict):
    """Where a process mapped a shared object."""

    start: str
    end: str
    object_offset: int


class SharerRow(TallyFields):
    """A process that mapped a shared object."""

    pid: int
    comm: str | None
    mappings: list[RangeRow]


class OffsetRow(TallyFields):
    """A page or cache line of a shared object."""

    object_offset: int
    pids: list[int]
    functions: list[AccessorRow]


class SharedRow(TallyFields):
    """A row of `shared`."""

    object_id: str
    kind: str
    name: str
    pids: list[int]
    touched_by: list[int]
    size: int
    shmid: int | None
    ipc_namespace: int | None
    processes: list[SharerRow]
    functions: list[AccessorRow]
    hottest: list[OffsetRow]


class PageRow(TallyFields):
    """A row of `pages`."""

    object_id: str
    object_offset: int
    physical: str | None
    first_ns: int
    last_ns: int
    first_wall_ns: int
    last_wall_ns: int
    pids: list[int]
    kind: str
    name: str
    page_size: int | None
    node: int | None


OBJECTS = Method[ObjectRow]("Objects")
SHARED = Method[SharedRow]("Shared")
PAGES = Method[PageRow]("Pages")
