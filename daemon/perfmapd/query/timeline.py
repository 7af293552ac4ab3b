"""The rectangles of one address space, searchable by point."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate

from perfmapd.maps.facts import Cause, Doubt, Tenancy
from perfmapd.maps.mapping import SMALLEST_PAGE_BITS, Lifetime, Mapping


class Timeline:
    def __init__(self, tenancy: Tenancy, lifetimes: list[Lifetime], doubts: list[Doubt]) -> None:
        self.tenancy = tenancy
        self._doubts = doubts
        self._losses = [doubt for doubt in doubts if doubt.cause is Cause.LOSS]
        self._loadings = [doubt for doubt in doubts if doubt.cause is Cause.LOADING]
        self._lifetimes = sorted(lifetimes)
        self._starts = [life.mapping.start for life in self._lifetimes]
        self._reach = list(accumulate((life.mapping.end for life in self._lifetimes), max))
        self._pages: dict[int, list[Lifetime]] = {}

    def changes(self) -> Iterator[int]:
        """Every time at which an answer may change."""
        yield from (self.tenancy.since_ns, self.tenancy.until_ns)
        for life in self._lifetimes:
            yield from (life.mapping.born_ns, life.died_ns)
        for doubt in self._doubts:
            yield from (doubt.since_ns, doubt.until_ns)

    def mappings_at(self, time_ns: int) -> list[Mapping]:
        alive = (life for life in self._lifetimes if life.mapping.born_ns <= time_ns < life.died_ns)
        return [life.mapping for life in alive]

    def all_mappings(self) -> Iterator[Mapping]:
        return (life.mapping for life in self._lifetimes)

    def holders(self, address: int) -> list[Lifetime]:
        """Oldest first."""
        if (holders := self._pages.get(page := address >> SMALLEST_PAGE_BITS)) is None:
            holders = self._pages[page] = []
            index = bisect_right(self._starts, address)
            while (index := index - 1) >= 0 and self._reach[index] > address:
                if self._lifetimes[index].mapping.end > address:
                    holders.append(self._lifetimes[index])
            holders.sort(key=_birth)
        return holders

    def holder(self, address: int, time_ns: int) -> Lifetime | None:
        index = bisect_right(holders := self.holders(address), time_ns, key=_birth)
        return holders[index - 1] if index and time_ns < holders[index - 1].died_ns else None

    def is_exact(self, time_ns: int) -> bool:
        return not any(doubt.since_ns <= time_ns < doubt.until_ns for doubt in self._doubts)

    def why_distrust(self, life: Lifetime, time_ns: int) -> str | None:
        """Why the mapping must not lend its names to this moment, if so."""
        for loss in self._losses:
            # One that /proc confirmed after the loss had been there throughout.
            if loss.since_ns <= time_ns < loss.until_ns >= life.died_ns:
                return "map events were lost, so this mapping may have been replaced by then"
        for loading in self._loadings:
            if loading.since_ns <= time_ns < loading.until_ns:
                return "exec was under way, so the address may be the old program's"
        return None


def _birth(life: Lifetime) -> int:
    return life.mapping.born_ns
