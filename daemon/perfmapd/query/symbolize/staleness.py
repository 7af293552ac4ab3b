"""How long a JIT's name can be believed, where its code may have been replaced with nothing said.

A name ends where the recorder found its code overwritten. In three cases it needs proof, and holds
only for as long as the recorder found its code intact:

- a buffered jitdump may be holding back a newer record;
- with no unmap probe, new memory may be taken for old;
- a JVM's perf map is a snapshot, so no later line will end a name.

A line that was written late is backdated only as far as the recorder saw its code unchanged.
"""

from collections.abc import Iterator
from weakref import WeakKeyDictionary

from perfmapd.model.allocations import Allocation
from perfmapd.model.mapping import FOREVER
from perfmapd.model.symbols.jit_symbols import (
    COPYING_NS,
    DUMPS,
    MIN_TELLING_SIZE,
    NEAR_NS,
    OVERWRITTEN,
    PERF_MAP,
    REWRITTEN_MAP,
    STILL,
    JitSymbol,
    JitSymbolTable,
)
from perfmapd.query.symbolize.remappings import Remappings
from perfmapd.store.recording import Recording
from perfmapd.store.segment import Segment
from perfmapd.times import SECOND

_NOTICING_NS = 2 * SECOND  # /proc is normally reread well within this

# By segment and space, since each segment of a query looks back on the same ones.
_remappings: WeakKeyDictionary[Recording, dict[tuple[int, int], Remappings]] = WeakKeyDictionary()


def _is_borne_out(function: JitSymbol, remapped_ns: int, intact_ns: int) -> bool:
    """Says whether a check after a remapping found the code that had been there before it."""
    # A perf map has no code, so what the recorder compares with is a copy made a moment later.
    copied_ns = function.seen_ns + (0 if function.source in DUMPS else COPYING_NS)
    return function.size >= MIN_TELLING_SIZE and copied_ns < remapped_ns <= intact_ns


def _since(function: JitSymbol, checks: list[JitSymbol]) -> list[JitSymbol]:
    """Lists the changes that were found after a function was named."""
    return [c for c in checks if c.since_ns >= function.seen_ns and c.source != STILL]


def is_line(function: JitSymbol) -> bool:
    """Says whether it is from a perf map that was read while its process was recorded."""
    return function.source in (PERF_MAP, REWRITTEN_MAP)


def earliest_ns(line: JitSymbol, checks: list[JitSymbol], unproven_ns: int) -> int:
    """Gives the time from which a line holds, in memory that can be written to."""
    own = (c.since_ns for c in checks if c.source == STILL and c.seen_ns == line.seen_ns)
    return max(own, default=unproven_ns)


class Staleness:
    """Judges the JIT symbols of one address space, in one segment.

    `own` are the symbol tables of the programs that use it.
    """

    def __init__(
        self, recording: Recording, segment: Segment, space: int, own: list[JitSymbolTable]
    ) -> None:
        self._recording, self._segment, self._space = recording, segment, space
        self._infers_unmaps = segment.summary.setup.unmap_source == "procfs"
        self._flushed_ns = min((symbol_table.flushed_ns for symbol_table in own), default=FOREVER)
        self._checked_ns = max((symbol_table.checked_ns for symbol_table in own), default=0)
        self._begun_ns = min((symbol_table.since_ns for symbol_table in own), default=0)
        self._is_forked = bool(own) and all(symbol_table.parent for symbol_table in own)

    @property
    def needs_proof(self) -> bool:
        """Says whether a name may be stale though no check has found its code changed."""
        return self._infers_unmaps or self._flushed_ns != FOREVER

    @property
    def known_until_ns(self) -> int:
        """Gives the last time at which a buffered jitdump's names can be believed."""
        return max(self._flushed_ns, self._checked_ns)

    def trusted(
        self,
        function: JitSymbol,
        address: int,
        allocation: Allocation,
        checks: list[JitSymbol],
    ) -> range:
        """Returns the times at which the function's name can be believed, at an address."""
        own = _since(function, checks)
        is_inherited = self._is_forked and function.seen_ns <= self._begun_ns
        intact_ns = 0 if is_inherited else own[0].since_ns if own else self._checked_ns
        # If the memory had gone by the check, that was of some other memory.
        ends = [
            a.since_ns for a in own if a.source == OVERWRITTEN and a.seen_ns < allocation.until_ns
        ]
        if function.source in DUMPS and self._flushed_ns != FOREVER:
            ends.append(max(self._flushed_ns, intact_ns))
        first_ns = 0
        if self._infers_unmaps:
            from_ns = min(function.since_ns, self._segment.summary.started_ns)
            times = [t for r in self._remappings_since(from_ns) for t in r.at(address)]
            first_ns = max((t for t in times if t <= function.seen_ns), default=0)
            ends += (
                t
                for t in times
                if t > function.seen_ns and not _is_borne_out(function, t, intact_ns)
            )
            if own and (is_inherited or self._may_have_been_moved_over(own[0], allocation)):
                ends.append(own[0].since_ns)
        return range(first_ns, min(ends) + 1 if ends else FOREVER)

    def of_snapshot(
        self, line: JitSymbol, lines: list[JitSymbol], checks: list[JitSymbol]
    ) -> range:
        """Returns when a snapshot's line is known to hold. `lines` has them all, in order."""
        since_ns = until_ns = line.seen_ns
        # One that was there before the recorder may have been stale before its code was copied.
        if line.source == REWRITTEN_MAP or line.seen_ns - line.since_ns < NEAR_NS:
            since_ns, changes = earliest_ns(line, checks, line.seen_ns), _since(line, checks)
            until_ns = changes[0].since_ns if changes else self._checked_ns
        later = next((other for other in lines if other.seen_ns > line.seen_ns), None)
        if later and (later.start, later.size, later.name) == (line.start, line.size, line.name):
            until_ns = later.seen_ns
        return range(since_ns, max(until_ns, line.seen_ns) + 1)

    def _may_have_been_moved_over(self, altered: JitSymbol, allocation: Allocation) -> bool:
        """Says whether other code vanished as this changed, while its own memory seemed to stay."""
        if allocation.until_ns <= altered.seen_ns:
            return False
        until_ns = min(altered.seen_ns + _NOTICING_NS, allocation.until_ns)
        return any(
            altered.since_ns < time_ns < until_ns
            for remappings in self._remappings_since(altered.since_ns)
            for time_ns in remappings.vanishings
        )

    def _remappings_since(self, time_ns: int) -> Iterator[Remappings]:
        """Yields those of this segment, and of the run's earlier ones back to a time."""
        known = _remappings.setdefault(self._recording, {})
        segment: Segment | None = self._segment
        while segment:
            if (key := (segment.number, self._space)) not in known:
                known[key] = Remappings(segment, self._space)
            yield known[key]
            if segment is not self._segment:
                segment.close()
            if segment.summary.started_ns <= time_ns:
                return
            segment = self._recording.preceding(segment)
