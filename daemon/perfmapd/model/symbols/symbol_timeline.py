"""What one byte of memory was called over time, from the JIT symbols that cover it."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

from perfmapd.model.mapping import SHARED, WRITE, Lifetime
from perfmapd.model.symbols.jit_symbols import (
    IMAGES,
    IMPORTED_DUMP,
    IMPORTED_MAP,
    JITDUMP,
    PERF_MAP,
    REWRITTEN_MAP,
    WAKE_NS,
    JitSymbol,
)

_TWIN_NS = 5_000_000
_FORKING_NS = 40_000  # a parent cannot write sooner than this after its fork
_INHERITABLE_NS = 100_000_000


class LookupResult(NamedTuple):
    """The JIT symbol that names a byte at some time, or why none does."""

    jit_symbol: JitSymbol | None  # that names it
    is_backdated: bool = False
    is_contended: bool = False
    is_arriving: bool = False  # it is the first, and may or may not have been made by then
    is_stale: bool = False  # other code may have taken the place of what was named


SILENT, CONTENDED = LookupResult(None), LookupResult(None, is_contended=True)
STALE = LookupResult(None, is_contended=True, is_stale=True)


def _meaning(jit_symbol: JitSymbol) -> object:
    return jit_symbol.name, jit_symbol.detail if jit_symbol.source in IMAGES else None


class SymbolTimeline:
    """The JIT symbols of one byte of one allocation, searchable by time."""

    def __init__(self, jit_symbols: list[JitSymbol]) -> None:
        """Sorts the symbols by time.

        Of those seen at one moment, the later in the list came later.
        """
        self.jit_symbols = sorted(jit_symbols, key=lambda known: known.seen_ns)
        self._seen = [known.seen_ns for known in self.jit_symbols]
        sinces = (known.since_ns for known in reversed(self.jit_symbols))
        self._earliest = list(accumulate(sinces, min))[::-1]  # of each and all that follow it

    def changes(self) -> Iterator[int]:
        for known in self.jit_symbols:
            yield from (known.since_ns, known.seen_ns)

    def at(self, time_ns: int) -> LookupResult:
        if not self.jit_symbols:
            return SILENT
        count = bisect_right(self._seen, time_ns)
        chosen = self.jit_symbols[max(count - 1, 0)]
        if not count and chosen.source == JITDUMP:
            return SILENT  # it says exactly when its code began
        # Any that may have been made by now contends. So does one seen along with a late first.
        horizon_ns = time_ns if count else chosen.seen_ns
        for index in range(count, bisect_right(self._earliest, horizon_ns)):
            other = self.jit_symbols[index]
            if other.since_ns <= horizon_ns and _meaning(other) != _meaning(chosen):
                return CONTENDED
        if chosen.name is None:
            return CONTENDED if chosen.since_ns < chosen.seen_ns else SILENT
        is_backdated = time_ns < chosen.since_ns or chosen.source in (IMPORTED_MAP, IMPORTED_DUMP)
        return LookupResult(chosen, is_backdated, is_arriving=not count and not is_backdated)

    def of_image_at(self, time_ns: int, life: Lifetime) -> LookupResult:
        """Looks up an ELF image.

        Images are found by reading memory, which tells only of the mapping that was there at the
        time.
        """
        if (index := bisect_left(self._seen, life.mapping.reported_ns)) == len(self._seen):
            return SILENT
        if not life.mapping.perms & (WRITE | SHARED) and self._seen[index] < life.died_ns:
            # It cannot have changed, so the look holds for the whole life of the mapping.
            for known in self.jit_symbols[index : bisect_left(self._seen, life.died_ns)]:
                if known.name is not None:
                    return LookupResult(known)
        return self.at(time_ns)


def without_twins(jit_symbols: list[JitSymbol]) -> list[JitSymbol]:
    """Drops each perf map line that a jitdump repeats, since the jitdump is more exact."""
    dumped = sorted(
        (known.start, known.seen_ns) for known in jit_symbols if known.source == JITDUMP
    )

    def has_twin(line: JitSymbol) -> bool:
        index = bisect_left(dumped, (line.start, line.since_ns - _TWIN_NS))
        return index < len(dumped) and dumped[index] <= (line.start, line.seen_ns + _TWIN_NS)

    lines = (PERF_MAP, REWRITTEN_MAP)
    return [known for known in jit_symbols if known.source not in lines or not has_twin(known)]


def as_snapshots(jit_symbols: list[JitSymbol]) -> list[JitSymbol]:
    """Widens the intervals of a map that is rewritten whole on request.

    A change there may have come at any time since the last writing.
    """
    return jit_symbols[:1] + [
        known._replace(since_ns=min(known.since_ns, earlier.seen_ns))
        if known.source == REWRITTEN_MAP
        else known
        for earlier, known in pairwise(jit_symbols)
    ]


def inherited(jit_symbols: list[JitSymbol], fork_ns: int) -> list[JitSymbol]:
    """Gives the symbols that a child has from its parent.

    From the fork on, each puts code in its own copy.
    """
    taken = [known for known in jit_symbols if known.seen_ns <= fork_ns]
    for known in jit_symbols:
        woken_ns, late_ns = known.since_ns + WAKE_NS, known.seen_ns - fork_ns
        if late_ns > 0 and woken_ns <= fork_ns + _FORKING_NS:
            is_agreed = all(_meaning(earlier) == _meaning(known) for earlier in taken[-1:])
            is_before = woken_ns < fork_ns and late_ns < WAKE_NS
            name = known.name if is_before or (is_agreed and late_ns < _INHERITABLE_NS) else None
            taken.append(known._replace(seen_ns=fork_ns, name=name))
    return taken
