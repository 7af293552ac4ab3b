"""A run of mmaps and munmaps, taken as one step. Only its outcome becomes Python objects."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from perfmapd.model.mapping import Backing, Mapping


class BurstTally(NamedTuple):
    """The state of an address space that is carried into a burst, and out of it."""

    now_ns: int
    size: int  # as the kernel would give it
    verified_ns: int
    is_inexact: bool  # then a size that differs from the kernel's is no news


class Trail(NamedTuple):
    """The changes within a burst, as the store's records, which number these backings."""

    backings: Sequence[Backing]
    changes: bytes
    fleeting: bytes  # the mappings that both began and ended


class BurstResult(NamedTuple):
    """What a burst did to an address space."""

    tally: BurstTally
    deaths: Sequence[int]  # for each mapping that was lent: when it ended, or 0
    begun: Iterable[Mapping]  # and still there
    removed: Iterable[tuple[int, int]]  # the older memory that has gone
    extents: Iterable[tuple[int, int, int, int]]  # new memory: start, end, birth, first address
    trail: Trail


class Burst(Protocol):
    """The events of one process within a storm."""

    pid: int
    count: int
    backings: list[Backing]

    def touched(self) -> list[tuple[int, int]]:
        """Lists the address ranges that it changes, sorted and disjoint."""

    def play(self, lent: list[Mapping], tally: BurstTally) -> BurstResult | None:
        """Applies it to the mappings in those ranges. Returns None if it needs the full tracker."""

    def events(self) -> Iterable[Any]: ...


class Storm(NamedTuple):
    """An event that stands for many in a row, all of them mmaps and munmaps."""

    time_ns: int
    bursts: Sequence[Burst]
    events: Callable[[], Iterable[Any]]
