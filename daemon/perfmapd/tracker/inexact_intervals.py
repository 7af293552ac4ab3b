"""Tracks the intervals in which an address space's map may differ from the kernel's."""

from perfmapd.model.facts import Cause, InexactInterval
from perfmapd.model.mapping import FOREVER

_LACKING = {Cause.UNREAD, Cause.LOSS}
_INCURABLE = {Cause.UNPROBED, Cause.SHARED}  # by a snapshot
_INCURABLE_WHILE_SHEDDING = {*_INCURABLE, Cause.OVER_BUDGET}


class InexactIntervals:
    """One space's inexact intervals. At most one is open for each cause."""

    __slots__ = ("_ended", "_shed_until_ns", "open", "shedding", "unsure_until_ns")

    def __init__(self) -> None:
        self.open: dict[Cause, int] = {}  # cause: since when
        self.unsure_until_ns = 0  # a snapshot begun before this cures no loss or mismatch
        # By pid, of the users that are over budget: whether changes to code are left out too.
        self.shedding: dict[int, bool] = {}
        self._shed_until_ns = 0
        self._ended: list[tuple[Cause, int, int]] = []

    @property
    def want_snapshot(self) -> bool:
        incurable = _INCURABLE_WHILE_SHEDDING if self.shedding else _INCURABLE
        return bool(self.open and self.open.keys() - incurable)

    @property
    def may_lack_mappings(self) -> bool:
        return not _LACKING.isdisjoint(self.open)

    def end_shedding(self, pid: int, time_ns: int) -> None:
        """Notes that a process's changes are no longer being left out."""
        if self.shedding.pop(pid, None) is not None:
            self._shed_until_ns = time_ns

    def add(self, cause: Cause, since_ns: int, until_ns: int = 0) -> None:
        """Opens an interval. No snapshot that begins before `until_ns` can close it."""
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
        """Closes the intervals whose cause had passed before the snapshot began."""
        causes = [Cause.UNREAD, Cause.LOADING]
        if read_since_ns >= self.unsure_until_ns:
            causes += [Cause.LOSS, Cause.UNEXPLAINED, Cause.GUESSED_HEAP]
        if not self.shedding and read_since_ns >= self._shed_until_ns:
            causes.append(Cause.OVER_BUDGET)
        for cause in causes:
            self.close(cause, time_ns)

    def take(self, space: int) -> list[InexactInterval]:
        ended, self._ended = self._ended, []
        lasting = [(cause, since_ns, FOREVER) for cause, since_ns in self.open.items()]
        return [InexactInterval(space, *interval) for interval in ended + lasting]
