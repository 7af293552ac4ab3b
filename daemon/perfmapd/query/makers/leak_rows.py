"""Adds up a space's memory by the stack that made it."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from enum import StrEnum

from perfmapd.model.frames import KINDS_OF_CODE, FrameKind
from perfmapd.query.context import Context
from perfmapd.query.instant import Instant
from perfmapd.query.makers.holdings import Holding, Holdings
from perfmapd.query.makers.map_stacks import MapStacks
from perfmapd.query.makers.past import Past, Stretch
from perfmapd.query.rows import LeakRow


class Lack(StrEnum):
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
        self._past = past = Past(context, instant)
        self._has_touches = bool(instant.segment.summary.setup.data_events)
        self._all = Holdings(past, instant, self._has_touches)
        self._holdings = [own for own in self._all if own.made_ns >= since_ns]
        times = {own.made_ns for own in self._holdings}
        self._makers = past.makers(times, lines, kinds)
        self._lacks = self._explain(times - self._makers.keys())

    def _explain(self, times: set[int]) -> dict[int, Lack]:
        instant = self._instant
        met_ns = instant.segment.history.lineage(instant.timeline.mm_binding.space)[0].met_ns
        lacks = {ns: Lack.EARLIER if 0 < ns <= met_ns else Lack.EXPIRED for ns in times}
        later = [ns for ns in times if ns > met_ns]
        if not instant.segment.summary.setup.has_map_stacks:
            return lacks | dict.fromkeys(later, Lack.NOT_TAKEN)
        for stretch, own in self._past.divide(later):
            if stretch.segment.history.has_expired(stretch.space.id):
                continue
            running_ns = _first_stack(stretch, own[-1])
            lacks |= {ns: Lack.START_UP if ns < running_ns else Lack.SKIPPED for ns in own}
            if self._context.viewer.user:
                hidden = MapStacks(self._context, stretch.segment).of_space(stretch.space.id, own)
                lacks |= {taken.sample.time_ns: Lack.HIDDEN for taken in hidden}
        return lacks

    def _lack_of(self, holding: Holding) -> Lack | None:
        lack = self._lacks.get(holding.made_ns)
        return Lack.STACK if lack and holding.is_stack else lack

    def _call_of(self, holding: Holding) -> Hashable:
        maker = self._makers.get(holding.made_ns)
        return maker.call_ns if maker else (holding.made_ns, holding.first)

    def rows(self, since_ns: int = 0) -> list[LeakRow]:
        """Gives a row for each stack, and for each reason to have none, the largest first."""
        groups: dict[Hashable, list[Holding]] = defaultdict(list)
        for own in self._holdings:
            if own.made_ns >= since_ns:
                groups[self._lack_of(own) or self._makers[own.made_ns].stack.key].append(own)
        return sorted(map(self._row, groups.values()), key=lambda row: -row["bytes"])

    def _row(self, holdings: list[Holding]) -> LeakRow:
        instant, summary = self._instant, self._instant.segment.summary
        lack = self._lack_of(holdings[0])
        oldest_ns = min(own.made_ns for own in holdings)
        is_exact = instant.is_exact and oldest_ns >= self._all.doubted_ns
        if lack:
            oldest_ns = max(oldest_ns, instant.horizon_ns) or summary.started_ns
        touched = sum(map(self._all.touched_bytes, holdings)) if self._has_touches else None
        return {
            "bytes": _size(holdings),
            "reserved_bytes": _size(own for own in holdings if own.is_reserved),
            "touched_bytes": touched,
            "mappings": len(set(map(self._call_of, holdings))),
            "oldest_ns": oldest_ns,
            "oldest_wall_ns": summary.wall_ns(oldest_ns),
            "age_ns": instant.time_ns - oldest_ns,
            "stack": None if lack else self._makers[holdings[0].made_ns].stack.rows,
            "reason": lack and lack.value,
            "exact": is_exact,
        }


def _size(holdings: Iterable[Holding]) -> int:
    return sum(own.end - own.start for own in holdings)


def _first_stack(stretch: Stretch, until_ns: int) -> int:
    """Gives when a program that begins in a stretch made its own first call, or else 0.

    It gives a time beyond `until_ns` if that was later.
    """
    segment, space, since_ns, _ = stretch
    if space.parent is not None or space.met_ns or space.born_ns < since_ns:
        return 0
    users = segment.mm_users(space.id, since_ns, since_ns)
    for block in segment.stack_blocks_between(since_ns, until_ns) if users else ():
        if time_ns := block.first_time(users[0][0], since_ns, until_ns):
            return time_ns
    return until_ns + 1
