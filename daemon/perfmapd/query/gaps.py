"""The stretches of time of which a recording has nothing, and why."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, zip_longest
from typing import NamedTuple

from perfmapd.store.summary import Ending, Summary
from perfmapd.times import SECOND, spell_stamp

_LEAST_SLEEP_NS = SECOND // 100
_MOST_NOTES = 3
_CAUSES = {
    "stopped": "perfmapd was not running",
    "crashed": "perfmapd had been killed",
    "rebooted": "the machine restarted",
    "paused": "nothing could be stored",
    "suspended": "the machine was asleep",
}


class Gap(NamedTuple):
    cause: str
    since_wall_ns: int
    until_wall_ns: int


def gaps(oldest_first: Sequence[Summary]) -> Iterator[Gap]:
    for summary, following in zip_longest(oldest_first, oldest_first[1:]):
        for era, later in pairwise(summary.eras):
            if later.slept_ns - era.slept_ns >= _LEAST_SLEEP_NS:
                ns = later.time_ns
                yield Gap("suspended", ns + era.wall_offset_ns, ns + later.wall_offset_ns)
        if following and (cause := _cause(summary, following)):
            ended_ns = summary.ended_ns if summary.ending else summary.tracked_ns
            yield Gap(cause, summary.wall_ns(ended_ns), following.wall_ns(following.started_ns))


def _cause(summary: Summary, following: Summary) -> str | None:
    if summary.ending is Ending.PAUSED:
        return "paused"
    if summary.setup.boot_id != following.setup.boot_id:
        return "rebooted"
    if summary.run == following.run:
        return None
    return "stopped" if summary.ending is Ending.STOPPED else "crashed"


def notes_on_gaps(oldest_first: Sequence[Summary], since_ns: int, until_ns: int) -> Iterator[str]:
    """Between two times by the wall clock."""
    first = oldest_first[0]
    if first.earlier_samples and since_ns < (start_ns := first.wall_ns(first.started_ns)):
        yield f"what was recorded before {spell_stamp(start_ns)} has expired"
    for summary in oldest_first:
        is_cut_short = summary.ending and summary.ended_ns - summary.tracked_ns > 2 * SECOND
        walls = (summary.wall_ns(summary.tracked_ns), summary.wall_ns(summary.ended_ns))
        if is_cut_short and walls[1] > since_ns and walls[0] < until_ns:
            span = " to ".join(map(spell_stamp, walls))
            yield f"from {span} there are samples, but no maps to name them by"
    met = [
        g for g in gaps(oldest_first) if g.until_wall_ns > since_ns and g.since_wall_ns < until_ns
    ]
    for cause, from_ns, to_ns in met[-_MOST_NOTES:]:
        since, until = spell_stamp(from_ns), spell_stamp(to_ns)
        yield f"there is a gap from {since} to {until}: {_CAUSES[cause]}"
    if len(met) > _MOST_NOTES:
        yield f"there are {len(met)} gaps in all. `perfmapctl status` lists them"
