"""Finds and names the stacks of one segment's changes. Each is stored under its change's time."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from perfmapd.model.frames import KINDS_OF_CODE, KINDS_WITH_SOURCE, FrameKind
from perfmapd.native.samples import Sample
from perfmapd.query.access import Access, KernelAccess
from perfmapd.query.context import Context
from perfmapd.query.processes import Process, Processes
from perfmapd.query.rows.frames import FrameRow
from perfmapd.query.symbolize.frame_rows import (
    stack_rows,
)
from perfmapd.query.symbolize.naming import Namer
from perfmapd.store.segment import Segment
from perfmapd.store.summary import Setup, TargetKind


def why_not_recorded(setup: Setup, what: str = "the stacks of changes") -> str:
    """Says why a run lacks `what`, which only the probe can supply, and gives the cure."""
    if setup.target_kind is TargetKind.IMPORT:
        return f"{what} are in no perf.data. Record with perfmapd"
    if not setup.unmap_hook:
        return (
            f"{what} need the probe, and there was none: {setup.unmap_reason}. "
            "Record with sudo, and see `perfmapctl doctor`"
        )
    if not setup.reports_crashes:
        return f"{what} are not in a recording of an earlier release. Record again"
    return f"{what} were not taken. Record without --no-map-stacks and --call-graph none"


class StoredStack(NamedTuple):
    """A stack as it was stored, and whose it is."""

    process: Process
    sample: Sample


class Stack:
    """A named stack, which many changes may share."""

    def __init__(self, make_rows: Callable[[], list[FrameRow]]) -> None:
        self._make_rows = make_rows

    @cached_property
    def rows(self) -> list[FrameRow]:
        """Its frames, leaf first. They are made late, since names are filled in by the batch."""
        return self._make_rows()

    @cached_property
    def key(self) -> tuple[object, ...]:
        """What it has in common with the same stack from another process or segment."""
        return tuple(
            (
                row["symbol"],
                row["path"],
                row.get("line") if row["kind"] in KINDS_WITH_SOURCE else row["address"],
            )
            for row in self.rows
        )


class Maker(NamedTuple):
    """The thread that made a change, and its stack."""

    stack: Stack
    tid: int
    comm: str | None
    call_ns: int  # the time of its call's first change


class MapStacks:
    """The map stacks of one segment."""

    def __init__(
        self,
        context: Context,
        segment: Segment,
        lines: bool = False,
        kinds: frozenset[FrameKind] = KINDS_OF_CODE,
    ) -> None:
        self._context, self._segment, self._lines, self._kinds = context, segment, lines, kinds
        self._processes = Processes(segment)
        self._access, self._kernel_access = Access(context, segment), KernelAccess(context.viewer)
        self._stacks: dict[tuple[object, ...], Stack] = {}

    @cached_property
    def _namer(self) -> Namer:
        return Namer(self._context, self._segment, self._lines, with_runtime_lines=True)

    def may_show(self, stored: StoredStack) -> bool:
        return self._access.allows(stored.process.fact.id, stored.sample.time_ns)

    def of_process(self, process: Process, times: Sequence[int]) -> Iterator[StoredStack]:
        """Yields a process's stacks from these times, which are sorted."""
        for block in self._segment.stack_blocks(times):
            for sample in block.of_process(process.fact.pid, times):
                yield StoredStack(process, sample)

    def of_space(self, space: int, times: Sequence[int]) -> Iterator[StoredStack]:
        """Yields the stacks of a space's changes at these times, which are sorted."""
        if not times:
            return
        for pid, binding in self._segment.mm_users(space, times[0], times[-1]):
            first = bisect_left(times, binding.since_ns)
            own = times[first : bisect_right(times, binding.until_ns)]
            if own and (process := self._processes.at(pid, binding.since_ns)):
                yield from self.of_process(process, own)

    def makers(self, found: Iterable[StoredStack]) -> dict[int, Maker]:
        """Names the stacks that the viewer may see, and gives their makers by time."""
        makers = {}
        for stored in filter(self.may_show, found):
            time_ns, tid = stored.sample.time_ns, stored.sample.tid
            comm, call_ns = stored.process.comm(tid, time_ns), time_ns - stored.sample.period
            makers[time_ns] = Maker(self._named(stored), tid, comm, call_ns)
        if makers:
            self._namer.resolve_pending()
        return makers

    def _named(self, stored: StoredStack) -> Stack:
        process, sample = stored
        time_ns = sample.time_ns - 1  # the change may be the end of some of its own code
        changes = self._namer.renaming_times(process)
        interval = time_ns if changes is None else bisect_right(changes, time_ns)
        key = process.fact.id, interval, sample.ip, sample.callers
        if not (stack := self._stacks.get(key)):
            frames = self._namer.stack(sample._replace(time_ns=time_ns), process)
            view = self._kernel_access, self._kinds, self._lines
            stack = Stack(partial(stack_rows, sample, frames, *view))
            if changes is not None:
                self._stacks[key] = stack
        return stack


def rows_of(maker: Maker | None) -> list[FrameRow] | None:
    return maker.stack.rows if maker else None
