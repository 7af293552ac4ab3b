"""Finds the address space that a pid had at a TIME."""

from time import monotonic_ns
from typing import NamedTuple

from perfmapd.errors import PerfmapdError
from perfmapd.model.facts import MmBinding
from perfmapd.model.mapping import FOREVER
from perfmapd.query.access import Access, not_recorded
from perfmapd.query.context import Context
from perfmapd.query.gaps import HISTORY_EXPIRED
from perfmapd.query.moments import stretches
from perfmapd.query.processes import Process, Processes
from perfmapd.query.timeline import Timeline
from perfmapd.store.segment import Segment
from perfmapd.times import SECOND, format_duration

_USUAL_LAG_NS = 3 * SECOND  # of the index behind a recorder that nobody has asked


class Instant(NamedTuple):
    """A process's address space at one time."""

    segment: Segment
    process: Process
    timeline: Timeline
    time_ns: int
    is_stale: bool = False  # a later time was meant, which the recorder has yet to store
    horizon_ns: int = 0  # the viewer may see nothing earlier

    @property
    def is_exact(self) -> bool:
        is_probed = self.segment.summary.setup.unmap_source == "bcc"
        return is_probed and not self.is_stale and self.timeline.is_exact(self.time_ns)


class _UnwatchedError(PerfmapdError):
    """The pid was not being recorded then. An ordinary user gets `not_recorded` instead."""


class EndedError(PerfmapdError):
    """The process had exited, or had left the recording, by the time that was asked about."""

    def __init__(self, pid: int, since_ns: int, has_exited: bool) -> None:
        self.how = f"had {'exited' if has_exited else 'left the recording'}"
        self.has_exited, self.since = has_exited, format_duration(since_ns)
        super().__init__(str(_not_watched(pid, f"{self.how} {self.since} before")))


def find_instant(context: Context, pid: int, at: str | None) -> Instant:
    """Finds a pid's space at a TIME or, with none, now or at its last recorded moment."""
    try:
        segment, process, time_ns = _last(context, pid) if at is None else _at(context, pid, at)
    except _UnwatchedError:
        if context.viewer.user:
            raise not_recorded(context, pid) from None
        raise
    tracked_ns, is_stale = segment.summary.tracked_ns, False
    if time_ns >= tracked_ns and context.is_recording and segment is context.latest:
        is_stale = _is_behind(context, None if at is None else time_ns)
        time_ns = tracked_ns if at else time_ns
    horizon_ns = 0
    if context.viewer.user:
        horizon_ns, time_ns = _permitted(context, segment, process, time_ns, at is None)
        if at is None and time_ns < segment.summary.started_ns:
            return find_instant(context, pid, f"mono:{time_ns}")
    if (mm_binding := process.mm_binding_at(time_ns)) is None:
        if not (ends := [t.until_ns for t in process.mm_bindings if t.until_ns <= time_ns]):
            raise _not_watched(pid, "was not being recorded at")
        raise EndedError(pid, time_ns - max(ends), max(ends) >= (process.fact.ended_ns or FOREVER))
    timeline = process.timeline(mm_binding, False, time_ns, time_ns)
    if timeline.has_expired:
        context.notes.append(f"pid {pid}'s {HISTORY_EXPIRED}")
    return Instant(segment, process, timeline, time_ns, is_stale, horizon_ns)


def _permitted(
    context: Context, segment: Segment, process: Process, time_ns: int, is_last: bool
) -> tuple[int, int]:
    """Gives since when the viewer has been able to see it, and the time at which to answer."""
    access, id = Access(context, segment), process.fact.id
    meant_ns = min(time_ns, process.fact.ended_ns or FOREVER)
    seen_ns = access.last_by(id, meant_ns)
    if seen_ns is None or not (is_last or seen_ns >= min(meant_ns, context.asked_ns or FOREVER)):
        raise not_recorded(context, process.fact.pid)
    if meant_ns - seen_ns > SECOND:
        context.notes.append(f"this holds up to mono:{seen_ns}, when it was last seen to be yours")
    return access.horizon(id, seen_ns), time_ns if seen_ns == meant_ns else seen_ns


def _is_behind(context: Context, meant_ns: int | None) -> bool:
    """Says whether a running recorder has yet to store a time or, given none, the present."""
    tracked_ns = context.latest.summary.tracked_ns
    if context.asked_ns:  # then it has added a note of its own
        return min(meant_ns or FOREVER, context.asked_ns) > tracked_ns
    if is_behind := (meant_ns or monotonic_ns() - _USUAL_LAG_NS) > tracked_ns:
        context.notes.append(f"the recorder is behind; this holds up to mono:{tracked_ns}")
    return is_behind


def _last(context: Context, pid: int) -> tuple[Segment, Process, int]:
    """Finds the pid's latest process, with its segment and its last recorded moment."""
    for segment in context.recording.newest_first():
        if holders := Processes(segment).holders(pid):
            process = holders[-1]
            if process.fact.ended_ns:
                context.notes.append(f"pid {pid} has ended; this is as of its last moment")
            mm_binding = process.mm_bindings[-1]
            time_ns = min(mm_binding.until_ns - 1, segment.summary.tracked_ns)
            return segment, process, max(time_ns, mm_binding.since_ns)
        segment.close()
    raise not_recorded(context, pid)


def _at(context: Context, pid: int, at: str) -> tuple[Segment, Process, int]:
    """Finds the process that had the pid at a TIME, with its segment and that time by its clock."""
    moment = context.moment(at)
    begun = [
        (s, ns)
        for s in context.segments
        if (ns := moment.within(s.summary)) >= s.summary.started_ns
    ]
    if not begun:
        if context.segments[0].summary.earlier_samples:
            raise _not_watched(pid, "is not in what is left: retention has dropped")
        raise _not_watched(pid, "was not yet being recorded at")
    # After the clock has been set back, a later segment may begin sooner.
    holding = [
        (s, ns)
        for s, _ in begun
        for ns, _ in stretches(s.summary, moment, moment)
        if s.summary.started_ns <= ns <= s.summary.tracked_ns
    ]
    segment, time_ns = (holding or begun)[-1]
    summary = segment.summary
    may_follow = segment is context.latest and context.is_recording
    lag_ns = 2 * SECOND if context.asked_ns else _USUAL_LAG_NS
    if (beyond_ns := time_ns - summary.tracked_ns) > (lag_ns if may_follow else 0):
        raise _not_watched(pid, f"was last recorded {format_duration(beyond_ns)} or more before")
    if (process := Processes(segment).at(pid, time_ns)) is None:
        raise _not_watched(pid, "was not being recorded at")
    return segment, process, time_ns


def _not_watched(pid: int, what: str) -> PerfmapdError:
    return _UnwatchedError(
        f"pid {pid} {what} that time.\n"
        "`perfmapctl ps` shows when it lived. Without --at you get its last recorded moment."
    )


def seen_instant(
    segment: Segment, access: Access, process: Process, binding: MmBinding, time_ns: int
) -> Instant:
    """Gives a process's space at a time at which the viewer may see it."""
    timeline = process.timeline(binding, False, time_ns, time_ns)
    horizon_ns = access.horizon(process.fact.id, time_ns)
    return Instant(segment, process, timeline, time_ns, horizon_ns=horizon_ns)
