"""A segment's SQLite index: its tables, and their writer."""

import json
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain
from pathlib import Path
from typing import NamedTuple, cast

from perfmapd.model.events import Identity
from perfmapd.model.facts import Bundle, Facts, SpaceNews
from perfmapd.model.mapping import EXECUTE, FOREVER, SMALLEST_PAGE_BITS, Backing
from perfmapd.model.packed.columns import pack_columns
from perfmapd.model.symbols.kernel_symbols import KernelSymbol
from perfmapd.native.blocks import compress
from perfmapd.store import database
from perfmapd.store.maps import packing
from perfmapd.store.summary import Summary

SCHEMA = """
CREATE TABLE summary (id INTEGER PRIMARY KEY, json TEXT);
CREATE TABLE processes (
    id INTEGER PRIMARY KEY, pid INT, ppid INT, comm TEXT, seen_ns INT, started_ns INT, ended_ns INT
);
CREATE INDEX processes_by_pid ON processes (pid);
CREATE TABLE thread_names (
    process INT, tid INT, since_ns INT, comm TEXT, PRIMARY KEY (process, tid, since_ns)
) WITHOUT ROWID;
CREATE TABLE identities (
    process INT, since_ns INT, json, PRIMARY KEY (process, since_ns)
) WITHOUT ROWID;
CREATE TABLE ownerships (
    process INT, since_ns INT, until_ns INT, uid INT, gid INT, is_open INT,
    PRIMARY KEY (process, since_ns)
) WITHOUT ROWID;
CREATE TABLE spaces (
    id INTEGER PRIMARY KEY, parent INT, born_ns INT, met_ns INT, heap INT, owner INT
);
CREATE TABLE tenancies (
    process INT, since_ns INT, space INT, until_ns INT, PRIMARY KEY (process, since_ns)
) WITHOUT ROWID;
CREATE INDEX tenancies_by_space ON tenancies (space);
CREATE TABLE doubts (
    space INT, cause TEXT, since_ns INT, until_ns INT, PRIMARY KEY (space, cause, since_ns)
) WITHOUT ROWID;
CREATE TABLE backings (
    id INTEGER PRIMARY KEY, device INT, inode INT, path BLOB, stamp INT, is_huge INT,
    namespace INT, was_writable INT
);
CREATE TABLE lifetimes (
    space INT, executable INT, born_ns INT, start INT, size INT, offset INT, perms INT,
    backing INT, reported_ns INT, died_ns INT,
    PRIMARY KEY (space, executable, born_ns, start)
) WITHOUT ROWID;
CREATE TABLE fleeting (
    space INT, executable INT, first_ns INT, last_ns INT, count INT, packed BLOB
);
CREATE INDEX fleeting_by_space ON fleeting (space, executable, last_ns, first_ns);
CREATE TABLE changes (
    id INTEGER PRIMARY KEY, space INT, first_ns INT, last_ns INT, first_page INT, last_page INT,
    count INT, packed BLOB
);
CREATE INDEX changes_by_space ON changes (space);
CREATE TABLE labels (space INT, born_ns INT, first INT, low INT, high INT, name BLOB, seen_ns INT);
CREATE INDEX labels_by_space ON labels (space);
CREATE TABLE sightings (pid INT, since_ns INT, until_ns INT, count INT, packed BLOB);
CREATE TABLE images (
    key TEXT, id INT, first_ns INT, last_ns INT, file TEXT, problem TEXT, written_ns INT,
    PRIMARY KEY (key, id)
) WITHOUT ROWID;
"""
# Format 1 lacks these.
LATER_TABLES = """
CREATE TABLE bundles (id INTEGER PRIMARY KEY, owner INT, backings BLOB, size INT, packed BLOB);
CREATE TABLE slices (space INTEGER PRIMARY KEY, bundle INT, at INT, size INT, has_code INT);
CREATE TABLE sheets (
    space INT, latest_ns INT, bundle INT, at INT, size INT, PRIMARY KEY (space, bundle, at)
) WITHOUT ROWID;
CREATE TABLE identity_texts (id INTEGER PRIMARY KEY, json TEXT);
CREATE TABLE commands (process INT, since_ns INT, words BLOB, PRIMARY KEY (process, since_ns));
CREATE TABLE functions (id INTEGER PRIMARY KEY, name TEXT, file TEXT, kind INTEGER);
CREATE TABLE crashes (
    process INT, tid INT, time_ns INT, signal INT, code INT, address INT, pc INT, traits INT
);
"""
_ROW_BYTES, _PROCESS_BYTES = 45, 350  # about, with their keys
_MAX_USERS = 32
_ROWS_A_STATEMENT = 32
_BUNDLE_BYTES = 2 << 20  # a query must decompress this much for one sheet
_LAST_PAGE = 2**64 - 1 >> SMALLEST_PAGE_BITS


