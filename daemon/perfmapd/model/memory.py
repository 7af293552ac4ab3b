"""Which memory is at an address, whatever its permissions and however the kernel has merged it."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from perfmapd.model.changes import BIRTHS, Change, Kind
from perfmapd.model.packed.leaves import PackedRows
from perfmapd.model.ranges import Ranges

# Start, end; when the memory was born, and its first address then; how far it has moved since;
# whether a child goes without it; and when it last moved, and how many times.
Extent = tuple[int, int, int, int, int, bool, int, int]


class Origin(NamedTuple):
    """Where an address's memory came from. What a mapping grows by is new memory."""

    born_ns: int
    first: int  # with `born_ns`, names it within a space
    offset: int


def _cut(extent: Extent, start: int, end: int) -> Extent:
    return start, end, extent[2], extent[3], extent[4], extent[5], extent[6], extent[7]


def origin_in(extent: Extent, address: int) -> Origin:
    _, _, born_ns, first, shift, *_ = extent
    return Origin(born_ns, first, address - shift - first)


def _duplicate(extents: Ranges[Extent], start: int, end: int, shift: int, time_ns: int) -> None:
    for low, high, born_ns, first, moved, is_withheld, _, moves in extents.parts(start, end, _cut):
        low, high = low + shift, high + shift
        extent = (low, high, born_ns, first, moved + shift, is_withheld, time_ns, moves + 1)
        extents.swap(low, high, extent, _cut)


class Memory:
    """The extents of one address space."""

    __slots__ = ("_sorted", "_withholds", "_young")

    def __init__(self, extents: Ranges[Extent] | None = None) -> None:
        self._sorted: Ranges[Extent] = extents or Ranges()
        # By start. Most memory is unmapped just as it was mapped, and need never be sorted.
        self._young: dict[int, Extent] = {}
        self._withholds = False

    def __iter__(self) -> Iterator[Extent]:
        return iter(self._all())

    def _all(self) -> Ranges[Extent]:
        while self._young:
            start, extent = self._young.popitem()
            self._sorted.swap(start, extent[1], extent, _cut)
        return self._sorted

    def copy(self) -> "Memory":
        twin = Memory(self._all().copy())
        twin._withholds = self._withholds
        return twin

    @property
    def unpacked_count(self) -> int:
        return self._sorted.unpacked_count + len(self._young)

    def pack(self) -> None:
        self._all().pack(PackedRows.of)
        self._young = {}  # an emptied dict keeps its room

    def add(self, start: int, end: int, born_ns: int, first: int | None = None) -> None:
        """Adds new memory where there is none.

        `first` is its start, unless it has lost its lower part.
        """
        first = start if first is None else first
        self._young[start] = (start, end, born_ns, first, 0, False, 0, 0)

    def remove(self, start: int, end: int) -> None:
        young = self._young
        # A loader maps a whole file, and then replaces it or trims it piece by piece.
        extent = young.get(start) or next(reversed(young.values()), None)
        if not (extent and extent[0] <= start and end <= extent[1]):
            self._all().swap(start, end, None, _cut)
            return
        if extent[0] < start:
            young[extent[0]] = _cut(extent, extent[0], start)
        else:
            del young[start]
        if end < extent[1]:
            young[end] = _cut(extent, end, extent[1])

    def advise_like(self, start: int, end: int, address: int) -> None:
        """Gives a range the fork advice of an address, as a mapping that grows does."""
        if self._withholds and (extent := self._all().find(address)):
            self.withhold(start, end, extent[5])

    def parts(self, start: int, end: int) -> list[Extent]:
        return self._all().parts(start, end, _cut)

    def duplicate(self, start: int, end: int, shift: int, time_ns: int) -> None:
        """Puts a range's memory at `shift` from it too, as the first half of a move."""
        _duplicate(self._all(), start, end, shift, time_ns)

    def renew(self, start: int, end: int, born_ns: int) -> None:
        """Replaces a range's memory with new, as MREMAP_DONTUNMAP does."""
        for low, high, *_, is_withheld, _, _ in self.parts(start, end):
            self._sorted.swap(low, high, (low, high, born_ns, start, 0, is_withheld, 0, 0), _cut)

    def withhold(self, start: int, end: int, is_withheld: bool) -> None:
        """Applies MADV_DONTFORK, or else MADV_DOFORK."""
        self._withholds |= is_withheld
        for extent in self.parts(start, end):
            if extent[5] != is_withheld:
                advised = (*extent[:5], is_withheld, *extent[6:])
                self._sorted.swap(extent[0], extent[1], advised, _cut)

    def take_withheld(self) -> list[tuple[int, int]]:
        """Lists the ranges marked MADV_DONTFORK, for a child that is about to lose them."""
        withholds, self._withholds = self._withholds, False
        return [extent[:2] for extent in self if extent[5]] if withholds else []


def trace(
    address: int, newest_first: Iterable[Change], at_first: Callable[[], Iterable[Extent]]
) -> Origin | None:
    """Follows a mapped address back through the changes, and then into what preceded them."""
    for change in newest_first:
        if change.start <= address < change.end:
            if change.kind in BIRTHS:
                return Origin(change.time_ns, change.start, address - change.start)
            if change.kind is Kind.MOVED_IN:
                address += change.other - change.start
    return next((origin_in(e, address) for e in at_first() if e[0] <= address < e[1]), None)


class ExtentPlayer:
    """Finds what `trace` finds, for many addresses, by playing the changes forwards.

    Nothing is ever removed, so it answers only for an address that is known to be mapped.
    """

    __slots__ = ("_extents",)

    def __init__(self, at_first: Iterable[Extent]) -> None:
        self._extents: Ranges[Extent] = Ranges()
        for extent in at_first:
            self._extents.swap(extent[0], extent[1], extent, _cut)

    def copy(self) -> "ExtentPlayer":
        twin = ExtentPlayer(())
        twin._extents = self._extents.copy()
        return twin

    def find(self, address: int) -> Extent | None:
        return self._extents.find(address)

    def parts(self, start: int, end: int) -> list[Extent]:
        return self._extents.parts(start, end, _cut)

    def play(self, change: Change) -> bool:
        """Applies a change, and says whether it was of a kind that matters here."""
        time_ns, kind, start, end, source, *_ = change
        if kind in BIRTHS:
            self._extents.swap(start, end, (start, end, time_ns, start, 0, False, 0, 0), _cut)
        elif kind is Kind.MOVED_IN:
            self._extents.swap(start, end, None, _cut)
            _duplicate(self._extents, source, source + end - start, start - source, time_ns)
        return kind in BIRTHS or kind is Kind.MOVED_IN
