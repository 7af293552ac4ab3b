"""Which memory is at an address, whatever its permissions and however the kernel has merged it."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from perfmapd.maps.changes import BIRTHS, GROWTHS, Change, Kind
from perfmapd.maps.mapping import STACK

# Start, end; when the memory was born, and its first address then; how far it has moved since;
# and whether a child goes without it.
Extent = tuple[int, int, int, int, int, bool]


class Origin(NamedTuple):
    """Where an address's memory came from. Memory that grows is still the same memory."""

    born_ns: int
    first: int  # with `born_ns`, names it within a space. 0 for a stack, which grows downwards
    offset: int


def cut_extent(extent: Extent, start: int, end: int) -> Extent:
    return start, end, extent[2], extent[3], extent[4], extent[5]


def trace(
    address: int, newest_first: Iterable[Change], at_first: Callable[[], Iterable[Extent]]
) -> Origin | None:
    """Follows a mapped address back through the changes, and then into what preceded them."""
    growth = 0  # from the address that is being followed to the one that was asked about
    for change in newest_first:
        if not change.start <= address < change.end:
            continue
        if change.kind in BIRTHS:
            first = 0 if change.path == STACK.path else change.start
            return Origin(change.time_ns, first, address + growth - first)
        if change.kind is Kind.MOVED_IN:
            address += change.other - change.start
        elif change.kind in GROWTHS:
            address, growth = change.other, growth + address - change.other
    for start, end, born_ns, first, shift, _ in at_first():
        if start <= address < end:
            return Origin(born_ns, first, address + growth - shift - first)
    return None
