"""Finds which inlined method an instruction is in, though a JVM notes that only here and there.

It notes the scope of each call and each safepoint poll, which are called stops here. The next stop
in memory may be in another branch altogether. But code on a path between two stops is within
whatever methods both are in, so the flow of control is followed to the stops before and after.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

# From the compiled method inwards: each method's address, and the index of its bytecode.
Scope = tuple[tuple[int, int], ...]

_MOST_STEPS, _MOST_STOPS = 64, 6  # in each direction
_NOWHERE = -1
_ENDS, _GOES_ON, _CALL, _POLL = range(4)


class Stop(NamedTuple):
    """A call, at its last byte, or a poll, at its first."""

    offset: int
    is_poll: bool


class Flow:
    """The stops and the branches of one compiled method, in order. Each is called a mark.

    A branch is its last byte, its target or -1, and whether it may also go on.
    """

    def __init__(self, stops: Iterable[Stop], branches: Iterable[tuple[int, int, int]]) -> None:
        marks = [(offset, _NOWHERE, _POLL if is_poll else _CALL) for offset, is_poll in stops]
        marks += [(at, target, _GOES_ON if goes_on else _ENDS) for at, target, goes_on in branches]
        marks.sort()
        # There are thousands of methods, so these are arrays.
        self._offsets, self._targets, self._kinds = (
            array("i", [mark[column] for mark in marks]) for column in range(3)
        )
        jumps = (index for index, target in enumerate(self._targets) if target != _NOWHERE)
        self._by_target = array("i", sorted(jumps, key=self._targets.__getitem__))

    def _stop(self, index: int) -> Stop | None:
        if 0 <= index < len(self._kinds) and self._kinds[index] in (_CALL, _POLL):
            return Stop(self._offsets[index], self._kinds[index] == _POLL)
        return None

    def _exits(self, index: int) -> Iterator[int]:
        """Yields where a branch may lead."""
        if self._kinds[index] == _GOES_ON:
            yield self._offsets[index] + 1
        if self._targets[index] != _NOWHERE:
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
        branches = list(self._by_target[low : min(high, low + _MOST_STEPS)])
        if last >= 0 and self._kinds[last] == _GOES_ON:
            branches.insert(0, last)
        # A check that has been passed has a stop on its other side, for when it fails.
        others = (at for index in branches for at in self._exits(index) if not start < at <= offset)
        stops = [self._stop(last), *(self._stop(bisect_left(self._offsets, at)) for at in others)]
        return stops, (self._offsets[index] for index in branches)

    def stops_after(self, offset: int) -> list[Stop]:
        """Lists the nearest that may come next, nearest first."""
        return _search(offset, self._after)

    def stops_before(self, offset: int) -> list[Stop]:
        return _search(offset, self._before)


def _search(
    start: int, step: Callable[[int], tuple[list[Stop | None], Iterable[int]]]
) -> list[Stop]:
    found: dict[Stop, None] = {}
    seen, queue = {start}, deque([start])
    while queue and len(found) < _MOST_STOPS and len(seen) < _MOST_STEPS:
        stops, further = step(queue.popleft())
        found.update(dict.fromkeys(filter(None, stops)))
        for offset in further:
            if offset not in seen:
                seen.add(offset)
                queue.append(offset)
    return list(found)[:_MOST_STOPS]


def _shared_depth(before: Stop, earlier: Scope, after: Stop, later: Scope) -> int:
    """Counts the methods that the path from one stop to another stays within."""
    depth = 1
    while (
        depth < min(len(earlier), len(later))
        and earlier[depth - 1] == later[depth - 1]
        and earlier[depth][0] == later[depth][0]
    ):
        depth += 1
    # A path that goes backwards has gone round a loop. Only a poll shows whose loop that is.
    goes_forwards = before != after and earlier[depth - 1][1] <= later[depth - 1][1]
    has_poll = (before.is_poll and len(earlier) == depth) or (after.is_poll and len(later) == depth)
    return depth if goes_forwards or has_poll else 1


def scope_between(flow: Flow, offset: int, scope_of: Callable[[Stop], Scope]) -> Scope:
    """Gives the deepest scope that an instruction is known to be in, or () if no stop follows it.

    The innermost method's bytecode is that of a stop which follows.
    """
    befores = [(stop, scope_of(stop)) for stop in flow.stops_before(offset)]
    deepest: Scope = ()
    for after in flow.stops_after(offset):
        later = scope_of(after)
        depth = max((_shared_depth(*before, after, later) for before in befores), default=1)
        if depth > len(deepest):
            deepest = later[:depth]
    return deepest
