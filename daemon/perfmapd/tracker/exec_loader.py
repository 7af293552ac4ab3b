"""Infers the changes that exec makes to the new address space and does not report."""

from bisect import bisect_left

from perfmapd.model.changes import Kind
from perfmapd.model.mapping import ANONYMOUS, STACK, Mapping
from perfmapd.tracker.space import AddressSpace

LONGEST_EXEC_NS = 1_000_000_000  # after this, stop waiting to hear that an exec has ended
# Where user memory may end: at a power of two on arm64, and a page below one on x86_64.
CEILINGS = frozenset((1 << bits) - guard for bits in range(36, 57) for guard in (0, 4096))


def holds_arguments(mapping: Mapping, space: AddressSpace) -> bool:
    """Tells whether a report that ends at one of the CEILINGS is of a program that is yet to start.

    An exec gathers its arguments at the very top of the new address space. Their growth past a
    page is reported as the old one's, which lives on if the exec fails or follows a vfork.
    """
    if mapping.backing is not ANONYMOUS:
        return False
    # An mprotect at the top of our own stack would differ from it.
    near = space.mappings.within(mapping.start, max(CEILINGS))
    return all(known.end <= mapping.end and known.perms == mapping.perms for known in near)


class ExecLoader:
    """Corrects one address space while exec is loading a program into it."""

    def __init__(self, space: AddressSpace, is_told_of_trims: bool) -> None:
        self._space, self._is_told_of_trims = space, is_told_of_trims
        self._reports = 0
        self._latest: Mapping | None = None  # of a file, less what has been trimmed

    def before(self, mapping: Mapping) -> None:
        """Removes what exec has silently unmapped before it reported this mapping."""
        space = self._space
        self._reports += 1
        if self._reports == 2 and mapping.backing is STACK:
            # The first report was of the stack at a temporary address.
            space.unmap(0, 2**64, Kind.KERNEL_UNMAPPED)
        elif mapping.backing.device:
            earlier, self._latest = self._latest, mapping
            if not self._is_told_of_trims and earlier and earlier.backing == mapping.backing:
                # A guess, which is wrong if there are holes between the segments.
                first = space.mappings.find(mapping.start)
                if first and first.backing == mapping.backing:
                    space.unmap(mapping.end, first.end, Kind.KERNEL_UNMAPPED)

    def trim(self, size: int) -> None:
        """Shrinks a file's first mapping, which had reserved room for all of its segments."""
        if latest := self._latest:
            self._space.unmap(latest.end - size, latest.end, Kind.KERNEL_UNMAPPED)
            self._latest = latest._replace(end=latest.end - size)


def reaches_a_ceiling(sorted_ranges: list[tuple[int, int]]) -> bool:
    for ceiling in CEILINGS:
        if (at := bisect_left(sorted_ranges, (ceiling, 0))) and sorted_ranges[at - 1][1] >= ceiling:
            return True
    return False
