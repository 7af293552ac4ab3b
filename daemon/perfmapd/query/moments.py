"""What a TIME means in a recording, whose clocks may have been set, slept or begun again."""

from collections.abc import Iterator
from datetime import datetime, time
from itertools import takewhile
from time import monotonic_ns, time_ns
from typing import NamedTuple

from perfmapd.model.events import ClockSync
from perfmapd.model.mapping import FOREVER
from perfmapd.store.summary import Summary
from perfmapd.times import SECOND, Ago, Mono, Time, date_of_clock, wall_ns_of


class Moment(NamedTuple):
    """A time by the wall clock and, if it was given so, by one boot's monotonic clock."""

    wall_ns: int
    boot_id: str | None = None
    mono_ns: int = 0

    def during(self, summary: Summary, clock_sync: ClockSync) -> int:
        """Converts it to a segment's clock, by one of that segment's clock syncs."""
        if summary.setup.boot_id == self.boot_id:
            return self.mono_ns
        return min(self.wall_ns - clock_sync.wall_offset_ns, FOREVER - 1)

    def within(self, summary: Summary) -> int:
        """Converts it to a segment's clock.

        If the wall clock showed it twice, it takes the later.
        """
        for clock_sync, since_ns, until_ns in reversed(list(_extents(summary))):
            if (ns := self.during(summary, clock_sync)) >= since_ns:
                return min(ns, until_ns)
        return 0


def _extents(summary: Summary) -> Iterator[tuple[ClockSync, int, int]]:
    """Yields each of a segment's clock syncs, with the first and last time for which it holds."""
    starts = [clock_sync.time_ns for clock_sync in summary.clock_syncs[1:]]
    ends = [ns - 1 for ns in starts]
    return zip(summary.clock_syncs, [0, *starts], [*ends, FOREVER], strict=True)


def stretches(summary: Summary, first: Moment | None, last: Moment | None) -> list[tuple[int, int]]:
    """Lists a segment's intervals between two moments: several only if the clock was set back."""
    found: list[tuple[int, int]] = []
    for clock_sync, since_ns, until_ns in _extents(summary):
        since_ns = max(since_ns, first.during(summary, clock_sync) if first else 0)
        until_ns = min(until_ns, last.during(summary, clock_sync) if last else FOREVER)
        if since_ns > until_ns:
            continue
        if found and found[-1][1] + 1 == since_ns:
            since_ns, _ = found.pop()
        found.append((since_ns, until_ns))
    # A sample that was published late may lie just before its segment's start.
    earliest_ns = summary.started_ns - SECOND
    return [(low, high) for low, high in found if high >= earliest_ns and low <= summary.ended_ns]


def moment_of(when: Time, newest_first: list[Summary], is_recording: bool) -> Moment:
    latest = newest_first[0]
    match when:
        case Ago(ns):
            now_ns = monotonic_ns() if is_recording else latest.tracked_ns
            wall_ns = time_ns() if is_recording else latest.wall_ns(now_ns)
            return Moment(wall_ns - ns, latest.setup.boot_id, _before(now_ns, ns, newest_first))
        case Mono(ns):
            holder = next((s for s in newest_first if s.started_ns <= ns <= s.tracked_ns), latest)
            return Moment(holder.wall_ns(ns), holder.setup.boot_id, ns)
        case datetime() as stamp:
            return Moment(wall_ns_of(stamp))
        case time() as clock:
            first = newest_first[-1]
            span = first.wall_ns(first.started_ns), latest.wall_ns(latest.tracked_ns)
            return Moment(wall_ns_of(date_of_clock(clock, *span)))


def _before(now_ns: int, ns: int, newest_first: list[Summary]) -> int:
    """Counts back from now.

    Time that the machine slept through counts, and a setting of the clock does not.
    """
    latest = newest_first[0]
    uptime_ns, ceiling_ns = now_ns + latest.clock_syncs[-1].slept_ns - ns, FOREVER
    for summary in takewhile(lambda s: s.setup.boot_id == latest.setup.boot_id, newest_first):
        for clock_sync in reversed(summary.clock_syncs):
            if (then_ns := min(uptime_ns - clock_sync.slept_ns, ceiling_ns)) >= clock_sync.time_ns:
                return then_ns
            ceiling_ns = clock_sync.time_ns
    return then_ns
