"""Corrects a map from a snapshot of /proc that was read while the process ran."""

from operator import lt
from typing import NamedTuple

from perfmapd.model.changes import Kind
from perfmapd.model.events import Snapshot
from perfmapd.model.mapping import ANONYMOUS, HEAP, STACK, Mapping, new_mapping
from perfmapd.model.ranges import Ranges
from perfmapd.tracker.space import AddressSpace

_LONGEST_LOG = 200_000
_LARGEST_HOLE = 1 << 30  # that is taken to be possible at the top of a heap


class Move(NamedTuple):
    """An mremap of what we believed to be in a range, which may not be what was there."""

    start: int
    end: int
    parts: list[Mapping]
    shift: int


Step = Mapping | tuple[int, int] | Move  # a report, an unmap, or the first half of a move


class SnapshotMerge:
    """Logs the changes made while /proc is read, which the snapshot may or may not show."""

    def __init__(self, is_whole: bool) -> None:
        self.is_whole = is_whole  # it has every change since the space was first seen
        self.is_spoilt = False  # it can close no inexact interval
        self.has_guessed = False  # which memory is the heap
        self.read_since_ns: int | None = None
        self.heap_end = 0  # as the latest brk left it, if there has been one
        self._log: list[Step] = []

    def note(self, step: Step) -> None:
        if len(self._log) < _LONGEST_LOG:
            self._log.append(step)
        else:
            self.is_spoilt = True

    @property
    def has_overflowed(self) -> bool:
        return len(self._log) >= _LONGEST_LOG

    def correct(
        self, space: AddressSpace, snapshot: Snapshot, first_ns: int | None
    ) -> list[Mapping]:
        """Makes the space agree with the snapshot, and returns the mappings that this adds.

        What no event has reported is dated `first_ns`, if it can be.
        """
        truth = self._truth(snapshot.mappings)
        space.unknown_break = (0, 0)
        if heap := [m for m in (*snapshot.mappings, *truth) if m.backing is HEAP]:
            end = self.heap_end or max(mapping.end for mapping in heap)
            space.heap = (snapshot.heap or min(mapping.start for mapping in heap), end)
        space.stack_top = snapshot.stack_top or space.stack_top
        old_ns = first_ns if first_ns and self.is_whole and not self.is_spoilt else space.now
        named = map(space.with_heap_named, truth) if heap else truth
        # What is called the stack and lies below its top has been cut off by a change.
        shown = [
            m._replace(backing=ANONYMOUS) if m.backing is STACK and m.end < space.stack_top else m
            for m in named
        ]
        if space.size or self._log:
            added = _amend(space, shown, snapshot.time_ns, old_ns)
        else:
            space.adopt(added := [new_mapping((*m[:5], old_ns, m[6])) for m in shown])
        if not self.heap_end and (heap or snapshot.heap):
            space.unknown_break = _bounds_of_break(
                snapshot, space.heap[1] if heap else snapshot.heap
            )
            # What was reported during the reading has been named by the guess.
            low, high = space.unknown_break
            changed = (step for step in self._log if not isinstance(step, Move))
            self.has_guessed = any(step[0] < high and step[1] > low for step in changed)
        return added

    def _truth(self, snapshot: list[Mapping]) -> Ranges[Mapping]:
        """Plays the log over the snapshot. Each step sets its range outright, so twice is safe."""
        # /proc may repeat or overlap lines where the map changed between two reads.
        edges = [edge for mapping in snapshot for edge in (mapping[0], mapping[1] - 1)]
        is_tidy = all(map(lt, edges, edges[1:]))
        truth = Ranges.of(snapshot if is_tidy else [])
        steps = self._log if is_tidy else (*snapshot, *self._log)
        for step in steps:
            if isinstance(step, Move):
                # The snapshot should bear our belief out, from before the move or from after.
                before = _shows(truth, step, 0)
                self.is_spoilt |= not (before or _shows(truth, step, step.shift))
            elif step[0] < step[1]:
                mapping = step if isinstance(step, Mapping) else None
                truth.swap(step[0], step[1], mapping, Mapping.cut_to)
        return truth


def _amend(space: AddressSpace, truth: list[Mapping], read_ns: int, old_ns: int) -> list[Mapping]:
    """Makes a space hold just these mappings, and returns those that it lacked."""
    at, added = 0, []
    for mapping in truth:
        space.unmap(at, mapping.start, Kind.MISSING)
        at = mapping.end
        known = next(space.mappings.within(mapping.start, at), None)
        if not (known and known.shows_the_same(mapping)):
            is_unreported = not known and mapping.reported_ns == read_ns
            added.append(mapping._replace(born_ns=old_ns if is_unreported else space.now))
            space.report(added[-1], Kind.FOUND)
    space.unmap(at, 1 << 64, Kind.MISSING)
    return added


def _bounds_of_break(snapshot: Snapshot, guess: int) -> tuple[int, int]:
    """Bounds the break: above the start of the last [heap], and below other anonymous memory."""
    starts = [m.start for m in snapshot.mappings if m.backing is HEAP]
    above = (m.start for m in snapshot.mappings if m.backing is ANONYMOUS and m.start >= guess)
    return max(starts, default=snapshot.heap - 1), min([guess + _LARGEST_HOLE, *above])


def _shows(truth: Ranges[Mapping], move: Move, shift: int) -> bool:
    """Says whether a map has the parts that were moved, at `shift` from where they were."""
    found = truth.parts(move.start + shift, move.end + shift, Mapping.cut_to)
    seen = [
        (m.start - shift, m.end - shift, m.offset, m.perms, m.backing.device_and_inode)
        for m in found
    ]
    return bool(seen) and seen == [(*m[:4], m.backing.device_and_inode) for m in move.parts]
