"""Answers `Load`: the selected samples by step of the wall clock, program and unit, packed."""

import time
from collections.abc import Iterator
from dataclasses import replace

from perfmapd.errors import UsageError
from perfmapd.model.units import BYTE_EVENTS, WAIT_EVENTS
from perfmapd.native.query.call_tree import SKIP
from perfmapd.native.query.load import Cells
from perfmapd.numbered import Numbered
from perfmapd.query.cgroups import container_of, unit_of
from perfmapd.query.context import Context
from perfmapd.query.cpu_time import scales_of
from perfmapd.query.load.marks import marks_in
from perfmapd.query.load.rollups import roll_up
from perfmapd.query.rows.profiles import LoadRow, MarkRow, SeriesRow
from perfmapd.query.sampled_parts import sampled_parts
from perfmapd.query.selection import Part, Selection
from perfmapd.store import layout
from perfmapd.store.load_file import STEP_NS, Group, Rollup, read_load
from perfmapd.store.totals import Totals

_MAX_STEPS = 10_000  # of waits, in one segment. Each wait is shared out among those that it crosses
_SECONDS_A_ROW = 0.5


def load(context: Context, selection: Selection, step_ns: int) -> Iterator[LoadRow]:
    if step_ns < 1:
        raise UsageError("the step is not positive.\nGive it in nanoseconds.")
    numbers = [part.segment.number for part in replace(selection, event=None).parts(context)]
    sums, due = _Sums(context, selection, step_ns), time.monotonic() + _SECONDS_A_ROW
    yield sums.take(0, list(_marks(context, selection)))
    for part in sampled_parts(context, selection):
        sums.add(part)
        if time.monotonic() > due:
            yield sums.take(sum(number <= part.segment.number for number in numbers) / len(numbers))
            due = time.monotonic() + _SECONDS_A_ROW
    yield sums.take(1)


def _marks(context: Context, selection: Selection) -> Iterator[MarkRow]:
    totals = {segment.number: segment.summary.totals for segment in context.segments}
    totals[0] = Totals()
    for part in replace(selection, event=None).parts(context):
        yield from marks_in(part, totals.get(part.segment.number - 1))


class _Sums:
    """Gathers the cells of one row. Series keep their numbers from one row to the next."""

    def __init__(self, context: Context, selection: Selection, step_ns: int) -> None:
        self._context, self._selection, self._step_ns = context, selection, step_ns
        self._cells = Cells(step_ns)
        self._series: Numbered[tuple[str, str, str | None, str | None, str | None]] = Numbered()
        self._sent = 0

    def add(self, part: Part) -> None:
        summary, selection = part.segment.summary, self._selection
        span_ns = min(part.until_ns, summary.tracked_ns) - max(part.since_ns, summary.started_ns)
        if selection.event in WAIT_EVENTS and span_ns > _MAX_STEPS * self._step_ns:
            raise UsageError("the step is too short for the window.\nGive a longer one.")
        is_sampled = selection.event not in BYTE_EVENTS
        if is_sampled and selection.pids and not any(map(part.processes.holders, selection.pids)):
            return
        stored = self._stored(part)
        rollup = stored or roll_up(self._context, part, self._step_ns)
        scales = scales_of(self._context, summary)
        # A stored rollup has everything, whereas a new one has been filtered already.
        series_of = [
            self._number(group, scales) if not stored or self._takes(group) else SKIP
            for group in rollup.groups
        ]
        factors = [scales.get(event, 1.0) for event, _, _ in rollup.groups]
        self._cells.add_cells(rollup.cells, rollup.step_ns, series_of, factors)

    def _stored(self, part: Part) -> Rollup | None:
        """Gives the segment's stored rollup, if that can answer for this part."""
        summary, selection = part.segment.summary, self._selection
        is_whole = part.since_ns <= summary.started_ns and part.until_ns >= summary.ended_ns
        is_of_threads = selection.pids or selection.tids or selection.comm is not None
        is_of_cgroups = selection.is_by_cgroup and summary.setup.cgroup
        others = *WAIT_EVENTS, *BYTE_EVENTS, *summary.setup.data_events
        if is_of_threads or is_of_cgroups or selection.event in others:
            return None
        if not (is_whole and part.access.is_whole) or self._step_ns % STEP_NS:
            return None
        directory = self._context.recording.directory
        return read_load(layout.segment_folder(directory, part.segment.number))

    def _takes(self, group: Group) -> bool:
        (event, program, cgroup), selection = group, self._selection
        if selection.event not in (None, event) or selection.program not in (None, program):
            return False
        return not selection.is_by_cgroup or bool(cgroup and selection.takes_cgroup(cgroup))

    def _number(self, group: Group, scales: dict[str, float]) -> int:
        event, program, cgroup = group
        measure = "seconds" if event in scales else "bytes" if event in BYTE_EVENTS else "count"
        return self._series[event, measure, program, unit_of(cgroup), container_of(cgroup)]

    def take(self, done: float, marks: list[MarkRow] | None = None) -> LoadRow:
        new, self._sent = self._series.items_in_order[self._sent :], len(self._series)
        series = [
            SeriesRow(event=event, measure=measure, program=program, unit=unit, container_id=id)
            for event, measure, program, unit, id in new
        ]
        return {"done": done, "series": series, "cells": self._cells.take(), "marks": marks or []}
