"""Finds calls whose order is unknown, because they are stamped at exit and not under the lock."""

from collections.abc import Iterable

from perfmapd.model.changes import EVERYTHING

_MAX_OVERTAKERS = 1000

Range = tuple[int, int]


class Races:
    """The calls that are under way in one space, and the changes that have overtaken each."""

    __slots__ = ("_breaks", "calls")

    def __init__(self) -> None:
        # By thread: the ranges that others have reported since its call began.
        self.calls: dict[int, list[Range]] = {}
        self._breaks: dict[int, bool] = {}  # by thread: whether its brk has met another

    def begin(self, tid: int, is_brk: bool = False) -> None:
        self.calls[tid] = []
        if is_brk:
            self._breaks = dict.fromkeys([*self._breaks, tid], bool(self._breaks))

    def note(self, changed: Range) -> None:
        for overtakers in self.calls.values():
            if len(overtakers) < _MAX_OVERTAKERS:
                overtakers.append(changed)
            else:
                overtakers[:] = [EVERYTHING]

    def end(self, tid: int, ranges: Iterable[Range]) -> bool:
        """Ends a call. Returns whether its change may have preceded one that was reported first."""
        if (overtakers := self.calls.pop(tid, None)) is None:
            return False
        return self._breaks.pop(tid, False) or any(
            max(low, start) < min(high, end) for start, end in ranges for low, high in overtakers
        )
