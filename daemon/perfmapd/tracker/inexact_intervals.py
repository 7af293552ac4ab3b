"""Tracks the intervals in which an address space's map may differ from the kernel's."""

from perfmapd.model.facts import Cause, InexactInterval
from perfmapd.model.mapping import FOREVER

_INCURABLE = {Cause.UNPROBED, Cause.SHARED}


class InexactIntervals:
    """One space's inexact intervals. At most one is open for each cause."""

    __slots__ = ("_ended", "open", "unsure_until_ns")

    def __init__(self) -> None:
        self.open: dict[Cause, int] = {}  # cause: since when
        self.unsure_until_ns = 0  # a snapshot begun before this cures no loss or mismatch
        self._ended: list[tuple[Cause, int, int]] = []

    @property
    def want_snapshot(self) -> bool:
        return bool(self.open and self.open.keys() - _INCURABLE)

    def add(self, cause: Cause, since_ns: int, until_ns: int = 0) -> None:
        if (known_ns := self.open.setdefault(cause, since_ns)) > since_ns:
            self._ended.append((cause, since_ns, known_ns))
        self.unsure_until_ns = max(self.unsure_until_ns, until_ns)

    def add_guess(self, time_ns: int) -> None:
        self.add(Cause.GUESSED_HEAP, time_ns, time_ns)

    def inherit(self, parent: "InexactIntervals", time_ns: int) -> None:
        for cause in parent.open:
            self.open.setdefault(Cause.UNEXPLAINED if cause is Cause.SHARED else cause, time_ns)
        self.unsure_until_ns = max(self.unsure_until_ns, parent.unsure_until_ns)

    def close(self, cause: Cause, time_ns: int) -> None:
        if cause in self.open:
            self._ended.append((cause, self.open.pop(cause), time_ns))

    def close_by_snapshot(self, read_since_ns: int, time_ns: int) -> None:
        causes = [Cause.UNREAD, Cause.LOADING]
        if read_since_ns >= self.unsure_until_ns:
            causes += [Cause.LOSS, Cause.UNEXPLAINED, Cause.GUESSED_HEAP]
        for cause in causes:
            self.close(cause, time_ns)

    def take(self, space: int) -> list[InexactInterval]:
        ended, self._ended = self._ended, []
        lasting = [(cause, since_ns, FOREVER) for cause, since_ns in self.open.items()]
        return [InexactInterval(space, *interval) for interval in ended + lasting]
