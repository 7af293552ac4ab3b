"""Finds and names the stacks of one segment's changes. Each is stored under its change's time."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from perfmapd.model.frames import KINDS_OF_CODE, KINDS_WITH_SOURCE, FrameKind
from perfmapd.native.samples import Sample
from perfmapd.query.access import Access, KernelAccess
from perfmapd.query.context import Context
from perfmapd.query.processes import Process, Processes
from perfmapd.query.rows import FrameRow
from perfmapd.query.symbolize.frame_rows import TRUNCATED, frame_rows, shown_frames, truncation_of
from perfmapd.query.symbolize.naming import NamedFrame, Namer
from perfmapd.store.segment import Segment
from perfmapd.store.summary import Setup, TargetKind


def what_is_needed(setup: Setup, what: str = "the stacks of changes") -> str:
    """Says why a run lacks these, and the cure."""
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


class Taken(NamedTuple):
    """A stack as it was stored, and whose it is."""

    process: Process
    sample: Sample


class Stack:
    """A named stack, which many changes may share."""

    def __init__(self, frames: list[NamedFrame], is_truncated: bool, owner: "MapStacks") -> None:
        self._frames, self._is_truncated, self._owner = frames, is_truncated, owner

    @cached_property
    def rows(self) -> list[FrameRow]:
        """Its frames, leaf first. One that ends early has a last frame that says so."""
        return self._owner.rows_of(self._frames) + [TRUNCATED] * self._is_truncated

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
        self._code_changes: dict[int, list[int] | None] = {}  # by process

    @cached_property
    def _namer(self) -> Namer:
        return Namer(self._context, self._segment, self._lines, with_runtime_lines=True)

    def may_show(self, taken: Taken) -> bool:
        return self._access.allows(taken.process.fact.id, taken.sample.time_ns)

    def of_process(self, process: Process, times: Sequence[int]) -> Iterator[Taken]:
        """Yields a process's stacks from these times, which are sorted."""
        for block in self._segment.stack_blocks(times):
            for sample in block.of_process(process.fact.pid, times):
                yield Taken(process, sample)

    def of_space(self, space: int, times: Sequence[int]) -> Iterator[Taken]:
        """Yields the stacks of a space's changes at these times, which are sorted."""
        for pid, binding in self._segment.mm_users(space, times[0], times[-1]) if times else ():
            own = times[
                bisect_left(times, binding.since_ns) : bisect_right(times, binding.until_ns)
            ]
            if own and (process := self._processes.at(pid, binding.since_ns)):
                yield from self.of_process(process, own)

    def makers(self, found: Iterable[Taken]) -> dict[int, Maker]:
        """Names those that the viewer may see, and gives them by time."""
        makers = {}
        for taken in filter(self.may_show, found):
            time_ns, tid = taken.sample.time_ns, taken.sample.tid
            comm, call_ns = taken.process.comm(tid, time_ns), time_ns - taken.sample.period
            makers[time_ns] = Maker(self._named(taken), tid, comm, call_ns)
        if makers:
            self._namer.resolve_pending()
        return makers

    def _named(self, taken: Taken) -> Stack:
        process, sample = taken
        time_ns = sample.time_ns - 1  # the change may be the end of some of its own code
        changes = self._changes_of(process)
        era = time_ns if changes is None else bisect_right(changes, time_ns)
        key = process.fact.id, era, sample.ip, sample.callers
        if not (stack := self._stacks.get(key)):
            frames = self._namer.stack(sample._replace(time_ns=time_ns), process)
            stack = Stack(frames, bool(truncation_of(sample, self._kinds)[0]), self)
            if changes is not None:
                self._stacks[key] = stack
        return stack

    def _changes_of(self, process: Process) -> list[int] | None:
        """Lists when a process's addresses may change their names. With a JIT, that is any time."""
        if (id := process.fact.id) not in self._code_changes:
            times = {*process.changes(of_code=True), *self._namer.write_times}
            self._code_changes[id] = None if self._namer.has_jit_symbols(process) else sorted(times)
        return self._code_changes[id]

    def rows_of(self, frames: list[NamedFrame]) -> list[FrameRow]:
        shown = shown_frames(frames, self._kernel_access, self._kinds)
        return frame_rows(shown, self._kernel_access, self._lines, runtime_lines=True)


def rows_of(maker: Maker | None) -> list[FrameRow] | None:
    return maker.stack.rows if maker else None
