"""Follows an address space back from an instant, through its forks and through earlier segments."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from perfmapd.model.facts import SpaceFact
from perfmapd.model.frames import KINDS_OF_CODE, FrameKind
from perfmapd.query.access import Access
from perfmapd.query.context import Context
from perfmapd.query.instant import Instant, seen_instant
from perfmapd.query.makers.map_stacks import Maker, MapStacks
from perfmapd.query.processes import Processes
from perfmapd.store.segment import Segment


class Stretch(NamedTuple):
    """The part of such a history that one space has in one segment, with both its ends."""

    segment: Segment
    space: SpaceFact
    since_ns: int
    until_ns: int


class SpaceHistory:
    """What led up to an instant: its space's life, and that of each ancestor up to the fork."""

    def __init__(self, context: Context, instant: Instant) -> None:
        self._context, self._instant = context, instant

    def stretches(self, since_ns: int = 0) -> Iterator[Stretch]:
        """Yields its stretches, newest first, back to a time. Earlier segments are closed again."""
        instant = self._instant
        segment, id, until_ns = instant.segment, instant.timeline.mm_binding.space, instant.time_ns
        while True:
            started_ns = segment.summary.started_ns
            for space in segment.history.lineage(id):
                if until_ns < since_ns:
                    break
                # The moment of a fork is still the parent's.
                born_ns = space.born_ns if space.parent is None else space.born_ns + 1
                first_ns = max(born_ns, started_ns + 1)
                yield Stretch(segment, space, first_ns, until_ns)
                until_ns = min(until_ns, first_ns - 1)
            if segment is not instant.segment:
                segment.close()
            if until_ns < since_ns or space.born_ns > started_ns:
                return
            earlier = self._context.recording.preceding(segment)
            if not earlier or not earlier.history.has_space(space.id):
                return
            segment, id = earlier, space.id

    def divide(self, times: Iterable[int]) -> Iterator[tuple[Stretch, list[int]]]:
        """Yields each stretch that has any of these times, with those, sorted."""
        if not (ordered := sorted(set(times))):
            return
        for stretch in self.stretches(ordered[0]):
            first = bisect_left(ordered, stretch.since_ns)
            last = bisect_right(ordered, stretch.until_ns)
            if first < last:
                yield stretch, ordered[first:last]

    def makers(
        self, times: Iterable[int], lines: bool, kinds: frozenset[FrameKind] = KINDS_OF_CODE
    ) -> dict[int, Maker]:
        """Finds who made the changes at these times, where that is known and may be seen."""
        makers: dict[int, Maker] = {}
        for stretch, own in self.divide(times):
            stacks = MapStacks(self._context, stretch.segment, lines, kinds)
            makers |= stacks.makers(stacks.of_space(stretch.space.id, own))
        return makers

    def instant_at(self, time_ns: int) -> Instant | None:
        """Gives the space as it was at an earlier time, if that is known and may be seen."""
        for stretch, _ in self.divide([time_ns]):
            return self.instant_in(stretch, time_ns)
        return None

    def instant_in(self, stretch: Stretch, time_ns: int) -> Instant | None:
        segment = stretch.segment
        access, processes = Access(self._context, segment), Processes(segment)
        for pid, binding in segment.mm_users(stretch.space.id, time_ns, time_ns):
            process = processes.at(pid, time_ns)
            if process and access.allows(process.fact.id, time_ns):
                return seen_instant(segment, access, process, binding, time_ns)
        return None
