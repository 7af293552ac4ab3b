"""Warns of processes that are about to run out of mappings."""

import structlog

from perfmapd.kernel import system
from perfmapd.store.summary import Crowding
from perfmapd.tracker.tracker import Tracker

_LIMIT = "vm.max_map_count"
_NEAR, _CLEAR = 0.9, 0.8  # of the limit. After a warning, there is none until it has been clear
_MAX_LISTED = 5

log = structlog.get_logger()


class CrowdingWatch:
    """Compares the largest maps with the kernel's limit, on the tracker's thread.

    Any thread may read `crowded`.
    """

    def __init__(self, tracker: Tracker) -> None:
        self.crowded: tuple[Crowding, ...] = ()
        self._tracker = tracker
        self._counts: dict[int, int] = {}
        self._warned: set[int] = set()

    def check(self) -> None:
        if (counts := self._tracker.mapping_counts()) == self._counts:
            return
        limit = system.sysctl(_LIMIT) if counts else None
        self._counts = counts
        if not limit:
            self.crowded, self._warned = (), set()
            return
        near = sorted(
            (pid for pid in counts if counts[pid] >= _NEAR * limit), key=counts.__getitem__
        )
        self.crowded = tuple(self._describe(pid, limit) for pid in reversed(near[-_MAX_LISTED:]))
        self._warned = {pid for pid in self._warned if counts.get(pid, 0) >= _CLEAR * limit}
        for pid, comm, mappings, *_ in self.crowded:
            if pid not in self._warned:
                self._warned.add(pid)
                log.warning(
                    f"pid {pid} ({comm}) has {mappings:,} mappings, and {_LIMIT} is {limit:,}. "
                    f"Beyond that mmap fails. `perfmapctl leaks {pid}` shows who made them"
                )

    def _describe(self, pid: int, limit: int) -> Crowding:
        comm, owner = self._tracker.name_and_owner(pid)
        return Crowding(pid, comm, self._counts[pid], limit, owner)
