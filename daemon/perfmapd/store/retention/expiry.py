"""Takes out of a run's JIT symbols those that no remaining segment can need."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from perfmapd.model.facts import Cause
from perfmapd.model.ranges import Ranges
from perfmapd.model.symbols.jit_symbols import CHECKS, IMAGES, JITDUMP
from perfmapd.store import database
from perfmapd.store.jit_symbol_db import CODE_TABLE, ROW_BYTES, SCALES, SHARES_TABLE
from perfmapd.store.segment import Segment
from perfmapd.times import SECOND

_WORTH_SIFTING = 64 << 10  # of one symbol table
_STRETCH_BITS = 20  # names are sifted a stretch of addresses at a time, which bounds the memory
_PAGES_A_COMMIT = 64
_OLD = "FROM announcements WHERE listing = ? AND seen_ns < ?"
_ONE = "FROM announcements WHERE (listing, scale, start, serial) = (?,?,?,?)"
_KEEP_WANTED = """
WITH RECURSIVE wanted(id) AS (
    SELECT id FROM listings WHERE until_ns >= ?
    UNION SELECT parent FROM listings JOIN wanted USING (id) WHERE parent NOTNULL
) DELETE FROM listings WHERE id NOT IN wanted AND id NOT IN (
    SELECT listing FROM shares JOIN charges USING (listing)
    WHERE object IN (SELECT object FROM shares WHERE listing IN wanted)
)
"""

Span = tuple[int, int]
_Row = tuple[int, int, int, int]  # scale, start, serial and cost


def _cover(spans: Ranges[Span], start: int, end: int) -> bool:
    """Adds a span, and says whether all of it was there already."""
    touching = list(spans.within(start - 1, end + 1))
    if any(low <= start and end <= high for low, high in touching):
        return True
    if touching:
        start, end = min(start, touching[0][0]), max(end, touching[-1][1])
    spans.swap(start, end, (start, end), lambda _, low, high: (low, high))
    return False


class _NamedMemory(NamedTuple):
    """A program's, as the oldest segment began."""

    held: Ranges[Span] | None  # None if names outside it may matter too
    moved_from: Ranges[Span]  # memory takes its names along, whatever its old place is called next

    @classmethod
    def of(cls, segment: Segment, pid: int, has_children: bool) -> "_NamedMemory":
        held: Ranges[Span] = Ranges()
        moved_from: Ranges[Span] = Ranges()
        spaces = [t.space for p in segment.processes(pid) for t in segment.mm_bindings(p.id)]
        for start, end, _, _, shift, *_ in (
            e for space in spaces for e in segment.history.memory(space)
        ):
            _cover(held, start, end)
            if shift:
                _cover(moved_from, start - shift, end - shift)
        doubts = (doubt for space in spaces for doubt in segment.history.inexact_intervals(space))
        is_known = any(held) and all(doubt.cause is Cause.EXPIRED for doubt in doubts)
        return cls(held if is_known and not has_children else None, moved_from)


