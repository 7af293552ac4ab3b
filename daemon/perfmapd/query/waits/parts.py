"""Gives the samples of `off-cpu` and `wall`: waits cut to the window and, for wall, CPU time."""

from collections.abc import Iterator
from heapq import merge

from perfmapd.errors import PerfmapdError, UsageError
from perfmapd.model.units import RUNNING, STATES, WALL
from perfmapd.native.samples import WAIT, WAIT_ESTIMATED, WAIT_STATE, Sample, SampleBlock
from perfmapd.query.context import Context
from perfmapd.query.cpu_time import seconds_per_period
from perfmapd.query.processes import Process
from perfmapd.query.selection import Part, Selection, Thread
from perfmapd.query.waits.notes import notes_on_waits
from perfmapd.times import SECOND

_ThreadKey = tuple[int, int, int]  # a run, a pid and a tid


def state_of(event: int) -> str:
    """Gives the state of a record, which is of a wait or else a sample of a CPU."""
    return STATES[event & WAIT_STATE] if event & WAIT else RUNNING


class _Idleness:
    """Which threads did anything in a window, and which have been left out since they did not."""

    def __init__(self) -> None:
        self.active: set[_ThreadKey] | None = None  # None keeps every thread
        self.left_out: set[_ThreadKey] = set()

    def keeps(self, thread: _ThreadKey) -> bool:
        if self.active is None or thread in self.active:
            return True
        self.left_out.add(thread)
        return False


class WaitPart(Part):
    """What a selection takes of one segment's waits."""

    def __init__(
        self, context: Context, selection: Selection, part: Part, idleness: _Idleness
    ) -> None:
        super().__init__(selection, part.segment, part.access, part.since_ns, part.until_ns)
        self._event, self._states = selection.event or "", selection.states or STATES
        self._idleness, self._cuts = idleness, not selection.uncut
        summary = self.segment.summary
        # The first event whose periods can be turned into time, and the nanoseconds in each.
        clocks = (
            (number, seconds * SECOND)
            for number, event in enumerate(self.events)
            if (seconds := seconds_per_period(context, summary, event))
        )
        self._clock: int | None
        self._clock, self._scale = next(clocks, (None, 1.0))
        if self._event == WALL and self._clock is None:
            context.notes.append(f"time on a CPU is left out: {self.events[0]} does not measure it")

    def event_of(self, number: int) -> str:
        return self._event

    def takes(self, pid: int, tid: int, event: int, time_ns: int) -> tuple[bool, Process | None]:
        if state_of(event) not in self._states or not (event & WAIT or event == self._clock):
            return False, None
        taken, process = super().takes(pid, tid, event, time_ns)
        return taken and self._idleness.keeps((self.segment.summary.run, pid, tid)), process

    def thread(self, pid: int, tid: int, event: int, time_ns: int) -> Thread | None:
        thread = super().thread(pid, tid, event, time_ns)
        is_timed = event & (WAIT | WAIT_ESTIMATED) == WAIT
        return thread._replace(state=state_of(event), is_timed=is_timed) if thread else None

    def wait_blocks(self) -> Iterator[SampleBlock]:
        for block in self.segment.wait_blocks(self.since_ns, self.until_ns):
            block.keep_to(self.since_ns, self.until_ns, cuts=self._cuts)
            yield block

    def cpu_blocks(self) -> Iterator[SampleBlock]:
        for block in super().blocks():
            block.keep_to(self.since_ns, self.until_ns, round(self._scale, 9))
            yield block

    def blocks(self) -> Iterator[SampleBlock]:
        yield from self.wait_blocks()
        if self._event == WALL:
            yield from self.cpu_blocks()

    def samples(self) -> Iterator[tuple[Sample, Process | None]]:
        blocks = [self.wait_blocks()]
        if self._event == WALL:
            blocks.append(self.cpu_blocks())
        return merge(*map(self._samples_in, blocks), key=lambda taken: taken[0].time_ns)


def _parts(context: Context, selection: Selection, idleness: _Idleness) -> Iterator[WaitPart]:
    summaries = []
    for part in selection.parts(context):
        summaries.append(part.segment.summary)
        if part.segment.summary.setup.wait_source:
            yield WaitPart(context, selection, part, idleness)
    if summaries and not any(summary.setup.wait_source for summary in summaries):
        raise PerfmapdError(
            "waits were not recorded then.\n"
            "Record with --off-cpu, or give the service `off_cpu = true`."
        )
    context.notes += notes_on_waits(summaries)


def _active_threads(context: Context, selection: Selection) -> set[_ThreadKey] | None:
    """Gives the threads that did more than sleep, or None if no selected thread did."""
    active: set[_ThreadKey] = set()
    has_selected = False
    for part in _parts(context, selection, _Idleness()):
        run = part.segment.summary.run
        for blocks in (part.wait_blocks(), part.cpu_blocks()):
            for pid, tid, time_ns in (found for b in blocks for found in b.active_threads()):
                active.add((run, pid, tid))
                if not has_selected and part.takes_pid(pid):
                    process = part.processes.at(pid, time_ns)
                    has_selected = part.takes_thread(process, tid, time_ns)
    return active if has_selected else None


def wait_parts(
    context: Context, selection: Selection, hides_idle: bool = False
) -> Iterator[WaitPart]:
    """Yields the parts of a selection. Idle threads are left out of `wall`, unless all are idle."""
    if unknown := set(selection.states or ()).difference(STATES):
        raise UsageError(f"there is no state {min(unknown)!r}.\nChoose from: {', '.join(STATES)}.")
    idleness = _Idleness()
    if (hides_idle or selection.event == WALL) and not selection.idle_threads:
        idleness.active = _active_threads(context, selection)
    yield from _parts(context, selection, idleness)
    if count := len(idleness.left_out):
        threads, are = ("thread", "is") if count == 1 else ("threads", "are")
        context.notes.append(
            f"{count} {threads} that slept throughout {are} left out. --idle-threads shows them, "
            "as for a deadlock"
        )
