"""A sorted set of address ranges that do not overlap: O(log n) to change, and cheap to copy."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, Generic, Protocol, TypeVar

Item = TypeVar("Item", bound=tuple[Any, ...])  # starts with its start and its end

_BEYOND = 1 << 65  # every address
_STOP: Any = (_BEYOND, _BEYOND)  # the last item of the last leaf
_FULL, _SPARSE = 128, 16
_MANY_LEAVES = 32


class Packed(Protocol):
    """A leaf's items, in a form that takes little memory."""

    @property
    def size(self) -> int: ...

    def items(self) -> list[Any]: ...


# A leaf is its items' ends, its items, and who may write to it. One that is packed is None, a
# Packed and whether it has the stop. It is packed and unpacked in place, for all who share it.
_Leaf = list[Any]


def _items_of(leaf: _Leaf) -> list[Any]:
    items: list[Any] = leaf[1] if leaf[0] is not None else leaf[1].items() + [_STOP] * leaf[2]
    return items


def _unpacked(leaf: _Leaf) -> _Leaf:
    if leaf[0] is None:
        items = _items_of(leaf)
        leaf[:] = [item[1] for item in items], items, None
    return leaf


class Ranges(Generic[Item]):
    """Disjoint ranges, in a tree of two levels.

    Copies share their leaves until one of them writes.
    """

    __slots__ = ("_fences", "_leaves", "_owner")

    def __init__(self) -> None:
        self._owner = object()
        self._leaves: list[_Leaf] = [[[_BEYOND], [_STOP], self._owner]]
        self._fences = [_BEYOND]  # no item ends above its own leaf's, or at or below the one before

    @classmethod
    def of(cls, items: list[Item]) -> "Ranges[Item]":
        """Makes a set of items that are sorted and disjoint."""
        ranges, items, size = cls(), [*items, _STOP], _FULL * 3 // 4
        parts = [items[at : at + size] for at in range(0, len(items), size)]
        ranges._leaves = [[[item[1] for item in part], part, ranges._owner] for part in parts]
        ranges._fences = [part[-1][1] for part in parts]
        return ranges

    def __iter__(self) -> Iterator[Item]:
        """Yields every item. Packed leaves stay so."""
        items = chain.from_iterable(map(_items_of, self._leaves))
        return iter(items.__next__, _STOP)

    def copy(self) -> "Ranges[Item]":
        twin: Ranges[Item] = Ranges.__new__(Ranges)
        twin._leaves, twin._fences = self._leaves.copy(), self._fences.copy()
        self._owner, twin._owner = object(), object()
        return twin

    @property
    def unpacked_count(self) -> int:
        return sum([len(ends) for ends, _, _ in self._leaves if ends])

    @property
    def is_large(self) -> bool:
        """Tells at once whether it may have thousands of items."""
        return len(self._leaves) > _MANY_LEAVES

    def count(self) -> int:
        """Counts the items, without unpacking any."""
        sizes = (len(ends) if ends else items.size + stop for ends, items, stop in self._leaves)
        return int(sum(sizes)) - 1

    def pack(self, packer: Callable[[list[Item]], Packed]) -> None:
        """Packs every leaf, until it is next needed."""
        for leaf in self._leaves:
            if leaf[0] and leaf[1][0] is not _STOP:
                has_stop = leaf[1][-1] is _STOP
                leaf[:] = None, packer(leaf[1][:-1] if has_stop else leaf[1]), has_stop

    def leaves(self) -> Iterator[Any]:
        """Yields the items of each leaf: a list, or what the packer made of it."""
        for ends, items, _ in self._leaves:
            yield items[:-1] if ends and items[-1] is _STOP else items

    def find(self, address: int) -> Item | None:
        ends, items, _ = _unpacked(self._leaves[index := bisect_right(self._fences, address)])
        at = bisect_right(ends, address)
        item: Item = items[at] if at < len(items) else _unpacked(self._leaves[index + 1])[1][0]
        return item if item[0] <= address else None

    def within(self, start: int, end: int) -> Iterator[Item]:
        """Yields the items that overlap a range, uncut. Nothing may be changed while this runs."""
        leaves, index = self._leaves, bisect_right(self._fences, start)
        ends, items, _ = _unpacked(leaves[index])
        later = chain.from_iterable(_unpacked(leaves[i])[1] for i in range(index + 1, len(leaves)))
        for item in chain(islice(items, bisect_right(ends, start), None), later):
            if item[0] >= end:
                return
            yield item

    def parts(self, start: int, end: int, cut: Callable[[Item, int, int], Item]) -> list[Item]:
        """Returns the items that overlap a range, cut to it."""
        overlapping = self.within(start, end)
        return [cut(item, max(item[0], start), min(item[1], end)) for item in overlapping]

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
        ends, items, owner = _unpacked(self._leaves[index])
        if owner is not self._owner:
            ends, items = ends.copy(), items.copy()
        last = index
        while not ends or ends[-1] < end:
            last += 1
            ends += _unpacked(self._leaves[last])[0]
            items += self._leaves[last][1]
        self._leaves[index : last + 1] = [[ends, items, self._owner]]
        del self._fences[index:last]
        return ends, items

    def _split(self, index: int) -> None:
        ends, items, owner = self._leaves[index]
        half = len(ends) // 2
        self._leaves.insert(index + 1, [ends[half:], items[half:], owner])
        self._fences.insert(index, ends[half - 1])
        del ends[half:], items[half:]


class RangeUnion:
    """The addresses that any of some ranges has."""

    __slots__ = ("_ends", "_starts")

    def __init__(self, ranges: Iterable[tuple[int, int]]) -> None:
        self._starts: list[int] = []
        self._ends: list[int] = []
        for start, end in sorted(ranges):
            if self._ends and start <= self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], end)
            else:
                self._starts.append(start)
                self._ends.append(end)

    def __iter__(self) -> Iterator[tuple[int, int]]:
        """Yields each unbroken stretch, in order."""
        return zip(self._starts, self._ends, strict=True)

    def overlaps(self, start: int, end: int) -> bool:
        at = bisect_right(self._ends, start)
        return at < len(self._ends) and self._starts[at] < end
