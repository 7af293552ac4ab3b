"""What had become of an address by some instant, from the changes up to then."""

from collections.abc import Iterator

from perfmapd.model.changes import REMOVALS, Change, Kind
from perfmapd.model.memory import Origin, trace
from perfmapd.query.instant import Instant
from perfmapd.store.maps.history import ChangeBatch
from perfmapd.times import format_duration

_KEPT_BATCHES = 20
_HOW = {
    Kind.MUNMAP: "",
    Kind.REPLACED: ", to make way for another mapping",
    Kind.MREMAP_SHRANK: " by mremap",
    Kind.BRK_SHRANK: " by brk",
    Kind.SHMDT: " by shmdt",
    Kind.KERNEL_UNMAPPED: " by the kernel",
    Kind.WITHHELD: ", at the fork: it was withheld from the child",
    Kind.MISSING: ", or sooner: that is when /proc no longer showed it",
}


class ReverseLookup:
    """Follows an address back through the changes before an instant."""

    def __init__(self, instant: Instant) -> None:
        self._instant = instant
        self._lineage = instant.segment.history.lineage(instant.timeline.mm_binding.space)
        self._recent: dict[ChangeBatch, list[Change]] = {}

    def _newest_first(self, address: int, until_ns: int) -> Iterator[Change]:
        """Yields the changes that cover an address, and then those where it was moved from."""
        segment = self._instant.segment
        for space in self._lineage:
            for batch in reversed(segment.history.batches(space.id, 0, until_ns)):
                if not batch.may_cover(address):
                    continue
                changes = self._recent.get(batch) or segment.history.changes(batch)
                if len(self._recent) < _KEPT_BATCHES:
                    self._recent[batch] = changes
                for change in reversed(changes):
                    if change.time_ns <= until_ns and change.start <= address < change.end:
                        yield change
                        if change.kind is Kind.MOVED_IN:
                            address += change.other - change.start
            until_ns = min(until_ns, space.born_ns)

    def origin(self, address: int) -> Origin | None:
        segment, first = self._instant.segment, self._lineage[-1].id
        if not (life := self._instant.timeline.holder(address, self._instant.time_ns)):
            return None
        changes = self._newest_first(address, life.mapping.born_ns)
        return trace(address, changes, lambda: segment.history.memory(first))

    def why_unmapped(self, address: int) -> str:
        instant = self._instant
        if instant.timeline.has_expired:
            return "it is not code, and the history of data mappings has expired"
        for change in self._newest_first(address, instant.time_ns):
            if change.time_ns < instant.horizon_ns or change.kind is Kind.MOVED_IN:
                break
            if change.kind in REMOVALS:
                to = address - change.start + change.other
                how = _HOW.get(change.kind, f" by mremap, which moved it to {to:#x}")
                return f"unmapped {format_duration(instant.time_ns - change.time_ns)} earlier{how}"
        since_ns = instant.timeline.mm_binding.since_ns
        if since_ns > instant.horizon_ns and (
            earlier := instant.process.mm_binding_at(since_ns - 1)
        ):
            before = instant.process.timeline(earlier, False, since_ns - 1, since_ns - 1)
            if before.holder(address, since_ns - 1):
                return f"unmapped {format_duration(instant.time_ns - since_ns)} earlier by exec"
        return "nothing was mapped there" if instant.is_exact else "no mapping is known there"
