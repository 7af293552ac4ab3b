"""Finds the JIT symbols of the memory at an address, following it through moves and forks."""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from perfmapd.model.allocations import Allocation, bind, candidates, index_at
from perfmapd.model.facts import MmBinding
from perfmapd.model.mapping import FOREVER, SHARED, WRITE, Lifetime
from perfmapd.model.symbols import symbol_timeline
from perfmapd.model.symbols.jit_symbols import CHECKS, IMAGES, NEAR_NS, JitSymbol, JitSymbolTable
from perfmapd.model.symbols.symbol_timeline import LookupResult, SymbolTimeline
from perfmapd.query.memory.page_history import PageHistory
from perfmapd.query.symbolize.shared_code import SharedCode
from perfmapd.query.symbolize.staleness import Staleness, earliest_ns, is_line
from perfmapd.store.recording import Recording
from perfmapd.store.segment import Segment
from perfmapd.store.summary import Ending
from perfmapd.symbols.runtimes import runtime_of

_ALWAYS = range(FOREVER)
_MAX_MOVES = 64
_UNSTORED_NS = 400_000_000  # JIT symbols may wait this long to be stored
_SKEW_NS = 10_000  # between the tracker's time for an exec, and the kernel's


class _SymbolTimelines(NamedTuple):
    """The timelines of one byte of one allocation.

    Each symbol is shifted to the byte's present address.
    """

    names: SymbolTimeline
    images: SymbolTimeline


class RunSymbols:
    """The JIT symbol tables and page histories of one run, as seen from one of its segments."""

    def __init__(self, recording: Recording, segment: Segment) -> None:
        self.recording, self.here = recording, PageHistory(segment)
        self.symbol_tables = recording.symbol_tables(segment.summary.run)
        self._later: dict[int, PageHistory] = {}

    @cached_property
    def unread_ns(self) -> int:
        """Gives the time from which any program's JIT symbols may be missing."""
        segment = self.here.segment
        if self.symbol_tables.has_expired(segment.number):
            return 0
        last = self.recording.following(segment) or segment
        is_cut_short = last.summary.ending is Ending.CRASHED or (
            last.summary.ending is Ending.PAUSED and not self.recording.following(last)
        )
        return last.summary.tracked_ns - _UNSTORED_NS if is_cut_short else FOREVER

    @cached_property
    def _following(self) -> list[Segment]:
        here, found = self.here.segment, []
        for segment in self.recording.newest_first():
            if segment.number <= here.number:
                break
            if segment.summary.run == here.summary.run:
                found.append(segment)
            segment.close()
        return found

    def later(self, time_ns: int) -> PageHistory | None:
        """Gives the page history of the run's later segment that holds a time."""
        for segment in self._following:
            if segment.summary.started_ns <= time_ns <= segment.summary.tracked_ns:
                return self._later.setdefault(segment.number, PageHistory(segment))
        return None


