"""A sorted set of address ranges that do not overlap: O(log n) to change, and cheap to copy."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, Generic, TypeVar, cast

Item = TypeVar("Item", bound=tuple[Any, ...])  # starts with its start and its end

_BEYOND = 1 << 65  # every address
_FULL, _SPARSE = 256, 32


class Ranges(Generic[Item]):
    """Disjoint ranges, in a tree of two levels.

    Copies share their leaves until one of them writes.
    """

    __slots__ = ("_fences", "_leaves", "_owner")

    def __init__(self) -> None:
        self._owner = object()
        # A leaf is its items' ends, its items, and who may write to it. The last item is a stop.
        self._leaves: list[tuple[list[int], list[Item], object]] = [
            ([_BEYOND], [cast(Item, (_BEYOND, _BEYOND))], self._owner)
        ]
        self._fences = [_BEYOND]  # no item ends above its own leaf's, or at or below the one before

    def __iter__(self) -> Iterator[Item]:
        return self.within(0, _BEYOND)

    def copy(self) -> "Ranges[Item]":
        twin: Ranges[Item] = Ranges()
        twin._leaves, twin._fences = self._leaves.copy(), self._fences.copy()
        self._owner = object()
        return twin

    def find(self, address: int) -> Item | None:
        ends, items, _ = self._leaves[index := bisect_right(self._fences, address)]
        at = bisect_right(ends, address)
        item = items[at] if at < len(items) else self._leaves[index + 1][1][0]
        return item if item[0] <= address else None

    def within(self, start: int, end: int) -> Iterator[Item]:
        """Yields the items that overlap a range, uncut. Nothing may be changed while this runs."""
        leaves, index = self._leaves, bisect_right(self._fences, start)
        ends, items, _ = leaves[index]
        later = chain.from_iterable(leaves[i][1] for i in range(index + 1, len(leaves)))
        for item in chain(islice(items, bisect_right(ends, start), None), later):
            if item[0] >= end:
                return
            yield item

    def swap(
        self, start: int, end: int, item: Item | None, cut: Callable[[Item, int, int], Item]
    ) -> Sequence[Item]:
        """Puts an item, or nothing, in a range that is not empty, and returns what overlapped it.

        The first and last of those may stick out. `cut` makes what is left of them.
        """
        ends, items, owner = self._leaves[index := bisect_left(self._fences, start)]
        if owner is not self._owner or ends[-1] < end:
            ends, items = self._claim(index, end)
        at = bisect_right(ends, start)
        first = last = items[at]
        if first[0] >= end:
            if item:
                ends.insert(at, end)
                items.insert(at, item)
                if len(ends) > _FULL:
                    self._split(index)
            return ()
        last_end = ends[at]
        if last_end >= end or items[at + 1][0] >= end:
            old: Sequence[Item] = (first,)
        else:
            high = bisect_left(ends, end, at)
            high -= items[high][0] >= end
            last, last_end, old = items[high], ends[high], items[at : high + 1]
            del items[at:high], ends[at:high]
        # Now the last of them is at `at`, and the others have gone.
        if last_end > end:
            items[at] = cut(last, end, last_end)
            if item:
                ends.insert(at, end)
                items.insert(at, item)
        elif item:
            ends[at], items[at] = end, item
        else:
            del ends[at], items[at]
        if first[0] < start:
            ends.insert(at, start)
            items.insert(at, cut(first, first[0], start))
        if (size := len(ends)) > _FULL:
            self._split(index)
        elif size < _SPARSE and self._fences[index] != _BEYOND:
            self._claim(index, self._fences[index] + 1)
        return old

    def _claim(self, index: int, end: int) -> tuple[list[int], list[Item]]:
        """Makes a leaf ours, and joins those after it until it has an item that reaches `end`."""
        ends, items, owner = self._leaves[index]
        if owner is not self._owner:
            ends, items = ends.copy(), items.copy()
        last = index
        while not ends or ends[-1] < end:
            last += 1
            ends += self._leaves[last][0]
            items += self._leaves[last][1]
        self._leaves[index : last + 1] = [(ends, items, self._owner)]
        del self._fences[index:last]
        return ends, items

    def _split(self, index: int) -> None:
        ends, items, owner = self._leaves[index]
        half = len(ends) // 2
        self._leaves.insert(index + 1, (ends[half:], items[half:], owner))
        self._fences.insert(index, ends[half - 1])
        del ends[half:], items[half:]
