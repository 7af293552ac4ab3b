"""Finds and names the threads that ended waits."""

from collections.abc import Container
from functools import cached_property

from perfmapd.model.frames import FrameKind
from perfmapd.model.mapping import FOREVER
from perfmapd.native.samples import (
    NO_STACK_IP,
    WAIT,
    WAIT_ESTIMATED,
    WAIT_GOES_ON,
    WAIT_INTERRUPTED,
    Sample,
)
from perfmapd.query.access import KernelAccess
from perfmapd.query.rows.frames import FrameRow
from perfmapd.query.rows.samples import EndingFields, WakerRow
from perfmapd.query.selection import Part
from perfmapd.query.symbolize.frame_rows import (
    stack_rows,
)
from perfmapd.query.symbolize.naming import NamedFrame, Namer


class Wakers:
    """The wakers of one part or, given `times`, only of the waits that ended at those times.

    Call `note` for each wait, then `Namer.resolve_pending`, and then `ending`.
    """

    def __init__(
        self,
        part: Part,
        namer: Namer,
        access: KernelAccess,
        kinds: frozenset[FrameKind],
        lines: bool,
        times: Container[int] | None = None,
    ) -> None:
        self._part, self._namer, self._access = part, namer, access
        self._kinds, self._lines, self._times = kinds, lines, times
        self._noted: dict[Sample, list[NamedFrame]] = {}

    @cached_property
    def _wakers(self) -> dict[tuple[int, int], Sample]:
        blocks = self._part.segment.wait_blocks(self._part.since_ns, self._part.until_ns)
        # A waker is stored at the end of the wait, with the woken thread as its period.
        found = (waker for block in blocks for waker in block.wakers(self._times))
        return {(waker.time_ns, waker.period): waker for waker in found}

    def _waker_of(self, wait: Sample) -> Sample | None:
        if wait.event & (WAIT | WAIT_ESTIMATED | WAIT_GOES_ON | WAIT_INTERRUPTED) != WAIT:
            return None
        return self._wakers.get((wait.time_ns, wait.pid << 32 | wait.tid))

    def note(self, wait: Sample) -> None:
        if (waker := self._waker_of(wait)) and waker.ip != NO_STACK_IP:
            process = self._part.processes.at(waker.pid, waker.time_ns)
            self._noted[waker] = self._namer.stack(waker, process)

    def ending(self, wait: Sample) -> EndingFields:
        if waker := self._waker_of(wait):
            return {"ended_by": "thread", "waker": self._row(waker)}
        return {"ended_by": "interrupt" if wait.event & WAIT_INTERRUPTED else None, "waker": None}

    def rows_of(self, sample: Sample, stack: list[NamedFrame]) -> list[FrameRow]:
        return stack_rows(sample, stack, self._access, self._kinds, self._lines)

    def _row(self, waker: Sample) -> WakerRow | None:
        stack, access = self._noted.pop(waker, None), self._part.access
        process = self._part.processes.at(waker.pid, waker.time_ns)
        if process and not stack and (process.fact.ended_ns or FOREVER) < waker.time_ns:
            process = None  # it only had the pid before one that was not recorded
        if not (access.is_whole or (process and access.allows(process.fact.id, waker.time_ns))):
            return None
        return {
            "pid": waker.pid,
            "tid": waker.tid,
            "comm": process.comm(waker.tid, waker.time_ns) if process else None,
            "stack": self.rows_of(waker, stack) if stack else None,
        }
