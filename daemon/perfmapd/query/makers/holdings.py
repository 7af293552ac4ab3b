"""Divides a space's memory among the changes that made it.

Memory is made when it is mapped or, if it was only reserved, when it was last made accessible. It
keeps that time through merges, partial unmaps, moves and forks.
"""

from collections.abc import Iterable, Iterator
from heapq import merge
from operator import itemgetter
from typing import NamedTuple

from perfmapd.model.facts import Cause
from perfmapd.model.mapping import ACCESSIBLE, STACK, Mapping
from perfmapd.model.memory import ExtentPlayer
from perfmapd.model.ranges import Ranges
from perfmapd.query.instant import Instant
from perfmapd.query.makers.space_history import SpaceHistory, Stretch

_MADE_ACCESSIBLE, _MOVE, _DATA_SAMPLE = range(3)

# Something that happened to a range: its time and kind, the range, and where a move was from.
_Mark = tuple[int, int, int, int, int]
# Where some memory was: the range, how far it has moved since, and when it was born.
_Place = tuple[int, int, int, int]


class Holding(NamedTuple):
    """A range of memory that one change made."""

    start: int
    end: int
    made_ns: int
    first: int  # with `made_ns`, it tells one mapping call's memory from another's
    is_reserved: bool = False
    is_stack: bool = False  # the main thread's, which grows with no call
    is_opened: bool = False  # it was made accessible after it had been mapped


def _cut(holding: Holding, start: int, end: int) -> Holding:
    return Holding(start, end, *holding[2:])


def _cut_place(place: _Place, start: int, end: int) -> _Place:
    return start, end, place[2], place[3]


def _as_born(instant: Instant, mappings: list[Mapping]) -> Iterator[Holding]:
    """Divides the mappings by when each piece of their memory was first mapped."""
    history, until_ns = instant.segment.history, instant.time_ns
    lineage, untils = history.lineage(instant.timeline.mm_binding.space), []
    for space in lineage:
        untils.append(until_ns)
        until_ns = min(until_ns, space.born_ns)
    player = ExtentPlayer(history.memory(lineage[-1].id))
    for space, until_ns in zip(reversed(lineage), reversed(untils), strict=True):
        for change in history.changes_in_order(space.id, 0, until_ns):
            if change.time_ns <= until_ns:
                player.play(change)
    for mapping in mappings:
        traits = not mapping.perms & ACCESSIBLE, mapping.backing is STACK
        at = mapping.start
        for start, end, born_ns, first, *_ in player.parts(mapping.start, mapping.end):
            if at < start:
                yield Holding(at, start, 0, at, *traits)
            yield Holding(start, at := end, born_ns, first, *traits)
        if at < mapping.end:  # its history has expired
            yield Holding(at, mapping.end, 0, at, *traits)


def _changes(stretch: Stretch) -> Iterator[_Mark]:
    """Yields the marks of a stretch's moves, and of what it made accessible, newest first."""
    history = stretch.segment.history
    for batch in reversed(history.batches(stretch.space.id, 0, stretch.until_ns)):
        for change in reversed(history.openings_and_moves(batch)):
            if change.time_ns <= stretch.until_ns:
                kind = _MADE_ACCESSIBLE if change.is_opening else _MOVE
                yield change.time_ns, kind, change.start, change.end, change.other


def _data_samples(stretch: Stretch) -> list[_Mark]:
    """Lists a mark for the page of each of a stretch's data samples, newest first."""
    segment, space, since_ns, until_ns = stretch
    users: dict[int, tuple[int, int]] = {
        pid: (max(since_ns, binding.since_ns), min(until_ns, binding.until_ns))
        for pid, binding in segment.mm_users(space.id, since_ns, until_ns)
    }
    marks = []
    for block in segment.sample_blocks(since_ns, until_ns):
        for time_ns, address, _, _, _, pid, _, _, page_bits, _, _ in block.data_samples():
            if (times := users.get(pid)) and times[0] <= time_ns <= times[1]:
                size = 1 << page_bits if page_bits else segment.summary.setup.page_size
                marks.append((time_ns, _DATA_SAMPLE, address & -size, (address & -size) + size, 0))
    return sorted(marks, reverse=True)


class Holdings:
    """The memory of a space at an instant, divided by the change that made each piece.

    It starts from when each piece was mapped, and then goes back through the changes since, to find
    where the piece was at each of them.
    """

    def __init__(
        self, space_history: SpaceHistory, instant: Instant, with_data_samples: bool = False
    ) -> None:
        born = list(_as_born(instant, instant.timeline.mappings_at(instant.time_ns)))
        self.inexact_until_ns = 0  # changes may have gone unseen until then
        self._holdings = Ranges.of(born)
        self._touched: Ranges[_Place] = Ranges()
        self._places: Ranges[_Place] = Ranges.of(
            [(own.start, own.end, 0, own.made_ns) for own in born if not own.is_reserved]
        )
        for stretch in space_history.stretches(min((own.made_ns for own in born), default=0)):
            self._note_inexact_intervals(stretch)
            marks: Iterable[_Mark] = _changes(stretch)
            if with_data_samples:
                marks = merge(marks, _data_samples(stretch), key=itemgetter(0), reverse=True)
            for mark in marks:
                self._take(*mark)

    def __iter__(self) -> Iterator[Holding]:
        return iter(self._holdings)

    def touched_bytes(self, holding: Holding) -> int:
        touched = self._touched.within(holding.start, holding.end)
        return sum(min(end, holding.end) - max(start, holding.start) for start, end, *_ in touched)

    def _note_inexact_intervals(self, stretch: Stretch) -> None:
        for interval in stretch.segment.history.inexact_intervals(stretch.space.id):
            is_lossy = interval.cause.is_of_changes and interval.cause is not Cause.EXPIRED
            if is_lossy and interval.since_ns <= stretch.until_ns:
                self.inexact_until_ns = max(
                    self.inexact_until_ns, min(interval.until_ns, stretch.until_ns)
                )

    def _take(self, time_ns: int, kind: int, start: int, end: int, source: int) -> None:
        """Applies the next mark, going back in time, to the memory that was in its range then."""
        places = [
            (max(low, start), min(high, end), shift, born_ns)
            for low, high, shift, born_ns in self._places.within(start, end)
            if born_ns < time_ns
        ]
        if kind == _MOVE:
            self._move_back(places, start - source)
            return
        for low, high, shift, _ in places:
            if kind == _MADE_ACCESSIBLE:
                self._open(low + shift, high + shift, time_ns)
            else:
                touched = low + shift, high + shift, 0, 0
                self._touched.swap(*touched[:2], touched, _cut_place)

    def _move_back(self, places: list[_Place], distance: int) -> None:
        """Undoes a move, so that earlier marks find the memory where it was before."""
        for low, high, _, _ in places:
            self._places.swap(low, high, None, _cut_place)
        for low, high, shift, born_ns in places:
            earlier = low - distance, high - distance, shift + distance, born_ns
            self._places.swap(*earlier[:2], earlier, _cut_place)

    def _open(self, start: int, end: int, time_ns: int) -> None:
        """Dates memory by when it was made accessible, unless a later change has done so."""
        for own in [own for own in self._holdings.within(start, end) if not own.is_opened]:
            low, high = max(own.start, start), min(own.end, end)
            self._holdings.swap(low, high, Holding(low, high, time_ns, 0, is_opened=True), _cut)