class Expiry:
    """Remembers, from one pruning to the next, which symbol tables are worth sifting."""

    def __init__(self) -> None:
        self._kept: dict[int, int] = {}  # by symbol table: how many old names its last sifting left
        self._path: Path | None = None

    def apply(self, path: Path, oldest: Segment) -> None:
        """Removes the symbols that died before the oldest segment. Raises sqlite3.Error."""
        if path != self._path:
            self._path, self._kept = path, {}
        horizon_ns = oldest.summary.started_ns - SECOND
        with closing(database.edit(path)) as db:
            with db:
                db.execute(f"PRAGMA user_version = {oldest.number}")
                for table in (SHARES_TABLE, CODE_TABLE):  # which format 1 lacks
                    db.execute(table)
                db.execute(_KEEP_WANTED, (horizon_ns,))
                db.execute("DELETE FROM shares WHERE listing NOT IN (SELECT id FROM listings)")
            ended = "SELECT listing FROM charges WHERE listing NOT IN (SELECT id FROM listings)"
            for (symbol_table,) in db.execute(ended).fetchall():
                with db:
                    for table in ("announcements", "code", "files", "charges"):
                        db.execute(f"DELETE FROM {table} WHERE listing = ?", (symbol_table,))
            self._sift_all(db, oldest, horizon_ns)
            ((free_pages,),) = db.execute("PRAGMA freelist_count")
            for _ in range(0, free_pages, _PAGES_A_COMMIT):
                db.executescript(
                    f"PRAGMA incremental_vacuum({_PAGES_A_COMMIT}); PRAGMA wal_checkpoint;"
                )
            db.executescript("PRAGMA busy_timeout = 50; PRAGMA wal_checkpoint(TRUNCATE);")

    def _sift_all(self, db: sqlite3.Connection, oldest: Segment, horizon_ns: int) -> None:
        """Sifts each symbol table whose old names have grown by a quarter, to bound the work."""
        query = "SELECT DISTINCT id, pid FROM charges JOIN listings ON id = listing WHERE bytes > ?"
        earlier, self._kept = self._kept, {}
        for symbol_table, pid in db.execute(query, (_WORTH_SIFTING,)).fetchall():
            # A child has the names that held at its fork.
            forks = "SELECT min(forked_ns) FROM listings WHERE parent = ?"
            ((forked_ns,),) = db.execute(forks, (symbol_table,))
            old = (symbol_table, min(horizon_ns, forked_ns - SECOND) if forked_ns else horizon_ns)
            ((count,),) = db.execute(f"SELECT count(*) {_OLD}", old)
            if count > 1.25 * (kept := earlier.get(symbol_table, 0)):
                memory = _NamedMemory.of(oldest, pid, has_children=forked_ns is not None)
                stretches = db.execute(f"SELECT DISTINCT start >> {_STRETCH_BITS} {_OLD}", old)
                kept = count
                for (stretch,) in stretches.fetchall():
                    _remove(db, symbol_table, dead := sorted(_dead(db, old, stretch, memory)))
                    kept -= len(dead)
            self._kept[symbol_table] = kept


def _dead(
    db: sqlite3.Connection, old: tuple[int, int], stretch: int, memory: _NamedMemory
) -> Iterator[_Row]:
    """Yields the symbols whose memory had gone, or had all been renamed by a like source."""
    query = (
        f"SELECT scale, start, serial, size, source, length(name) + length(detail) {_OLD} "
        f"AND scale IN {(*SCALES,)} AND start BETWEEN ? AND ? ORDER BY seen_ns DESC, serial DESC"
    )
    limits = (stretch << _STRETCH_BITS, (stretch + 1 << _STRETCH_BITS) - 1)
    named: dict[int, Ranges[Span]] = defaultdict(Ranges)
    for scale, start, serial, size, source, length in db.execute(query, (*old, *limits)):
        kind = IMAGES[0] if source in IMAGES else source if source in (JITDUMP, *CHECKS) else 0
        end = start + size
        is_renamed = not size or _cover(named[kind], start, end)
        has_gone = memory.held is not None and not any(memory.held.within(start, end))
        if (is_renamed or has_gone) and not any(memory.moved_from.within(start, end)):
            yield scale, start, serial, ROW_BYTES + length


def _remove(db: sqlite3.Connection, symbol_table: int, rows: list[_Row]) -> None:
    with db:
        keys = [(symbol_table, *row[:3]) for row in rows]
        db.executemany(
            "DELETE FROM code WHERE (listing, start, seen_ns) = "
            f"(SELECT listing, start, seen_ns {_ONE})",
            keys,
        )
        db.executemany(f"DELETE {_ONE}", keys)
        db.execute(
            "UPDATE charges SET bytes = max(bytes - ?1, 0) WHERE listing = ?2 "
            "AND owner = (SELECT max(owner) FROM charges WHERE listing = ?2)",
            (sum(row[3] for row in rows), symbol_table),
        )
