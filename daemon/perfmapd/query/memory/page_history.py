"""Which memory each page of a space held, and when, from one segment's changes."""

from collections.abc import Iterator

from perfmapd.model.allocations import Allocation, allocations_of
from perfmapd.model.changes import BIRTHS, REMOVALS, Change, Kind
from perfmapd.model.mapping import EXECUTE, FOREVER, SMALLEST_PAGE_BITS
from perfmapd.model.memory import Extent
from perfmapd.query.spans import Spans
from perfmapd.store.segment import Segment

_ALLOCATING = BIRTHS | REMOVALS | {Kind.MOVED_IN}


class PageHistory:
    """Works out and caches the allocations of each page, in one segment."""

    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        self._changes: dict[int, Spans[Change]] = {}
        self._held: dict[int, Spans[Extent]] = {}
        self._allocations: dict[tuple[int, int], list[Allocation]] = {}

    def _allocating_changes(self, space: int) -> Iterator[tuple[int, int, Change]]:
        for batch in self.segment.history.batches(space, 0, FOREVER):
            for change in self.segment.history.changes(batch):
                is_to_code = change.kind is Kind.MPROTECT and (change.perms or 0) & EXECUTE
                if is_to_code or change.kind in _ALLOCATING:
                    yield change.start, change.end, change

    def allocations(self, space: int, address: int) -> list[Allocation]:
        """Lists a page's allocations, oldest first. Those before a fork are the parent's."""
        if (key := (space, address >> SMALLEST_PAGE_BITS)) not in self._allocations:
            lineage, until_ns = self.segment.history.lineage(space), FOREVER
            changes: list[Change] = []
            for fact in lineage:
                if fact.id not in self._changes:
                    self._changes[fact.id] = Spans(self._allocating_changes(fact.id))
                covering = self._changes[fact.id].covering(address)
                changes[:0] = (change for change in covering if change.time_ns <= until_ns)
                until_ns = min(until_ns, fact.born_ns)
            if (first := lineage[-1].id) not in self._held:
                self._held[first] = Spans((*e[:2], e) for e in self.segment.history.memory(first))
            held = next(iter(self._held[first].covering(address)), None)
            self._allocations[key] = allocations_of(held, changes, lineage[0].met_ns)
        return self._allocations[key]
