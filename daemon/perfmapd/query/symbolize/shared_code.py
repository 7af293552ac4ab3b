"""Finds what other programs have called the code in memory that they share with one."""

from collections.abc import Iterable
from functools import cached_property

from perfmapd.model.allocations import Allocation
from perfmapd.model.mapping import FOREVER, SHARED, Lifetime
from perfmapd.model.symbols.jit_symbols import IMAGES, JitSymbol, Share
from perfmapd.query.spans import Spans
from perfmapd.store.jit_symbol_db import JitSymbolReader
from perfmapd.store.segment import Segment


class SharedCode:
    """The shared JIT code of one address space, in one segment.

    `own` are the symbol tables of the programs that use it, and `lineage` those and their parents'.
    """

    def __init__(
        self,
        symbol_tables: JitSymbolReader,
        segment: Segment,
        space: int,
        own: set[int],
        lineage: Iterable[int],
    ) -> None:
        self._symbol_tables, self._segment, self._space = symbol_tables, segment, space
        # By device and inode: each object that has had those, with when it was first mapped.
        self._objects: dict[tuple[int, int], list[tuple[int, int]]] = {}
        self._others: dict[int, list[Share]] = {}  # by object: those of programs that have symbols
        for symbol_table in lineage:
            for device, inode, since_ns, number in symbol_tables.objects_of(symbol_table):
                self._objects.setdefault((device, inode), []).append((since_ns, number))
                sharers = set(symbol_tables.sharers_of(number)) - own
                if others := list(filter(symbol_tables.has_any, sorted(sharers))):
                    self._others[number] = symbol_tables.shares_of(number, others)

    def __bool__(self) -> bool:
        return bool(self._others)

    @property
    def unread_ns(self) -> int:
        """Gives the time from which some of what the others have said is missing."""
        others = {share.symbol_table for shares in self._others.values() for share in shares}
        return min(map(self._symbol_tables.unread_ns, others), default=FOREVER)

    @cached_property
    def _lives(self) -> Spans[Lifetime]:
        lives = self._segment.history.lifetimes(self._space, True)
        return Spans((*life.mapping[:2], life) for life in lives if life.mapping.perms & SHARED)

    def symbols_at(self, address: int, allocation: Allocation) -> list[JitSymbol]:
        """Lists the others' symbols and checks for a byte, each moved to where it is here."""
        if not self._others:
            return []
        for life in self._lives.covering(address):
            mapping = life.mapping
            if allocation.since_ns < life.died_ns and mapping.born_ns < allocation.until_ns:
                file = mapping.backing.device, mapping.backing.inode % 2**63
                known = self._objects.get(file, [])
                _, number = max((o for o in known if o[0] < allocation.until_ns), default=(0, 0))
                return self._symbols_in(number, mapping.offset_of(address), address)
        return []

    def _symbols_in(self, number: int, offset: int, address: int) -> list[JitSymbol]:
        found: dict[JitSymbol, None] = {}
        for share in self._others.get(number, ()):
            if share.start <= (theirs := share.start + offset - share.offset) < share.end:
                for known in self._symbol_tables.covering(share.symbol_table, theirs):
                    is_meant = share.since_ns <= known.seen_ns < share.until_ns
                    if is_meant and known.source not in IMAGES:
                        found[known._replace(start=known.start + address - theirs)] = None
        return list(found)
