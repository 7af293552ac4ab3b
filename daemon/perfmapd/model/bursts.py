"""A run of mmaps and munmaps, taken as one step. Only its outcome becomes Python objects."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from perfmapd.model.mapping import Backing, Mapping


class BurstTally(NamedTuple):
    now_ns: int
    size: int  # as the kernel would give it
    verified_ns: int


class Trail(NamedTuple):
    """What happened on the way, as the store's records, which number these backings."""

    backings: Sequence[Backing]
    changes: bytes
    fleeting: bytes  # the mappings that both began and ended


class BurstResult(NamedTuple):
    tally: BurstTally
    deaths: Sequence[int]  # for each mapping that was lent: when it ended, or 0
    begun: Iterable[Mapping]  # and still there
    removed: Iterable[tuple[int, int]]  # the older memory that has gone
    extents: Iterable[tuple[int, int, int, int]]  # new memory: start, end, birth, first address
    trail: Trail


class Burst(Protocol):
    """Of one process."""

    pid: int
    count: int
    backings: list[Backing]

    def touched(self) -> list[tuple[int, int]]:
        """Sorted, and apart."""

    def play(self, lent: list[Mapping], tally: BurstTally) -> BurstResult | None:
        """Given the mappings in those ranges. None if anything in it is not plain."""

    def events(self) -> Iterable[Any]: ...


class Storm(NamedTuple):
    """An event that stands for many in a row, all of them mmaps and munmaps."""

    time_ns: int
    bursts: Sequence[Burst]
    events: Callable[[], Iterable[Any]]
