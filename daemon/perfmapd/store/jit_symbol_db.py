"""The JIT symbols of one run, with a table of them for each program.

It is kept apart from the segments, since a name holds for as long as its memory does, and one that
is written at exit holds for all the segments before.
"""

import json
import os
import sqlite3
from collections import Counter
from collections.abc import Mapping
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any

from perfmapd.model.symbols.jit_symbols import IMAGES, JitSymbol, JitSymbolTable, Share
from perfmapd.store import database

SHARES_TABLE = """
CREATE TABLE IF NOT EXISTS shares (
    listing INT, object INT, device INT, inode INT, start INT, end INT, offset INT, since_ns INT,
    until_ns INT
)"""
CODE_TABLE = """
CREATE TABLE IF NOT EXISTS code (
    listing INT, start INT, seen_ns INT, bytes BLOB, PRIMARY KEY (listing, start, seen_ns)
)"""
# The SQL keeps the names of format 1: a listing is a symbol table, and an announcement a symbol.
# A symbol's scale bounds its size, and so how far below an address a search need begin.
_SCHEMA = f"""
CREATE TABLE listings (
    id INTEGER PRIMARY KEY, pid INT, parent INT, forked_ns INT, since_ns INT, until_ns INT,
    unread_ns INT, flushed_ns INT, checked_ns INT
);
CREATE INDEX listings_by_pid ON listings (pid);
CREATE TABLE announcements (
    listing INT, scale INT, serial INT, start INT, size INT, since_ns INT, seen_ns INT, source INT,
    name BLOB, detail TEXT, PRIMARY KEY (listing, scale, start, serial)
) WITHOUT ROWID;
CREATE TABLE files (listing INT, file TEXT, PRIMARY KEY (listing, file)) WITHOUT ROWID;
CREATE TABLE charges (
    listing INT, owner INT, bytes INT, PRIMARY KEY (listing, owner)
) WITHOUT ROWID;
{CODE_TABLE};
{SHARES_TABLE};
CREATE INDEX shares_by_listing ON shares (listing, start);
CREATE INDEX shares_by_object ON shares (object, listing);
"""
_ADD_SHARE = "INSERT INTO shares VALUES (?,?,?,?,?,?,?,?,?)"
_END_SHARES = (
    "UPDATE shares SET until_ns = ?4 "
    "WHERE listing = ?1 AND start < ?3 AND end > ?2 AND until_ns > ?4"
)
_CHARGE = (
    "INSERT INTO charges VALUES (?,?,?) "
    "ON CONFLICT (listing, owner) DO UPDATE SET bytes = bytes + excluded.bytes"
)
ROW_BYTES = 50  # with the name and the detail, what a symbol is charged
_COLUMNS, _CODE_COLUMNS = 10, 4
SCALES = range(17)  # a size is below 16 to the power of its scale
# Python gives up the GIL for each statement, and may wait a millisecond to have it back.
_ROWS_A_STATEMENT = 500


def cost_of(jit_symbols: list[JitSymbol]) -> int:
    return sum(ROW_BYTES + len(a.name or b"") + len(a.detail or "") for a in jit_symbols)


def _put(db: sqlite3.Connection, table: str, width: int, values: list[object]) -> None:
    """Stores rows that lie end to end."""
    at = 0
    while left := (len(values) - at) // width:
        # Few lengths of statement, since each is compiled and cached.
        count = min(_ROWS_A_STATEMENT, 1 << left.bit_length() - 1)
        rows = ",".join([f"({','.join('?' * width)})"] * count)
        db.execute(f"REPLACE INTO {table} VALUES {rows}", values[at : at + count * width])
        at += count * width