class Image(NamedTuple):
    """Says which captured file holds the code of `key`, if that was mapped between two times."""

    key: str
    id: int
    first_ns: int
    last_ns: int
    file: str | None  # in the binary store
    problem: str | None  # why there is no file
    written_ns: int = FOREVER  # from when its mappings show something else


NOT_ELF = "it is not an ELF file"  # a problem that means generated code
BEING_COPIED = "it was still being copied"
VDSO_KEY = "vdso"
KERNEL_KEY_PREFIX = "kernel:"


def image_at(images: Iterable[Image], mapped_ns: int) -> Image | None:
    """Picks, among the images of one key, that of a mapping. They come oldest first."""
    fitting = [image for image in images if image.first_ns <= mapped_ns <= image.last_ns]
    if len(fitting) == 1:
        return fitting[0]
    opened = [i for i in fitting if i.file or i.problem in (BEING_COPIED, NOT_ELF)]
    # One that was made for this very mapping overrides one that only spans it.
    opened = [image for image in opened if image.first_ns == image.last_ns] or opened
    if len({image.file for image in opened if image.file}) > 1:
        return None  # two versions of the file claim the moment
    copied = [image for image in opened if image.file]
    return (copied or opened or fitting)[-1] if fitting else None


def kernel_key(name: str, start: int, end: int) -> str:
    return f"{KERNEL_KEY_PREFIX}{start:x}:{end:x}:{name}"


def symbol_key(symbol: KernelSymbol) -> str:
    """Gives the key of an image that has no table, since it is one symbol."""
    return kernel_key(f"{symbol.owner}/{symbol.name}", symbol.start, symbol.end)


def parse_kernel_key(key: str) -> tuple[str, int, int]:
    _, start, end, name = key.split(":", 3)
    return name, int(start, 16), int(end, 16)


def _signed(value: int) -> int:
    """Reinterprets 64 bits as signed, since SQLite has no unsigned integers."""
    return value - (1 << 64) if value >= 1 << 63 else int(value)


class _Numbers(dict[Backing, int]):
    """Numbers each backing when it is first looked up."""

    def __init__(self) -> None:
        self.new_rows: list[tuple[object, ...]] = []

    def __missing__(self, backing: Backing) -> int:
        self[backing] = number = len(self)
        self.new_rows.append((number, backing.device, _signed(backing.inode), *backing[2:]))
        return number


class _IdentityNumbers:
    """Numbers each distinct identity. A child's is mostly the very object that its parent has."""

    def __init__(self) -> None:
        self.new_rows: list[tuple[int, str]] = []
        self._numbers: dict[str, int] = {}
        self._latest: tuple[Identity | None, int] = (None, 0)

    def number(self, identity: Identity) -> int:
        if identity is not self._latest[0]:
            if (text := json.dumps(identity)) not in self._numbers:
                self._numbers[text] = len(self._numbers)
                self.new_rows.append((self._numbers[text], text))
            self._latest = identity, self._numbers[text]
        return self._latest[1]


