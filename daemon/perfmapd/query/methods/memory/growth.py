"""Answers `leaks` with no pid: processes, by how much their accessible memory has grown."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from perfmapd.model.mapping import ACCESSIBLE, Mapping
from perfmapd.query.context import Context
from perfmapd.query.instant import Instant
from perfmapd.query.makers.holders import holders
from perfmapd.query.makers.map_stacks import why_not_recorded
from perfmapd.query.rows.maps import GrowthRow
from perfmapd.query.selection import Selection
from perfmapd.store.segment import Segment


class _Growing(NamedTuple):
    """A row that has a space's present size, and has yet to get its size at the window's start."""

    row: GrowthRow
    run: int
    space: int
    time_ns: int


def growth(context: Context, selection: Selection) -> Iterator[GrowthRow]:
    if not (setup := context.latest.summary.setup).unmap_hook:
        context.notes.append(why_not_recorded(setup, "exact sizes"))
    waiting = [_begin(context, selection, instant) for instant in holders(context, selection)]
    rows = [growing.row for growing in waiting]
    for segment in context.segments:
        waiting = [growing for growing in waiting if not _finish(growing, segment)]
        segment.close()
    yield from sorted(rows, key=lambda row: (-row["growth_bytes"], row["pid"]))


def _accessible(mappings: Iterable[Mapping]) -> int:
    return sum(mapping.end - mapping.start for mapping in mappings if mapping.perms & ACCESSIBLE)


def _begin(context: Context, selection: Selection, instant: Instant) -> _Growing:
    process, binding, time_ns = instant.process, instant.timeline.mm_binding, instant.time_ns
    summary, mappings = instant.segment.summary, instant.timeline.mappings_at(time_ns)
    met_ns = instant.segment.history.lineage(binding.space)[0].met_ns
    asked_ns = context.moment(selection.since).within(summary) if selection.since else 0
    size = sum(mapping.end - mapping.start for mapping in mappings)
    row: GrowthRow = {
        "pid": process.fact.pid,
        "comm": process.comm(process.fact.pid, time_ns),
        "growth_bytes": 0,
        "bytes": size,
        "reserved_bytes": size - _accessible(mappings),
        "mappings": len(mappings),
        "since_ns": min(max(asked_ns, binding.since_ns, met_ns, instant.horizon_ns), time_ns),
        "elapsed_ns": 0,
        "exact": instant.is_exact,
    }
    return _Growing(row, summary.run, binding.space, time_ns)


def _finish(growing: _Growing, segment: Segment) -> bool:
    """Fills in the growth, if this segment has the start of the window. Says whether it has."""
    row, run, space, time_ns = growing
    summary, history = segment.summary, segment.history
    if summary.run != run or summary.tracked_ns < row["since_ns"]:
        return False
    if not history.has_space(space) or history.has_expired(space):
        return False
    row["since_ns"] = since_ns = min(max(row["since_ns"], summary.started_ns), time_ns)
    lives = history.lifetimes(space, False, since_ns, since_ns)
    before = _accessible(m for m, died_ns in lives if m.born_ns <= since_ns < died_ns)
    row["growth_bytes"] = row["bytes"] - row["reserved_bytes"] - before
    row["elapsed_ns"] = time_ns - since_ns
    return True
