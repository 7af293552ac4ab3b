"""The mappings of one address space, searchable by address and time."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, chain

from perfmapd.model.facts import Cause, InexactInterval, MmBinding
from perfmapd.model.mapping import EXECUTE, SMALLEST_PAGE_BITS, Lifetime, Mapping
from perfmapd.model.ranges import Ranges


class Timeline:
    """The lifetimes of a space's mappings, and the intervals in which they are inexact."""

    def __init__(
        self,
        mm_binding: MmBinding,
        lifetimes: list[Lifetime],
        inexact_intervals: list[InexactInterval],
    ) -> None:
        self.mm_binding = mm_binding
        self.lifetimes = sorted(lifetimes)
        self._inexact_intervals = inexact_intervals
        by_cause: dict[Cause, list[InexactInterval]] = {}
        for interval in inexact_intervals:
            by_cause.setdefault(interval.cause, []).append(interval)
        self._losses = by_cause.get(Cause.LOSS, [])
        self._sheddings = by_cause.get(Cause.OVER_BUDGET, [])
        self._lasting_losses = by_cause.get(Cause.LASTING_LOSS, [])
        self._loadings = by_cause.get(Cause.LOADING, [])
        self.has_expired = Cause.EXPIRED in by_cause
        self._starts = [life.mapping.start for life in self.lifetimes]
        # The highest end so far, which tells a search downwards when to stop.
        self._reach = list(accumulate([life.mapping.end for life in self.lifetimes], max))
        self._pages: dict[int, list[Lifetime]] = {}

    def changes(self, address: int | None = None) -> Iterator[int]:
        """Yields every time at which an answer may change, for any address or this one's page."""
        yield from (self.mm_binding.since_ns, self.mm_binding.until_ns)
        for life in self.lifetimes if address is None else self.holders(address):
            yield from (life.mapping.born_ns, life.died_ns)
        for interval in self._inexact_intervals:
            yield from (interval.since_ns, interval.until_ns)

    def mappings_at(self, time_ns: int) -> list[Mapping]:
        alive = (life for life in self.lifetimes if life.mapping.born_ns <= time_ns < life.died_ns)
        return [life.mapping for life in alive]

    def all_mappings(self) -> Iterator[Mapping]:
        return (life.mapping for life in self.lifetimes)

    def holders(self, address: int) -> list[Lifetime]:
        """Lists the mappings that have held an address, oldest first."""
        if (holders := self._pages.get(page := address >> SMALLEST_PAGE_BITS)) is None:
            holders = self._pages[page] = []
            index = bisect_right(self._starts, address)
            while (index := index - 1) >= 0 and self._reach[index] > address:
                if self.lifetimes[index].mapping.end > address:
                    holders.append(self.lifetimes[index])
            holders.sort(key=_birth)
        return holders

    def holder(self, address: int, time_ns: int) -> Lifetime | None:
        index = bisect_right(holders := self.holders(address), time_ns, key=_birth)
        return holders[index - 1] if index and time_ns < holders[index - 1].died_ns else None

    def is_exact(self, time_ns: int) -> bool:
        for _, _, since_ns, until_ns in self._inexact_intervals:
            if since_ns <= time_ns < until_ns:
                return False
        return True

    def trusted_until(self, life: Lifetime, time_ns: int) -> int:
        """Gives when the mapping ends, or may have been replaced unseen, even if that is past."""
        unseen = self._losses if life.mapping.perms & EXECUTE else self._losses + self._sheddings
        # One that /proc confirmed after a loss had been there throughout.
        losses = (loss for loss in unseen if time_ns < loss.until_ns >= life.died_ns)
        reported_ns = life.mapping.reported_ns
        lasting = (loss for loss in self._lasting_losses if reported_ns < loss.until_ns)
        return min([life.died_ns, *(loss.since_ns for loss in chain(losses, lasting))])

    def why_distrust(self, life: Lifetime, time_ns: int) -> str | None:
        """Says why the mapping must not be used for names at this moment, if there is a reason."""
        has_losses = self._losses or self._lasting_losses or self._sheddings
        if has_losses and self.trusted_until(life, time_ns) <= time_ns:
            return "map events were lost, so this mapping may have been replaced by then"
        for loading in self._loadings:
            if loading.since_ns <= time_ns < loading.until_ns:
                return "exec was under way, so the address may be the old program's"
        return None


class Sweep:
    """Finds the mappings of many addresses, at times that only rise.

    `Timeline.holder` would do, but it slows where many mappings have had the same addresses.
    """

    def __init__(self, lifetimes: list[Lifetime]) -> None:
        self._unborn = sorted(lifetimes, key=_birth, reverse=True)
        self._latest: Ranges[tuple[int, int, Lifetime]] = Ranges()
        self._time_ns = self._born_ns = 0

    def advance(self, time_ns: int) -> bool:
        """Moves on to a time. Returns False if that time has gone by."""
        self._time_ns = time_ns
        while self._unborn and self._unborn[-1].mapping.born_ns <= time_ns:
            life = self._unborn.pop()
            start, end, self._born_ns = life.mapping.start, life.mapping.end, life.mapping.born_ns
            self._latest.swap(start, end, (start, end, life), lambda old, *cut: (*cut, old[2]))
        return time_ns >= self._born_ns

    def holder(self, address: int) -> Lifetime | None:
        if not (found := self._latest.find(address)):
            return None
        _, _, life = found
        return life if self._time_ns < life.died_ns else None


def _birth(life: Lifetime) -> int:
    return life.mapping.born_ns