class IndexWriter:
    """Creates a segment's index, and adds the tracker's facts to it."""

    def __init__(self, path: Path, log_bytes: int = database.LARGEST_LOG) -> None:
        self._usage: Counter[int] = Counter()  # by uid
        self._owners: dict[int, int] = {}  # by space, of those in the present commit
        self._backings, self._identities = _Numbers(), _IdentityNumbers()
        self._db = database.create(path, SCHEMA + LATER_TABLES, log_bytes)

    def commit(self, facts: Facts, images: Iterable[Image], summary: Summary) -> None:
        """Stores the facts, the images and the summary in one transaction."""
        identities = [
            (*fact[:2], self._identities.number(fact.identity)) for fact in facts.identities
        ]
        pfn_readings = (
            (pid, since_ns, until_ns, len(pfns), packing.pack_pfns(pfns))
            for _, pid, since_ns, until_ns, pfns in facts.pfn_readings
        )
        self._owners = {fact.id: fact.owner for fact in facts.spaces}
        with self._db:
            self._put("processes", 7, {fact.id: fact for fact in facts.processes}.values())
            self._put("thread_names", 4, facts.thread_names)
            self._put("commands", 3, facts.commands)
            self._put("identities", 3, identities)
            self._put("identity_texts", 2, self._identities.new_rows)
            self._put("ownerships", 6, {fact[:2]: fact for fact in facts.ownerships}.values())
            self._put("spaces", 6, facts.spaces)
            self._put("tenancies", 4, {fact[:2]: fact for fact in facts.mm_bindings}.values())
            self._put("doubts", 4, facts.inexact_intervals)
            self._put("lifetimes", 10, self._lifetime_rows(facts.news))
            self._put("fleeting", 6, self._fleeting_rows(facts.news))
            self._put("changes", 8, self._change_rows(facts.news))
            self._put_sheets(facts.news)
            for bundle in facts.bundles:
                self._put_slices(bundle)
            self._put("backings", 8, self._backings.new_rows)
            self._put("labels", 7, ((space, *label) for space, label in facts.labels))
            self._put("sightings", 5, pfn_readings)
            self._put("functions", 4, (function[1:] for function in facts.functions))
            self._put("crashes", 8, ((id, *map(_signed, signal)) for id, signal in facts.crashes))
            self._put("images", 7, images)
            self._charge_processes(facts)
            self._put("summary", 2, [(0, summary._replace(history_bytes=self.usage).encode())])
        self._backings.new_rows.clear()
        self._identities.new_rows.clear()

    @property
    def usage(self) -> tuple[tuple[int, int], ...]:
        """About how many bytes thinning would free, for each of the users who have most."""
        return tuple(self._usage.most_common(_MAX_USERS))

    def _charge(self, space: int, size: int) -> None:
        self._usage[self._owners.get(space, 0)] += size

    def _charge_processes(self, facts: Facts) -> None:
        spaces = {binding.process: binding.space for binding in facts.mm_bindings}
        for fact in facts.processes:
            if fact.ended_ns and fact.id in spaces:
                self._charge(spaces[fact.id], _PROCESS_BYTES)
        for command in facts.commands:
            if command.process in spaces:
                self._charge(spaces[command.process], len(command.words))
        for uid, count in facts.new_threads.items():
            self._usage[uid] += count * _ROW_BYTES // 2

    def _put(self, table: str, width: int, rows: Iterable[tuple[object, ...]]) -> None:
        """Stores rows, many to a statement, which takes two thirds of the time."""
        rows, marks = list(rows), f"({','.join('?' * width)})"
        whole = len(rows) - len(rows) % _ROWS_A_STATEMENT
        statement = f"REPLACE INTO {table} VALUES "
        if whole:
            groups = (
                [*chain.from_iterable(rows[at : at + _ROWS_A_STATEMENT])]
                for at in range(0, whole, _ROWS_A_STATEMENT)
            )
            self._db.executemany(statement + ",".join([marks] * _ROWS_A_STATEMENT), groups)
        if rest := rows[whole:]:
            self._db.executemany(statement + marks, rest)

    def _put_bundle(self, owner: int | None, backings: Iterable[Backing], plain: bytes) -> int:
        numbers = array("i", map(self._backings.__getitem__, backings))
        row = owner, numbers.tobytes(), len(plain), (packed := compress(plain))
        if owner is not None:
            self._usage[owner] += len(packed)
        return self._db.execute("INSERT INTO bundles VALUES (NULL, ?, ?, ?, ?)", row).lastrowid or 0

    def _put_slices(self, bundle: Bundle) -> None:
        """Stores each owner's slices together, and an empty batch of changes to stand for each."""
        by_owner = defaultdict(list)
        for program in bundle.programs:
            by_owner[program.owner].append(program)
        for owner, programs in by_owner.items():
            id = self._put_bundle(owner, bundle.backings, b"".join([p.entries for p in programs]))
            starts = accumulate([len(program.entries) for program in programs], initial=0)
            rows = (
                (program.space, id, at, len(program.entries), program.has_code)
                for program, at in zip(programs, starts, strict=False)
            )
            self._put("slices", 5, rows)
        batches = (
            (None, program.space, program.first_ns, program.last_ns, 0, _LAST_PAGE, 0, None)
            for program in bundle.programs
        )
        self._put("changes", 8, batches)

    def _put_sheets(self, all_news: list[SpaceNews]) -> None:
        """Stores sheets in bundles, like beside like, so that what they share is stored once."""
        sheets = [(news.space, sheet) for news in all_news for sheet in news.sheets]
        sheets.sort(key=lambda pair: (hash(pair[1].backings), pair[0]))
        plain, rows = bytearray(), []
        for count, (space, sheet) in enumerate(sheets, 1):
            numbers = [self._backings[backing] for backing in sheet.backings]
            packed = pack_columns([numbers]) + sheet.columns
            rows.append((space, sheet.latest_ns, len(plain), len(packed)))
            plain += packed
            if len(plain) >= _BUNDLE_BYTES or count == len(sheets):
                id = self._put_bundle(None, (), bytes(plain))
                self._put("sheets", 5, ((*row[:2], id, *row[2:]) for row in rows))
                plain, rows = bytearray(), []

    def _lifetime_rows(self, all_news: list[SpaceNews]) -> Iterator[tuple[int, ...]]:
        numbers = self._backings
        for news in all_news:
            space = news.space
            self._charge(space, len(news.begun) * _ROW_BYTES)
            for (start, end, offset, perms, backing, born, reported), died in news.lives():
                size, is_code, number = end - start, 1 if perms & EXECUTE else 0, numbers[backing]
                if (start | offset) >> 63:
                    start, offset = _signed(start), _signed(offset)
                yield space, is_code, born, start, size, offset, perms, number, reported, died

    def _fleeting_rows(self, all_news: list[SpaceNews]) -> Iterator[tuple[object, ...]]:
        for news in all_news:
            for _, trail in news.trails:
                if trail.fleeting:
                    yield self._charged(news.space, packing.pack_fleeting(trail, self._backings))

    def _change_rows(self, all_news: list[SpaceNews]) -> Iterator[tuple[object, ...]]:
        for news in all_news:
            space, done = news.space, 0
            for position, trail in (*news.trails, (len(news.changes), None)):
                changes, done = news.changes[done:position], position
                if changes:
                    yield None, *self._charged(space, packing.pack_changes(changes, self._backings))
                if trail and trail.changes:
                    yield None, *self._charged(space, packing.pack_trail(trail, self._backings))

    def _charged(self, space: int, columns: packing.Columns) -> tuple[object, ...]:
        self._charge(space, _ROW_BYTES + len(cast(bytes, columns[-1])))
        return space, *columns

    def close(self) -> None:
        database.close(self._db)