class JitSymbolWriter:
    """Writes one run's JIT symbols, on one thread. The first commit makes the file."""

    def __init__(self, path: Path, log_bytes: int) -> None:
        self._path, self._log_bytes = path, log_bytes
        self._db: sqlite3.Connection | None = None
        self._symbol_tables: dict[int, JitSymbolTable] = {}
        self._values: list[object] = []  # of the rows that wait, end to end
        self._code: list[object] = []  # likewise
        self._files: set[tuple[int, str]] = set()
        self._charges: Counter[tuple[int, int]] = Counter()  # by symbol table and owner
        self._share_changes: list[tuple[str, tuple[int, ...]]] = []  # each a statement to run
        self.commits = self._serial = 0

    def put(self, symbol_table: JitSymbolTable) -> None:
        self._symbol_tables[symbol_table.id] = symbol_table

    def add(self, symbol_table: int, jit_symbols: list[JitSymbol], owner: int, cost: int) -> None:
        self._charges[symbol_table, owner] += cost
        add, serial = self._values.extend, self._serial
        for start, size, since_ns, seen_ns, source, name, detail in jit_symbols:
            serial += 1
            # sqlite3 takes several times as long over None and bytes as over str and bytearray.
            texts = bytearray(name or b""), detail or ""
            add(
                (
                    symbol_table,
                    size.bit_length() + 3 >> 2,
                    serial,
                    start,
                    size,
                    since_ns,
                    seen_ns,
                    source,
                )
            )
            add(texts)
            if detail and source in IMAGES:
                self._files.add((symbol_table, json.loads(detail)[0]))
        self._serial = serial

    def add_code(self, symbol_table: int, codes: Mapping[JitSymbol, bytes]) -> None:
        """Keeps the machine code of symbols that have been added."""
        for jit_symbol, code in codes.items():
            self._code += symbol_table, jit_symbol.start, jit_symbol.seen_ns, bytearray(code)

    def add_share(self, share: Share) -> None:
        self._share_changes.append((_ADD_SHARE, tuple(field % 2**63 for field in share)))

    def end_shares(self, symbol_table: int, start: int, end: int, until_ns: int) -> None:
        """Ends, whole, each of a program's shares that overlaps a range."""
        self._share_changes.append((_END_SHARES, (symbol_table, start, end, until_ns)))

    @property
    def has_news(self) -> bool:
        return bool(self._values or self._symbol_tables or self._share_changes)

    @property
    def waiting_bytes(self) -> int:
        return self._charges.total()

    def discard(self) -> None:
        """Drops the symbols that wait to be committed."""
        self._values, self._code, self._files, self._charges = [], [], set(), Counter()

    def commit(self) -> None:
        """Stores the symbols that wait. If it fails, they go on waiting."""
        if not self.has_news:
            return
        db = self._db = self._db or database.create(self._path, _SCHEMA, self._log_bytes)
        with db:
            db.executemany(
                "REPLACE INTO listings VALUES (?,?,?,?,?,?,?,?,?)", self._symbol_tables.values()
            )
            db.executemany("REPLACE INTO files VALUES (?,?)", self._files)
            db.executemany(_CHARGE, ((*key, cost) for key, cost in self._charges.items()))
            for statement, fields in self._share_changes:
                db.execute(statement, fields)
            _put(db, "announcements", _COLUMNS, self._values)
            _put(db, "code", _CODE_COLUMNS, self._code)
        self._symbol_tables.clear()
        self._share_changes.clear()
        self.discard()
        self.commits += 1

    @property
    def is_deleted(self) -> bool:
        """Whether someone has deleted the file, or its log. For any thread."""
        paths = (self._path, database.log_of(self._path))
        return self.commits > 0 and not all(os.access(path, os.F_OK) for path in paths)

    def restore(self) -> None:
        """Writes the database out again from the deleted file, which is still open."""
        if not self._db:
            return
        draft = self._path.with_suffix(".new")
        database.remove(draft)
        with closing(database.create(draft, "")) as copy:
            self._db.backup(copy)
        self._db.close()
        database.remove(self._path)
        draft.rename(self._path)
        self._db = database.create(self._path, "", self._log_bytes)
        self._db.execute("SELECT count(*) FROM listings").fetchall()  # which makes the log

    def close(self) -> None:
        if self._db:
            database.close(self._db)


def _symbol_table(row: tuple[Any, ...]) -> JitSymbolTable:
    """Makes a symbol table of a row. Format 1 lacks the last two columns."""
    return JitSymbolTable(*row)


