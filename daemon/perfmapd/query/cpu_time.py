"""Turns periods into CPU time, and measures how long a selection was recorded for."""

from collections.abc import Sequence

from perfmapd.model.units import EventUnit
from perfmapd.query.context import Context
from perfmapd.query.selection import Part
from perfmapd.store.segment import Segment
from perfmapd.store.summary import Summary
from perfmapd.times import SECOND

_MAX_START_NS = SECOND


def seconds_per_period(context: Context, summary: Summary, event: str) -> float | None:
    """Gives the CPU time that a period of 1 stands for in a segment, if that is known."""
    unit = summary.setup.event_units.get(event)
    if unit is EventUnit.NANOSECONDS:
        return 1 / SECOND
    if unit is not EventUnit.CYCLES:
        return None
    cycle_ns = summary.cycle_ns
    if cycle_ns is None:  # it ended before its run had counted enough cycles
        others = (segment.summary for segment in context.segments)
        cycle_ns = next((s.cycle_ns for s in others if s.run == summary.run and s.cycle_ns), None)
    return cycle_ns / SECOND if cycle_ns else None


def scales_of(context: Context, summary: Summary) -> dict[str, float]:
    """Gives `seconds_per_period` of each of a segment's events that has it.

    It is for a timeline or a profile, which has one unit throughout. So a run that was too short to
    time its cycles takes another run's rate.
    """
    scales = {}
    for event, unit in summary.setup.event_units.items():
        if seconds := seconds_per_period(context, summary, event):
            scales[event] = seconds
        elif unit is EventUnit.CYCLES:
            rates = (segment.summary.cycle_ns for segment in context.segments)
            if cycle_ns := next(filter(None, rates), None):
                scales[event] = cycle_ns / SECOND
    return scales


class CpuTime:
    """Adds up one event's periods, and the CPU time that they stand for."""

    def __init__(self) -> None:
        self.period = 0
        self.seconds: float | None = 0.0  # None if that of any period is not known

    def add(self, period: int, seconds_each: float | None) -> None:
        self.period += period
        if self.seconds is None or seconds_each is None:
            self.seconds = None
        else:
            self.seconds += period * seconds_each

    def share_of(self, period: int) -> float:
        return period / (self.period or 1)

    def seconds_of(self, period: int) -> float | None:
        """Converts a period at the mean clock rate, so seconds and shares are in proportion."""
        return None if self.seconds is None else self.seconds * self.share_of(period)


class Coverage:
    """The time during which the parts of a selection were being recorded, without the gaps."""

    def __init__(self) -> None:
        self._elapsed_ns = 0
        self._segments: list[Segment] = []
        self._is_uncut = True

    def add(self, part: Part) -> None:
        summary = part.segment.whole_summary()
        since_ns, until_ns = _sampled_span(part.segment, summary)
        self._elapsed_ns += max(min(part.until_ns, until_ns) - max(part.since_ns, since_ns), 0)
        self._is_uncut &= part.since_ns <= summary.started_ns and part.until_ns >= summary.ended_ns
        self._segments.append(part.segment)

    @property
    def seconds(self) -> float:
        return self._elapsed_ns / SECOND

    def cores(self, cpu_seconds: float | None) -> float | None:
        return None if cpu_seconds is None or not self._elapsed_ns else cpu_seconds / self.seconds

    @property
    def is_whole_job(self) -> bool:
        """Says whether it is all of one run, which lasted until its command or processes ended."""
        return (
            self._is_uncut
            and _is_one_run(self._segments)
            and self._segments[-1].summary.is_whole_job
        )


def _sampled_span(segment: Segment, summary: Summary) -> tuple[int, int]:
    """Gives the first and last time at which a segment's targets were being sampled.

    A run takes a moment to attach to its first process, and to notice that its last has ended.
    Those moments are left out. But a cgroup may have been watched for long while it was empty.
    """
    since_ns, until_ns = summary.started_ns, summary.ended_ns
    is_first, is_last = segment.number == summary.run, summary.is_whole_job
    if processes := segment.processes() if is_first or is_last else []:
        seen_ns = min(fact.seen_ns for fact in processes)
        if is_first and (not summary.setup.cgroup or seen_ns - since_ns < _MAX_START_NS):
            since_ns = max(since_ns, seen_ns)
        if is_last:
            until_ns = min(until_ns, max(fact.ended_ns or until_ns for fact in processes))
    return since_ns, until_ns


def _is_one_run(segments: Sequence[Segment]) -> bool:
    """Says whether they are a run's first segments, with none missing."""
    runs = {segment.summary.run for segment in segments}
    return len(runs) == 1 and segments[-1].number - runs.pop() + 1 == len(segments)
