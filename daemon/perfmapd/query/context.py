"""What a question is asked of, and what its TIMEs mean there."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, time, timedelta
from functools import cached_property
from time import monotonic_ns
from typing import Any, NamedTuple

from perfmapd.errors import PerfmapdError, UsageError
from perfmapd.maps.mapping import FOREVER
from perfmapd.store.recording import Recording
from perfmapd.store.segment import Segment
from perfmapd.store.summary import Summary
from perfmapd.store.vault import VaultWriter
from perfmapd.symbols.elf import ElfNamer
from perfmapd.times import SECOND, Ago, Mono, parse_time

Row = dict[str, Any]


class Moment(NamedTuple):
    """A time by the wall clock and, if it was given so, by one boot's monotonic clock."""

    wall_ns: int
    boot_id: str | None = None
    mono_ns: int = 0

    def within(self, summary: Summary) -> int:
        """The time by a segment's clock."""
        if summary.setup.boot_id == self.boot_id:
            return self.mono_ns
        return min(max(self.wall_ns - summary.wall_offset_ns, 0), FOREVER - 1)


@dataclass
class Context:
    recording: Recording
    elf: ElfNamer
    live: Summary | None = None  # from the recorder that is answering: its present segment's
    notes: list[str] = field(default_factory=list)  # for the user, beside the answer
    asked_ns: int | None = None  # when that recorder was asked
    vault: VaultWriter | None = None  # a recorder's, to keep the debug files that it comes upon
    is_root: bool = False  # whoever asks

    def take_notes(self) -> list[str]:
        notes = list(dict.fromkeys(self.notes + self.recording.damage))
        self.notes.clear()
        self.recording.damage.clear()
        return notes

    @cached_property
    def latest(self) -> Segment:
        if segment := next(self.recording.newest_first(), None):
            return segment
        raise PerfmapdError(
            "\n".join(
                [
                    f"nothing has been recorded in {self.recording.directory}.",
                    *self.recording.damage,
                    "Record with perfmapd, or name another directory with --state-dir.",
                ]
            )
        )

    @cached_property
    def is_recording(self) -> bool:
        return self.live is not None or self.recording.is_being_written()

    def moment(self, text: str) -> Moment:
        summary = self.latest.summary
        match parse_time(text):
            case Ago(ns):
                if not self.is_recording:
                    self.notes.append(f"{text} counts back from the end of the recording")
                now_ns = monotonic_ns() if self.is_recording else summary.tracked_ns
                return _mono(summary, now_ns - ns)
            case Mono(ns):
                for segment in self.recording.newest_first():
                    if segment.summary.started_ns <= ns <= segment.summary.tracked_ns:
                        return _mono(segment.summary, ns)
                    segment.close()
                return _mono(summary, ns)
            case datetime() as stamp:
                return Moment(_wall_ns(stamp))
            case time() as clock:
                return Moment(self._nearest(clock))

    def _nearest(self, clock: time) -> int:
        """The latest time that the clock showed this while recording, or else the nearest."""
        first, last = next(self.recording.oldest_first()).summary, self.latest.summary
        start, end = first.started_ns + first.wall_offset_ns, last.tracked_ns + last.wall_offset_ns
        last_day = datetime.fromtimestamp(end / SECOND, clock.tzinfo).date()
        times = [_wall_ns(datetime.combine(last_day + timedelta(n), clock)) for n in (1, 0, -1)]
        return min(times, key=lambda ns: max(start - ns, ns - end, 0))

    def window(self, since: str | None, until: str | None) -> Iterator[tuple[Segment, int, int]]:
        """The segments between two TIMEs, oldest first, each with both times by its own clock."""
        first = None if since is None else self.moment(since)
        last = None if until is None else self.moment(until)
        if first and last and first.wall_ns > last.wall_ns:
            raise UsageError(f"--since {since} is later than --until {until}.\nSwap them.")
        found = []
        for segment in self.recording.newest_first():
            summary = segment.summary
            since_ns = max(first.within(summary), 0) if first else 0
            until_ns = last.within(summary) if last else FOREVER
            if self.live and summary.run == self.live.run:
                until_ns = min(until_ns, self.live.tracked_ns)
            # A sample that was published late may lie just before its segment's start.
            if until_ns >= max(summary.started_ns - SECOND, 0):
                found.append((segment, since_ns, until_ns))
            if segment is not self.latest:
                segment.close()
            if since_ns > summary.started_ns:
                break
        for segment, since_ns, until_ns in reversed(found):
            yield segment, since_ns, until_ns
            segment.close()


def _mono(summary: Summary, ns: int) -> Moment:
    return Moment(ns + summary.wall_offset_ns, summary.setup.boot_id, ns)


def _wall_ns(stamp: datetime) -> int:
    return round(stamp.timestamp() * 1e6) * 1000
