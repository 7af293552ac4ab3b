"""The live mappings of one address space."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator

from perfmapd.maps.mapping import Ending, Lifetime, Mapping


class AddressSpace:
    """Holds the present only. The past waits for `take_lifetimes`, then is forgotten."""

    __slots__ = ("_begun", "_by_start", "_ended", "_starts")

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._by_start: dict[int, Mapping] = {}
        self._begun: dict[int, Mapping] = {}
        self._ended: list[Lifetime] = []

    def __iter__(self) -> Iterator[Mapping]:
        return map(self._by_start.__getitem__, self._starts)

    def __len__(self) -> int:
        return len(self._starts)

    def copy(self) -> "AddressSpace":
        """The same mappings, with nothing to report of them until they end."""
        twin = AddressSpace()
        twin._starts = self._starts.copy()
        twin._by_start = self._by_start.copy()
        return twin

    def find(self, address: int) -> Mapping | None:
        index = bisect_right(self._starts, address)
        if index and address < (mapping := self._by_start[self._starts[index - 1]]).end:
            return mapping
        return None

    def put(self, mapping: Mapping) -> None:
        self._replace(mapping.start, mapping.end, [mapping], mapping.born_ns, Ending.REPORTED_OVER)

    def remove(self, start: int, end: int, time_ns: int, ending: Ending = Ending.UNMAPPED) -> None:
        self._replace(start, end, [], time_ns, ending)

    def _replace(
        self, start: int, end: int, new: list[Mapping], time_ns: int, ending: Ending
    ) -> None:
        if start >= end:
            return
        starts, by_start, begun = self._starts, self._by_start, self._begun
        low = bisect_left(starts, start)
        if low and by_start[starts[low - 1]].end > start:
            low -= 1
        high = bisect_left(starts, end, low)
        for old_start in starts[low:high]:
            old = by_start.pop(old_start)
            begun.pop(old_start, None)
            if old.born_ns != time_ns:  # else it never was, and its successor has its key
                self._ended.append(Lifetime(old, time_ns, ending))
            # The first and the last may be cut only in part. What is left of them begins anew.
            if old_start < start:
                new.insert(0, old.cut_to(old_start, start, time_ns))
            if old.end > end:
                new.append(old.cut_to(end, old.end, time_ns))
        starts[low:high] = [mapping.start for mapping in new]
        for mapping in new:
            by_start[mapping.start] = begun[mapping.start] = mapping

    def report_all_again(self) -> None:
        self._begun = self._by_start.copy()

    def take_lifetimes(self) -> list[Lifetime]:
        """Those that ended since the last call, then those that began and still last."""
        lifetimes = self._ended + [Lifetime(mapping) for mapping in self._begun.values()]
        self._ended, self._begun = [], {}
        return lifetimes
