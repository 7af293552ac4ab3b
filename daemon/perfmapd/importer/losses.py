"""Counts what perf lost, and finds the times at which map events may be among it.

The kernel writes PERF_RECORD_LOST when a ring next has room and something to put in it, so the loss
began after that ring's previous record. Samples with a CPU say which record that is. Without them
a file does not say which ring a record came from, and the earliest likely one is taken.
"""

from collections import deque
from dataclasses import dataclass
from itertools import pairwise

from perfmapd.importer.attrs import Attr
from perfmapd.model.mapping import FOREVER

Span = tuple[int, int]  # the first and last time
_MAX_SPANS = 64  # since each costs every lookup of a name
_MAX_COUNT = 2**62
_UNUSUAL = 1.5  # times the mean
_NEARLY_LARGEST = 0.75


@dataclass(slots=True)
class _Round:
    """The samples of one pass that perf made over its rings, one ring after another."""

    size: int = 0  # in bytes
    _latest_ns: int = 0
    _earliest_turn_ns: int = FOREVER  # after which time went back, as it does at the next ring
    _steps: int = 0
    _stepped_ns: int = 0
    _longest_step: Span = (0, 0)

    def add(self, time_ns: int, size: int) -> None:
        if (step_ns := time_ns - self._latest_ns) < 0:
            self._earliest_turn_ns = min(self._earliest_turn_ns, self._latest_ns)
        elif self.size:
            self._steps += 1
            self._stepped_ns += step_ns
            if step_ns > self._longest_step[1] - self._longest_step[0]:
                self._longest_step = self._latest_ns, time_ns
        self.size += size
        self._latest_ns = time_ns

    @property
    def earliest_end_ns(self) -> int:
        """Gives the earliest time at which any ring's records end.

        If a thread moved to the next ring, only a pause shows that.
        """
        since_ns, until_ns = self._longest_step
        is_pause = (until_ns - since_ns) * self._steps > _UNUSUAL * self._stepped_ns
        return min(self._earliest_turn_ns, since_ns if is_pause else FOREVER, self._latest_ns)


class _Rounds:
    """Finds when a ring may have filled: just now, or in a round that was unusually large."""

    def __init__(self) -> None:
        self.present = self._previous = _Round()
        self._large: deque[_Round] = deque()
        self._count = self._total_size = self._largest_size = 0

    def end_round(self) -> None:
        if size := self.present.size:
            self._large.append(self.present)
            self._count += 1
            self._total_size += size
            self._largest_size = max(self._largest_size, size)
            self._previous, self.present = self.present, _Round()

    def filled_ns(self) -> int:
        mean_size = self._total_size / max(self._count, 1)
        min_size = max(_NEARLY_LARGEST * self._largest_size, _UNUSUAL * mean_size)
        while self._large and self._large[0].size < min_size:
            self._large.popleft()
        suspects = [self.present, self._previous, self._large[0] if self._large else self.present]
        return min((round.earliest_end_ns for round in suspects if round.size), default=0)


class Losses:
    """Adds up perf's records of loss. It must be given the records in the order of the file."""

    def __init__(self) -> None:
        self._rounds = _Rounds()
        self._latest_on_cpu: dict[int, int] = {}
        self._latest_loss: dict[int, int] = {}  # by the id of the event that told of it
        self._spans: list[Span] = []
        self._told_in_rings = self._dropped = 0
        # What perf 6.1 and later add at the end, for each event.
        self._told_of_samples = self._told_of_maps = 0
        self._may_be_of_maps = False

    def on_sample(self, time_ns: int, cpu: int | None, size: int) -> None:
        self._rounds.present.add(time_ns, size)
        if cpu is not None:
            self._latest_on_cpu[cpu] = time_ns

    def end_round(self) -> None:
        self._rounds.end_round()

    def on_lost(self, count: int, id: int, cpu: int | None, time_ns: int) -> None:
        since_ns = self._rounds.filled_ns() if cpu is None else self._latest_on_cpu.get(cpu, 0)
        since_ns = max(since_ns, self._latest_loss.get(id, 0))
        self._spans.append((min(since_ns + 1, time_ns), time_ns))
        self._latest_loss[id] = time_ns
        self._told_in_rings += count

    def on_dropped(self, count: int) -> None:
        """Counts samples that a PMU lost before they reached a ring."""
        self._dropped += count

    def on_total(self, count: int, event: Attr | None) -> None:
        if event and event.is_dummy:
            self._told_of_maps += count
        else:
            self._told_of_samples += count
        self._may_be_of_maps |= bool(count) and (not event or event.tracks_maps)

    def counts(self) -> dict[str, int]:
        samples = max(self._told_in_rings - self._told_of_maps, self._told_of_samples)
        counts = {"sample_ring": samples, "map_ring": self._told_of_maps, "dropped": self._dropped}
        return {cause: min(count, _MAX_COUNT) for cause, count in counts.items()}

    def lost_spans(self) -> list[Span]:
        """Lists the times at which map events may have been lost, in order."""
        told_at_end = self._told_of_samples + self._told_of_maps
        if told_at_end >= self._told_in_rings and not self._may_be_of_maps:
            return []
        spans = list(self._spans)
        if told_at_end > self._told_in_rings:  # some ring was never written to again
            since_ns = min([self._rounds.filled_ns(), *self._latest_on_cpu.values()])
            spans.append((since_ns + 1, FOREVER))
        return _joined(spans)


def _joined(spans: list[Span]) -> list[Span]:
    """Joins those that overlap, and then the nearest, until there are few."""
    spans = sorted(spans)
    distances = sorted((b[0] - a[1] for a, b in pairwise(spans)), reverse=True)
    nearest_ns = max(distances[_MAX_SPANS - 1], 0) if len(spans) > _MAX_SPANS else 0
    joined: list[Span] = []
    for since_ns, until_ns in spans:
        if joined and since_ns - joined[-1][1] <= nearest_ns:
            joined[-1] = joined[-1][0], max(until_ns, joined[-1][1])
        else:
            joined.append((since_ns, until_ns))
    return joined
