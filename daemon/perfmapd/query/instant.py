"""Finds the address space that a pid had at a TIME."""

from typing import NamedTuple

from perfmapd.errors import PerfmapdError
from perfmapd.query.context import Context
from perfmapd.query.processes import Process, Processes
from perfmapd.query.timeline import Timeline
from perfmapd.store.segment import Segment
from perfmapd.times import SECOND, spell_duration


class Instant(NamedTuple):
    segment: Segment
    timeline: Timeline
    time_ns: int

    @property
    def is_exact(self) -> bool:
        is_probed = self.segment.summary.setup.unmap_source == "bcc"
        return is_probed and self.timeline.is_exact(self.time_ns)


def find_instant(context: Context, pid: int, at: str | None) -> Instant:
    """With no TIME: now, or the last moment at which the pid was watched."""
    segment, process, time_ns = _last(context, pid) if at is None else _at(context, pid, at)
    if (space := process.space_at(time_ns)) is None:
        ends = [space.died_ns for space in process.spaces if space.died_ns <= time_ns]
        raise _not_watched(pid, f"had ended or left {spell_duration(time_ns - max(ends))} before")
    timeline = process.timeline(space, False, time_ns, time_ns)
    return Instant(segment, timeline, time_ns)


def _last(context: Context, pid: int) -> tuple[Segment, Process, int]:
    for segment in context.recording.newest_first():
        if holders := Processes(segment).holders(pid):
            process = holders[-1]
            if process.fact.ended_ns:
                context.notes.append(f"pid {pid} has ended; this is as of its last moment")
            space = process.spaces[-1]
            time_ns = min(space.died_ns - 1, segment.summary.tracked_ns)
            return segment, process, max(time_ns, space.born_ns)
        segment.close()
    raise PerfmapdError(
        f"pid {pid} is not in this recording.\n`perfmapctl ps` lists those that are."
    )


def _at(context: Context, pid: int, at: str) -> tuple[Segment, Process, int]:
    moment = context.moment(at)
    for segment in context.recording.newest_first():
        summary = segment.summary
        time_ns = moment.within(summary)
        if time_ns >= summary.started_ns:
            break
        segment.close()
    else:
        raise _not_watched(pid, "was not yet being recorded at")
    if (beyond_ns := time_ns - summary.tracked_ns) > 0:
        if segment is not context.latest or not context.is_recording or beyond_ns > 2 * SECOND:
            raise _not_watched(pid, f"was last recorded {spell_duration(beyond_ns)} or more before")
        time_ns = summary.tracked_ns
    if (process := Processes(segment).at(pid, time_ns)) is None:
        raise _not_watched(pid, "was not being recorded at")
    return segment, process, time_ns


def _not_watched(pid: int, what: str) -> PerfmapdError:
    return PerfmapdError(
        f"pid {pid} {what} that time.\n"
        "`perfmapctl ps` shows when it lived. Without --at you get its last recorded moment."
    )
