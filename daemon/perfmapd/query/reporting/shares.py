"""Adds up one event's samples, and shares them out among the rows of a report."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from operator import add
from typing import NamedTuple

from perfmapd.native.query.shares import NodeSums
from perfmapd.numbered import Numbered
from perfmapd.query.context import Context
from perfmapd.query.cpu_time import CpuTime, seconds_per_period
from perfmapd.query.functions.calls import Calls
from perfmapd.query.functions.names import is_called
from perfmapd.query.reporting.keys import BY_FRAME, Key
from perfmapd.query.rows.reports import ReportKey
from perfmapd.query.selection import Part, Thread
from perfmapd.query.symbolize.stacks import Stacks
from perfmapd.query.symbolize.tree_frames import UNSAMPLED


class RowShare(NamedTuple):
    """The samples of one row, with how many of its own have a backdated name."""

    self_count: int = 0
    self_period: int = 0
    total_count: int = 0
    total_period: int = 0
    backdated: int = 0


class View(NamedTuple):
    """What a report's rows are: all that `by` tells apart, or the calls of one function."""

    by: str
    sought: str | None  # the function whose calls they are
    is_of_callers: bool
    is_tree: bool


class EventSums:
    """The sums of one event. The counters are by thread."""

    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()
        self.periods: Counter[int] = Counter()
        self.backdated: Counter[int] = Counter()
        self.unnamed_period = self.unsampled_period = 0
        self.time = CpuTime()
        self.by_node = NodeSums()


def add_round(context: Context, part: Part, stacks: Stacks, events: dict[str, EventSums]) -> None:
    """Adds the round that the stacks hold to the sums of each event."""
    periods: Counter[str] = Counter()
    for thread, label, count, period in stacks.builder.leaves():
        event = stacks.threads[thread].event
        periods[event] += period
        sums, leaf = events[event], stacks.frames[label]
        sums.counts[thread] += count
        sums.periods[thread] += period
        sums.backdated[thread] += count * leaf.is_backdated
        sums.unnamed_period += 0 if leaf.symbol else period
        sums.unsampled_period += period if leaf is UNSAMPLED else 0
    nodes, totals = stacks.builder.nodes(), stacks.builder.totals()
    for event, period in periods.items():
        events[event].time.add(period, seconds_per_period(context, part.segment.summary, event))
        events[event].by_node.add(nodes, totals, (t.event == event for t in stacks.threads))


def by_thread(
    stacks: Stacks, sums: EventSums, key_of: Callable[[Thread], Key]
) -> dict[Key, RowShare]:
    shares: dict[Key, RowShare] = defaultdict(RowShare)
    for thread, count in sums.counts.items():
        key, own = key_of(stacks.threads[thread]), (count, sums.periods[thread])
        shares[key] = RowShare(*map(add, shares[key], (*own, *own, sums.backdated[thread])))
    return shares


def by_frame(stacks: Stacks, sums: EventSums, view: View) -> dict[Key, RowShare]:
    calls = Calls(stacks.builder.nodes(), sums.by_node)
    keys, row_of = _rows_of_frames(stacks, view)
    if (is_sought := _sought_frames(stacks, view)) is None:
        rows = calls.rows(row_of)
    elif view.is_of_callers:
        rows = calls.rows_of_callers(row_of, is_sought)
    else:
        rows = calls.rows_of_callees(row_of, is_sought)
    figures = calls.shares(rows, len(keys))
    backdated: Counter[int] = Counter()
    if sums.backdated.total():
        for index, label in enumerate(calls.labels):
            if stacks.frames[label].is_backdated:
                backdated[rows[index]] += sums.by_node.count_at(index + 1)
    shares = {key: RowShare(*figures[row], backdated[row]) for row, key in enumerate(keys)}
    return {key: share for key, share in shares.items() if share.total_count or share.total_period}


def tree_rows(stacks: Stacks, sums: EventSums, view: View) -> Iterator[tuple[ReportKey, RowShare]]:
    calls, fields_of = Calls(stacks.builder.nodes(), sums.by_node), BY_FRAME[view.by][1]
    keys, row_of = _rows_of_frames(stacks, view)
    for depth, row, share in calls.tree(row_of, _sought_frames(stacks, view), view.is_of_callers):
        yield {**fields_of(*keys[row]), "depth": depth}, RowShare(*share)


def _rows_of_frames(stacks: Stacks, view: View) -> tuple[list[Key], list[int]]:
    """Gives the key of each row, and the row of each frame."""
    keys: Numbered[Key] = Numbered()
    key_of = BY_FRAME[view.by][0]
    return keys.items_in_order, [keys[key_of(frame)] for frame in stacks.frames]


def _sought_frames(stacks: Stacks, view: View) -> list[bool] | None:
    return [is_called(frame.name, view.sought) for frame in stacks.frames] if view.sought else None
