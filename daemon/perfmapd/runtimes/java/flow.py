"""Follows the flow of control through a compiled method, from one stop to the next.

A stop is a call or safepoint poll that the JVM has described. There the frame has its stated size.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

_MAX_STEPS, _MAX_STOPS = 64, 6  # in each direction
_MAX_RISE_STEPS, _MAX_PUSHED = 64, 1 << 14
_NOWHERE, _LEAVES = -1, -2  # in the place of a target
_ENDS, _GOES_ON, _CALL, _POLL = range(4)


class Stop(NamedTuple):
    """A call, at its last byte, or a poll, at its first."""

    offset: int
    is_poll: bool


class Flow:
    """The stops of one compiled method, and its instructions that branch or move the stack pointer.

    Each such instruction is given as its last byte, its target, whether it may also go on, and how
    far it raises the stack pointer.
    """

    def __init__(self, stops: Iterable[Stop], others: Iterable[tuple[int, int, int, int]]) -> None:
        marks = [(offset, _NOWHERE, _POLL if is_poll else _CALL, 0) for offset, is_poll in stops]
        marks += others  # whose third column is _ENDS or _GOES_ON
        marks.sort()
        # There are thousands of methods, so these are arrays.
        self._offsets, self._targets, self._kinds, self._rises = (
            array("i", [mark[column] for mark in marks]) for column in range(4)
        )
        jumps = (index for index, target in enumerate(self._targets) if target >= 0)
        self._by_target = array("i", sorted(jumps, key=self._targets.__getitem__))

    def _stop(self, index: int) -> Stop | None:
        if 0 <= index < len(self._kinds) and self._kinds[index] in (_CALL, _POLL):
            return Stop(self._offsets[index], self._kinds[index] == _POLL)
        return None

    def _exits(self, index: int) -> Iterator[int]:
        """Yields where a branch may lead."""
        if self._kinds[index] == _GOES_ON:
            yield self._offsets[index] + 1
        if self._targets[index] >= 0:
            yield self._targets[index]

    def _after(self, offset: int) -> tuple[list[Stop | None], Iterable[int]]:
        index = bisect_left(self._offsets, offset)
        if index == len(self._offsets) or self._stop(index):
            return [self._stop(index)], ()
        return [], self._exits(index)

    def _before(self, offset: int) -> tuple[list[Stop | None], Iterable[int]]:
        last = bisect_left(self._offsets, offset) - 1
        start, key = self._offsets[last] if last >= 0 else _NOWHERE, self._targets.__getitem__
        low, high = (bisect_right(self._by_target, end, key=key) for end in (start, offset))
        branches = list(self._by_target[low : min(high, low + _MAX_STEPS)])
        if last >= 0 and self._kinds[last] == _GOES_ON:
            branches.insert(0, last)
        # A check that has been passed has a stop on its other side, for when it fails.
        others = (at for index in branches for at in self._exits(index) if not start < at <= offset)
        stops = [self._stop(last), *(self._stop(bisect_left(self._offsets, at)) for at in others)]
        return stops, (self._offsets[index] for index in branches)

    def pushed_at(self, offset: int, left_bytes: int) -> int | None:
        """Gives how far the stack pointer is below the frame there, or None if that is not known.

        It rises by `left_bytes` as the method returns.
        """
        rise, taken = 0, set()
        for _ in range(_MAX_RISE_STEPS):
            index = bisect_left(self._offsets, offset)
            if index == len(self._offsets) or self._stop(index):
                break
            rise += self._rises[index]
            exits = list(self._exits(index))
            if not exits:
                rise -= left_bytes if self._targets[index] == _LEAVES else 0
                break
            offset = exits[-1] if index in taken else exits[0]  # so that a loop is left
            taken.add(index)
        return rise if 0 <= rise <= _MAX_PUSHED else None

    def stops_after(self, offset: int) -> list[Stop]:
        """Lists the stops that may come next, nearest first."""
        return _search(offset, self._after)

    def stops_before(self, offset: int) -> list[Stop]:
        return _search(offset, self._before)


def _search(
    start: int, step: Callable[[int], tuple[list[Stop | None], Iterable[int]]]
) -> list[Stop]:
    found: dict[Stop, None] = {}
    seen, queue = {start}, deque([start])
    while queue and len(found) < _MAX_STOPS and len(seen) < _MAX_STEPS:
        stops, further = step(queue.popleft())
        found.update(dict.fromkeys(filter(None, stops)))
        for offset in further:
            if offset not in seen:
                seen.add(offset)
                queue.append(offset)
    return list(found)[:_MAX_STOPS]
