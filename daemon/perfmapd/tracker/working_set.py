"""Keeps the memory of thousands of processes small, by packing the maps that rest."""

from collections import OrderedDict
from collections.abc import Iterable

from perfmapd.tracker.space_history import SpaceHistory

_MAX_UNPACKED = 50_000  # mappings and extents: about 12 MB


class WorkingSet:
    """The spaces that have changed since they were last packed, the least recent first."""

    def __init__(self) -> None:
        self._counts: OrderedDict[SpaceHistory, int] = OrderedDict()
        self._total = 0

    def update(self, changed: Iterable[SpaceHistory]) -> None:
        """Packs the others as far as is needed. These may well change again at once."""
        active = 0
        for space in changed:
            self._total -= self._counts.pop(space, 0)
            if space.mm_users:
                self._counts[space] = count = space.present.unpacked_count
                self._total, active = self._total + count, active + 1
        while self._total > _MAX_UNPACKED and len(self._counts) > active:
            space, count = self._counts.popitem(last=False)
            space.present.pack()
            self._total -= count