class GeneratedCode:
    """Names the JIT code of one address space, in one segment."""

    def __init__(self, run: RunSymbols, space: int) -> None:
        self._run, self._space, self._segment = run, space, run.here.segment
        mm_users = self._segment.mm_users(space, 0, FOREVER)
        self._exit_ns = max((mm_binding.until_ns for _, mm_binding in mm_users), default=FOREVER)
        own = [
            symbol_table
            for pid, mm_binding in mm_users
            for symbol_table in run.symbol_tables.of_pid(pid)
            if _overlap(symbol_table, mm_binding)
        ]
        self._unread_ns = (
            min(run.unread_ns, *(table.unread_ns for table in own)) if own else FOREVER
        )
        # Each symbol table that applies, the oldest first, with the fork at which it ceases to.
        self._sources = {symbol_table.id: FOREVER for symbol_table in own}
        for symbol_table in own:
            line = run.symbol_tables.lineage(symbol_table)
            for child, parent in pairwise(line):
                if parent.unread_ns < child.forked_ns:
                    break
                self._sources.setdefault(parent.id, child.forked_ns)
        own_ids = {symbol_table.id for symbol_table in own}
        self._shared = SharedCode(run.symbol_tables, self._segment, space, own_ids, self._sources)
        self._unread_ns = min(self._unread_ns, self._shared.unread_ns)
        self._sources = {
            id: ns for id, ns in sorted(self._sources.items()) if run.symbol_tables.has_any(id)
        }
        self._bound: dict[int, dict[int, list[JitSymbol]]] = {}
        self._symbol_timelines: dict[tuple[int, int], _SymbolTimelines] = {}
        self.staleness = Staleness(run.recording, self._segment, space, own)
        # By address: the records of the recorder's checks of the code there against its copy.
        self._checks: dict[int, list[JitSymbol]] = {}
        self._trusted_times: dict[tuple[int, int, JitSymbol], range] = {}

    def __bool__(self) -> bool:
        return bool(self._sources or self._shared)

    @cached_property
    def _writes_snapshots(self) -> bool:
        code = self._segment.history.lifetimes(self._space, True)
        return runtime_of(life.mapping.backing.path for life in code).writes_snapshots

    def _jit_symbols_at(self, address: int) -> list[JitSymbol]:
        """Lists the symbols that cover an address, at any time, and notes the checks of it."""
        found: list[JitSymbol] = []
        checks: list[JitSymbol] = []
        for id, until_ns in self._sources.items():
            made = self._run.symbol_tables.covering(id, address)
            if own := [known for known in made if known.source in CHECKS]:
                checks += (known for known in own if known.since_ns < until_ns)
                made = [known for known in made if known.source not in CHECKS]
            found += made if until_ns == FOREVER else symbol_timeline.inherited(made, until_ns)
        self._checks.setdefault(address, checks)
        return symbol_timeline.without_twins(found)

    def _bound_at(self, address: int) -> dict[int, list[JitSymbol]]:
        """Binds an address's symbols to its allocations, and gives them by the index of each."""
        if address not in self._bound:
            allocations = self._run.here.allocations(self._space, address)
            tracked_ns = self._segment.summary.tracked_ns
            jit_symbols = self._jit_symbols_at(address)
            bound = self._bound[address] = bind(
                allocations, [a for a in jit_symbols if a.since_ns <= tracked_ns], self._exit_ns
            )
            if allocations and allocations[-1].until_ns == FOREVER:
                late = [a for a in jit_symbols if a.since_ns > tracked_ns]
                own = bound.setdefault(len(allocations) - 1, [])
                for is_image in (False, True):
                    # Only the first can reach back to here, and those that contend with it.
                    kind = [a for a in late if (a.source in IMAGES) == is_image]
                    if kind and self._has_lasted(allocations[-1], address, kind[0]):
                        own += (a for a in kind if a.since_ns <= kind[0].seen_ns)
        return self._bound[address]

    def _has_lasted(self, allocation: Allocation, address: int, jit_symbol: JitSymbol) -> bool:
        """Says whether an allocation was still there when a later segment got this symbol."""
        later = self._run.later(jit_symbol.since_ns)
        if not later or not later.segment.mm_users(self._space, 0, FOREVER):
            return False
        allocations = later.allocations(self._space, address)
        rivals = [allocations[index] for index in candidates(allocations, jit_symbol)]
        return [rival.since_ns for rival in rivals] == [allocation.since_ns]

    def _symbols_of(self, address: int, index: int) -> list[JitSymbol]:
        """Lists an allocation's JIT symbols, following the memory back through its moves."""
        allocation = self._run.here.allocations(self._space, address)[index]
        found, moved = list(self._bound_at(address).get(index, ())), 0
        for _ in range(_MAX_MOVES):
            if not allocation.shift:
                break
            moved += allocation.shift
            if allocation.source:
                jit_symbols = self._jit_symbols_at(address - moved)
                earlier = bind([allocation.source], jit_symbols).get(0, [])
                allocation = allocation.source
            else:
                allocations = self._run.here.allocations(self._space, address - moved)
                if (before := index_at(allocations, allocation.since_ns - 1)) is None:
                    break
                earlier = self._bound_at(address - moved).get(before, [])
                earlier = [a for a in earlier if a.since_ns <= allocation.since_ns]
                allocation = allocations[before]
            found[:0] = (known._replace(start=known.start + moved) for known in earlier)
        return found

    def _symbols_after_moves(self, address: int, index: int) -> list[JitSymbol]:
        """Lists the first symbols of memory that had none until it had moved on."""
        allocation, moved = self._run.here.allocations(self._space, address)[index], 0
        for _ in range(_MAX_MOVES):
            if not allocation.onward:
                break
            moved += allocation.onward
            allocations = self._run.here.allocations(self._space, address + moved)
            if (after := index_at(allocations, allocation.until_ns)) is None:
                break
            later = self._bound_at(address + moved).get(after, [])
            if lines := [known for known in later if known.source not in IMAGES]:
                return [known._replace(start=known.start - moved) for known in lines]
            allocation = allocations[after]
        return []

    def _of_others(self, address: int, index: int) -> list[JitSymbol]:
        """Lists the symbols of the programs that share an allocation, and takes in their checks."""
        allocation = self._run.here.allocations(self._space, address)[index]
        if not (found := self._shared.symbols_at(address, allocation)):
            return []
        checks = {*self._checks[address], *(s for s in found if s.source in CHECKS)}
        self._checks[address] = sorted(checks, key=lambda check: check.seen_ns)
        return [known for known in found if known.source not in CHECKS]

    def _symbol_timelines_of(self, address: int, index: int) -> _SymbolTimelines:
        if (address, index) not in self._symbol_timelines:
            symbols = self._symbols_of(address, index)
            names = [known for known in symbols if known.source not in IMAGES]
            if others := self._of_others(address, index):
                names = symbol_timeline.without_twins(names + others)
            names = names or self._symbols_after_moves(address, index)
            if len(names) > 1 and self._writes_snapshots:
                names = symbol_timeline.as_snapshots(names)
            images = [known for known in symbols if known.source in IMAGES]
            self._symbol_timelines[address, index] = _SymbolTimelines(
                SymbolTimeline(names), SymbolTimeline(images)
            )
        return self._symbol_timelines[address, index]

    def is_unread(self, time_ns: int) -> bool:
        """Says whether JIT symbols from this time may be missing."""
        return time_ns >= self._unread_ns

    def results(
        self, life: Lifetime, address: int, time_ns: int
    ) -> tuple[LookupResult, LookupResult]:
        """Looks up what its runtime called an address, and which ELF image it was in."""
        if (index := index_at(self._run.here.allocations(self._space, address), time_ns)) is None:
            return symbol_timeline.SILENT, symbol_timeline.SILENT
        names, images = self._symbol_timelines_of(address, index)
        result = names.at(time_ns)
        if result.jit_symbol and time_ns not in self._trusted(address, index, result.jit_symbol):
            result = symbol_timeline.STALE
        elif (line := result.jit_symbol) and time_ns < self._earliest_ns(address, line):
            is_fixed = not life.mapping.perms & (WRITE | SHARED) and life.died_ns >= line.since_ns
            result = result if is_fixed else symbol_timeline.STALE
        return result, images.of_image_at(time_ns, life)

    def _is_checked_line(self, function: JitSymbol) -> bool:
        """Says whether a symbol is a perf map's line, whose code the recorder has watched."""
        return is_line(function) and self._segment.summary.format > 1

    def _earliest_ns(self, address: int, function: JitSymbol) -> int:
        if not self._is_checked_line(function):
            return 0
        return earliest_ns(function, self._checks[address], function.since_ns - NEAR_NS)

    def _trusted(self, address: int, index: int, function: JitSymbol) -> range:
        """Gives the times at which a symbol's name can be believed, in one allocation."""
        if self._is_checked_line(function) and self._writes_snapshots:
            lines = self._symbol_timelines_of(address, index).names.jit_symbols
            return self.staleness.of_snapshot(function, lines, self._checks[address])
        if not (self._checks[address] or self.staleness.needs_proof):
            return _ALWAYS
        if (key := (address, index, function)) not in self._trusted_times:
            allocation = self._run.here.allocations(self._space, address)[index]
            checks = self._checks[address]
            self._trusted_times[key] = self.staleness.trusted(function, address, allocation, checks)
        return self._trusted_times[key]

    def changes(self, address: int) -> Iterator[int]:
        """Yields every time at which `results` may change, other than changes to the map."""
        yield self._unread_ns
        for index, allocation in enumerate(self._run.here.allocations(self._space, address)):
            if allocation.is_code:
                yield from (allocation.since_ns, allocation.until_ns)
                names, images = self._symbol_timelines_of(address, index)
                yield from (*names.changes(), *images.changes())
                for function in names.jit_symbols:
                    yield self._earliest_ns(address, function)
                    if (times := self._trusted(address, index, function)) is not _ALWAYS:
                        yield from (times.start, times.stop)


def _overlap(symbol_table: JitSymbolTable, mm_binding: MmBinding) -> bool:
    since_ns = max(symbol_table.since_ns, mm_binding.since_ns)
    return since_ns + _SKEW_NS < min(symbol_table.until_ns, mm_binding.until_ns)
