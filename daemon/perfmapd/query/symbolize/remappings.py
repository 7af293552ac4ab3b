"""When a space's code may have been replaced, as far as can be told with no unmap probe.

The kernel's report of an mmap looks just like that of an mprotect, or of a merge with a neighbour.
The tracker takes each for the same memory. These are the reports that may have been of new memory.
"""

from functools import cached_property
from itertools import zip_longest

from perfmapd.model.changes import Change, Kind
from perfmapd.model.mapping import EXECUTE, FOREVER, WRITE, Lifetime, Mapping
from perfmapd.query.spans import Spans
from perfmapd.store.segment import Segment


class Remappings:
    """The possible replacements of code in one address space, in one segment."""

    def __init__(self, segment: Segment, space: int) -> None:
        self._segment, self._space = segment, space
        self._is_there = bool(segment.mm_users(space, 0, FOREVER))

    @cached_property
    def _code(self) -> Spans[Lifetime]:
        lives = self._segment.history.lifetimes(self._space, True) if self._is_there else []
        lives.sort(key=lambda life: life.mapping.born_ns)
        return Spans((life.mapping.start, life.mapping.end, life) for life in lives)

    @cached_property
    def _changes(self) -> list[Change]:
        """Lists the changes that brought or took what may be code."""
        return [
            change
            for batch in self._segment.history.batches(self._space, 0, FOREVER)
            for change in self._segment.history.changes(batch)
            if change.kind in (Kind.MMAP, Kind.MISSING)
            and (change.perms is None or change.perms & EXECUTE)
        ]

    @cached_property
    def _births(self) -> set[int]:
        return {change.time_ns for change in self._changes if change.kind is Kind.MMAP}

    @cached_property
    def vanishings(self) -> list[int]:
        """Lists when /proc showed that code had gone. mremap may have put it over other code."""
        return [change.time_ns for change in self._changes if change.kind is Kind.MISSING]

    def at(self, address: int) -> list[int]:
        """Returns the times at which the code at an address may have given way to new memory."""
        lives = self._code.covering(address)
        return [
            life.died_ns
            for life, later in zip_longest(lives, lives[1:])
            if life.died_ns != FOREVER and not (later and self._continues(life, later.mapping))
        ]

    def _continues(self, life: Lifetime, later: Mapping) -> bool:
        if later.born_ns != life.died_ns:  # it was not executable in between
            return False
        # New memory is empty, so it could hold no code unless it were writable.
        if later.reported_ns == life.mapping.reported_ns or not later.perms & WRITE:
            return True
        return later.perms == life.mapping.perms and later.born_ns not in self._births
