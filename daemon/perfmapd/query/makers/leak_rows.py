"""Adds up a space's memory by the stack that made it."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from enum import StrEnum

from perfmapd.model.frames import KINDS_OF_CODE, FrameKind
from perfmapd.query.context import Context
from perfmapd.query.instant import Instant
from perfmapd.query.makers.holdings import Holding, Holdings
from perfmapd.query.makers.map_stacks import MapStacks
from perfmapd.query.makers.space_history import SpaceHistory, Stretch
from perfmapd.query.rows.maps import LeakRow


class NoStack(StrEnum):
    """Why some memory has no stack. The values appear in answers."""

    EARLIER = "earlier"  # than the recording
    START_UP = "start-up"  # exec and the dynamic loader mapped it
    STACK = "stack"  # the main thread's, which grows with no call
    SKIPPED = "skipped"  # its call was over a budget, or was not seen
    EXPIRED = "expired"
    HIDDEN = "hidden"  # the process was not the viewer's then
    NOT_TAKEN = "not-taken"  # the run takes none


class Leaks:
    """The memory of a space at an instant, with who made each piece."""

    def __init__(
        self,
        context: Context,
        instant: Instant,
        since_ns: int = 0,
        lines: bool = False,
        kinds: frozenset[FrameKind] = KINDS_OF_CODE,
    ) -> None:
        self._context, self._instant = context, instant
        self._space_history = space_history = SpaceHistory(context, instant)
        self._has_data_samples = bool(instant.segment.summary.setup.data_events)
        self._all = Holdings(space_history, instant, self._has_data_samples)
        self._holdings = [own for own in self._all if own.made_ns >= since_ns]
        times = {own.made_ns for own in self._holdings}
        self._makers = space_history.makers(times, lines, kinds)
        self._reasons = self._explain(times - self._makers.keys())

    def _explain(self, times: set[int]) -> dict[int, NoStack]:
        """Gives the reason that the change at each of these times has no stack."""
        instant = self._instant
        met_ns = instant.segment.history.lineage(instant.timeline.mm_binding.space)[0].met_ns
        reasons = {ns: NoStack.EARLIER if 0 < ns <= met_ns else NoStack.EXPIRED for ns in times}
        later = [ns for ns in times if ns > met_ns]
        if not instant.segment.summary.setup.has_map_stacks:
            return reasons | dict.fromkeys(later, NoStack.NOT_TAKEN)
        for stretch, own in self._space_history.divide(later):
            if stretch.segment.history.has_expired(stretch.space.id):
                continue
            running_ns = _first_stack(stretch, own[-1])
            reasons |= {ns: NoStack.START_UP if ns < running_ns else NoStack.SKIPPED for ns in own}
            if self._context.viewer.user:
                hidden = MapStacks(self._context, stretch.segment).of_space(stretch.space.id, own)
                reasons |= {stored.sample.time_ns: NoStack.HIDDEN for stored in hidden}
        return reasons

    def _reason_of(self, holding: Holding) -> NoStack | None:
        reason = self._reasons.get(holding.made_ns)
        return NoStack.STACK if reason and holding.is_stack else reason

    def _call_of(self, holding: Holding) -> Hashable:
        maker = self._makers.get(holding.made_ns)
        return maker.call_ns if maker else (holding.made_ns, holding.first)

    def rows(self, since_ns: int = 0) -> list[LeakRow]:
        """Gives a row for each stack, and for each reason to have none, the largest first."""
        groups: dict[Hashable, list[Holding]] = defaultdict(list)
        for own in self._holdings:
            if own.made_ns >= since_ns:
                groups[self._reason_of(own) or self._makers[own.made_ns].stack.key].append(own)
        return sorted(map(self._row, groups.values()), key=lambda row: -row["bytes"])

    def _row(self, holdings: list[Holding]) -> LeakRow:
        instant, summary = self._instant, self._instant.segment.summary
        reason = self._reason_of(holdings[0])
        oldest_ns = min(own.made_ns for own in holdings)
        is_exact = instant.is_exact and oldest_ns >= self._all.inexact_until_ns
        if reason:
            oldest_ns = max(oldest_ns, instant.horizon_ns) or summary.started_ns
        touched = sum(map(self._all.touched_bytes, holdings)) if self._has_data_samples else None
        return {
            "bytes": _size(holdings),
            "reserved_bytes": _size(own for own in holdings if own.is_reserved),
            "touched_bytes": touched,
            "mappings": len(set(map(self._call_of, holdings))),
            "oldest_ns": oldest_ns,
            "oldest_wall_ns": summary.wall_ns(oldest_ns),
            "age_ns": instant.time_ns - oldest_ns,
            "stack": None if reason else self._makers[holdings[0].made_ns].stack.rows,
            "reason": reason and reason.value,
            "exact": is_exact,
        }


def _size(holdings: Iterable[Holding]) -> int:
    return sum(own.end - own.start for own in holdings)


def _first_stack(stretch: Stretch, until_ns: int) -> int:
    """Gives the time of a program's first map stack, before which the loader was at work.

    It gives 0 if the program did not begin in this stretch, and a time beyond `until_ns` if it had
    no stack by then.
    """
    segment, space, since_ns, _ = stretch
    if space.parent is not None or space.met_ns or space.born_ns < since_ns:
        return 0
    if users := segment.mm_users(space.id, since_ns, since_ns):
        pid, _ = users[0]
        for block in segment.stack_blocks_between(since_ns, until_ns):
            if time_ns := block.first_time(pid, since_ns, until_ns):
                return time_ns
    return until_ns + 1
