"""What had become of an address by some instant, from the changes up to then."""

from collections.abc import Container, Iterator

from perfmapd.model.changes import Change, Kind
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


def how_removed(removal: Change, address: int) -> str:
    """Gives the words that follow "unmapped", if it was not by a plain munmap."""
    to = address - removal.start + removal.other
    return _HOW.get(removal.kind, f" by mremap, which moved it to {to:#x}")


class ReverseLookup:
    """Follows an address back through the changes before an instant."""

    def __init__(self, instant: Instant) -> None:
        self._instant = instant
        self._lineage = instant.segment.history.lineage(instant.timeline.mm_binding.space)
        self._recent: dict[ChangeBatch, list[Change]] = {}
        self._origins: dict[int, Origin | None] = {}

    def _newest_first(
        self, address: int, until_ns: int, follows_moves: bool = True
    ) -> Iterator[Change]:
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
                        if follows_moves and change.kind is Kind.MOVED_IN:
                            address += change.other - change.start
            until_ns = min(until_ns, space.born_ns)

    def origin(self, address: int) -> Origin | None:
        if address not in self._origins:
            life = self._instant.timeline.holder(address, self._instant.time_ns)
            self._origins[address] = self.origin_at(address, life.mapping.born_ns) if life else None
        return self._origins[address]

    def origin_at(self, address: int, time_ns: int) -> Origin | None:
        """Finds the origin of an address that was mapped at this earlier time."""
        history, first = self._instant.segment.history, self._lineage[-1].id
        return trace(address, self._newest_first(address, time_ns), lambda: history.memory(first))

    def latest(self, address: int, kinds: Container[Kind]) -> Change | None:
        """Finds the latest change of these kinds to an address, whatever was there then."""
        for change in self._newest_first(address, self._instant.time_ns, follows_moves=False):
            if change.time_ns < self._instant.horizon_ns:
                break
            if change.kind in kinds:
                return change
        return None

    def why_unmapped(self, address: int, removal: Change | None) -> str:
        """Explains an address that is not mapped, given the latest of its REMOVALS."""
        instant = self._instant
        if instant.timeline.has_expired:
            return "it is not code, and the history of data mappings has expired"
        if removal:
            earlier = format_duration(instant.time_ns - removal.time_ns)
            return f"unmapped {earlier} earlier{how_removed(removal, address)}"
        since_ns = instant.timeline.mm_binding.since_ns
        if since_ns > instant.horizon_ns and (
            before_exec := instant.process.mm_binding_at(since_ns - 1)
        ):
            before = instant.process.timeline(before_exec, False, since_ns - 1, since_ns - 1)
            if before.holder(address, since_ns - 1):
                return f"unmapped {format_duration(instant.time_ns - since_ns)} earlier by exec"
        return "nothing was mapped there" if instant.is_exact else "no mapping is known there"