class JitSymbolReader:
    """Reads one run's JIT symbols. Damage costs the names, and not the answer."""

    def __init__(self, path: Path, damage: list[str]) -> None:
        self._path, self._damage = path, damage
        self._db: sqlite3.Connection | None = None
        self._is_sound = path.exists()
        self._searches: dict[int, str] = {}

    def close(self) -> None:
        if self._db:
            self._db.close()
            self._db = None

    def _ask(self, query: str, *arguments: int) -> list[tuple[object, ...]]:
        if not self._is_sound:
            return []
        try:
            self._db = self._db or database.read(self._path)
            return self._db.execute(query, arguments).fetchall()
        except sqlite3.Error as error:
            self._is_sound = False
            if "no such table" not in str(error):  # which means that it is just being made
                self._damage.append(
                    f"{self._path} cannot be read, so JIT code has no names: {error}"
                )
            return []

    @cached_property
    def is_empty(self) -> bool:
        return not self._ask("SELECT 1 FROM listings LIMIT 1")

    def has_expired(self, segment: int) -> bool:
        """Tells whether the segment has expired, so that names that it needs may have gone."""
        return bool(self._ask("SELECT 1 FROM pragma_user_version WHERE user_version > ?", segment))

    def of_pid(self, pid: int) -> list[JitSymbolTable]:
        return list(map(_symbol_table, self._ask("SELECT * FROM listings WHERE pid = ?", pid)))

    def lineage(self, symbol_table: JitSymbolTable) -> list[JitSymbolTable]:
        """Returns the symbol table, and those from which it was forked."""
        line = [symbol_table]
        query = "SELECT * FROM listings WHERE id = ? AND id < ?"
        while rows := self._ask(query, line[-1].parent or 0, line[-1].id):
            line.append(_symbol_table(rows[0]))
        return line

    def unread_ns(self, symbol_table: int) -> int:
        rows = self._ask("SELECT * FROM listings WHERE id = ?", symbol_table)
        return _symbol_table(rows[0]).unread_ns if rows else 0

    def code_of(self, pid: int, start: int, seen_ns: int) -> tuple[bytes, str | None] | None:
        """Gives the machine code of a process's symbol and its source lines, if it was kept."""
        if not self._ask("SELECT 1 FROM sqlite_master WHERE name = 'code'"):  # as in format 1
            return None
        query = "SELECT bytes FROM code WHERE listing = ? AND start = ? AND seen_ns = ?"
        for id in (table.id for own in self.of_pid(pid) for table in self.lineage(own)):
            for (code,) in self._ask(query, id, start, seen_ns):
                symbols = self.covering(id, start)
                lines = (s.detail for s in symbols if (s.start, s.seen_ns) == (start, seen_ns))
                return (code, next(lines, None)) if isinstance(code, bytes) else None
        return None

    @cached_property
    def _has_shares(self) -> bool:
        """Format 1 lacks the table."""
        return bool(self._ask("SELECT 1 FROM sqlite_master WHERE name = 'shares'"))

    def objects_of(self, symbol_table: int) -> list[tuple[Any, ...]]:
        """Lists the shared memory of a program: each device, inode, first time and object."""
        query = (
            "SELECT device, inode, min(since_ns), object FROM shares WHERE listing = ? GROUP BY 4"
        )
        return self._ask(query, symbol_table) if self._has_shares else []

    def sharers_of(self, object: int) -> list[Any]:
        rows = self._ask("SELECT DISTINCT listing FROM shares WHERE object = ?", object)
        return [symbol_table for (symbol_table,) in rows]

    def shares_of(self, object: int, symbol_tables: list[int]) -> list[Share]:
        query = "SELECT * FROM shares WHERE object = ? AND listing = ?"
        return [Share._make(row) for id in symbol_tables for row in self._ask(query, object, id)]

    def has_any(self, symbol_table: int) -> bool:
        return bool(self._search(symbol_table))

    def _search(self, symbol_table: int) -> str:
        if symbol_table not in self._searches:
            first = "SELECT 1 FROM announcements WHERE listing = ? AND scale BETWEEN ? AND ?"
            scales = SCALES if self._ask(f"{first} LIMIT 1", symbol_table, 0, SCALES[-1]) else ()
            self._searches[symbol_table] = " UNION ALL ".join(
                "SELECT serial, start, size, since_ns, seen_ns, source, "
                "nullif(name, x''), nullif(detail, '') "
                f"FROM announcements WHERE listing = ?1 AND scale = {scale} AND start <= ?2 "
                f"AND start > ?2 - {min(16**scale, 2**63 - 1)} AND size > ?2 - start"
                for scale in scales
                if self._ask(f"{first} LIMIT 1", symbol_table, scale, scale)
            )
        return self._searches[symbol_table]

    def covering(self, symbol_table: int, address: int) -> list[JitSymbol]:
        """Returns the symbols that cover an address, in the order in which they were made."""
        if address >> 63 or not (search := self._search(symbol_table)):
            return []
        return [
            JitSymbol._make(row[1:]) for row in sorted(self._ask(search, symbol_table, address))
        ]
