"""A segment's SQLite index: its tables, and their writer."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from perfmapd.model.facts import Facts, SpaceNews
from perfmapd.model.mapping import EXECUTE, FOREVER, Backing
from perfmapd.store import database, packing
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
    process INT, since_ns INT, json TEXT, PRIMARY KEY (process, since_ns)
) WITHOUT ROWID;
CREATE TABLE ownerships (
    process INT, since_ns INT, until_ns INT, uid INT, gid INT, is_open INT,
    PRIMARY KEY (process, since_ns)
) WITHOUT ROWID;
CREATE TABLE spaces (id INTEGER PRIMARY KEY, parent INT, born_ns INT, met_ns INT, heap INT);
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
CREATE TABLE memory (space INTEGER PRIMARY KEY, count INT, packed BLOB);
CREATE TABLE labels (space INT, born_ns INT, first INT, low INT, high INT, name BLOB, seen_ns INT);
CREATE INDEX labels_by_space ON labels (space);
CREATE TABLE sightings (pid INT, since_ns INT, until_ns INT, count INT, packed BLOB);
CREATE TABLE images (
    key TEXT, id INT, first_ns INT, last_ns INT, file TEXT, problem TEXT, written_ns INT,
    PRIMARY KEY (key, id)
) WITHOUT ROWID;
"""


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
    opened = [i for i in fitting if i.file or i.problem in (BEING_COPIED, NOT_ELF)]
    # One that was made for this very mapping overrides one that only spans it.
    opened = [image for image in opened if image.first_ns == image.last_ns] or opened
    if len({image.file for image in opened if image.file}) > 1:
        return None  # two versions of the file claim the moment
    copied = [image for image in opened if image.file]
    return (copied or opened or fitting)[-1] if fitting else None


def kernel_key(name: str, start: int, end: int) -> str:
    return f"{KERNEL_KEY_PREFIX}{start:x}:{end:x}:{name}"


def parse_kernel_key(key: str) -> tuple[str, int, int]:
    _, start, end, name = key.split(":", 3)
    return name, int(start, 16), int(end, 16)


def _signed(value: int) -> int:
    """Reinterprets 64 bits as signed, since SQLite has no unsigned integers."""
    return value - (value >> 63 << 64)


class _Numbers(dict[Backing, int]):
    """Numbers each backing when it is first looked up."""

    def __init__(self) -> None:
        self.new_rows: list[tuple[object, ...]] = []

    def __missing__(self, backing: Backing) -> int:
        self[backing] = number = len(self)
        self.new_rows.append((number, backing.device, _signed(backing.inode), *backing[2:]))
        return number


class IndexWriter:
    """Creates a segment's index, and adds the tracker's facts to it."""

    def __init__(self, path: Path, log_bytes: int = database.LARGEST_LOG) -> None:
        self._backings = _Numbers()
        self._db = database.create(path, SCHEMA, log_bytes)

    def commit(self, facts: Facts, images: Iterable[Image], summary: Summary) -> None:
        """Stores the facts, the images and the summary in one transaction."""
        identities = ((*fact[:2], json.dumps(fact.identity)) for fact in facts.identities)
        memory = ((n.space, len(n.held), packing.pack_memory(n.held)) for n in facts.news if n.held)
        pfn_readings = (
            (pid, since_ns, until_ns, len(pfns), packing.pack_pfns(pfns))
            for _, pid, since_ns, until_ns, pfns in facts.pfn_readings
        )
        with self._db:
            self._put("summary", 2, [(0, summary.encode())])
            self._put("processes", 7, facts.processes)
            self._put("thread_names", 4, facts.thread_names)
            self._put("identities", 3, identities)
            self._put("ownerships", 6, {fact[:2]: fact for fact in facts.ownerships}.values())
            self._put("spaces", 5, facts.spaces)
            self._put("tenancies", 4, facts.mm_bindings)
            self._put("doubts", 4, facts.inexact_intervals)
            self._put("lifetimes", 10, self._lifetime_rows(facts.news))
            self._put("fleeting", 6, self._fleeting_rows(facts.news))
            self._put("changes", 8, self._change_rows(facts.news))
            self._put("memory", 3, memory)
            self._put("backings", 8, self._backings.new_rows)
            self._put("labels", 7, ((space, *label) for space, label in facts.labels))
            self._put("sightings", 5, pfn_readings)
            self._put("images", 7, images)
        self._backings.new_rows.clear()

    def _put(self, table: str, width: int, rows: Iterable[tuple[object, ...]]) -> None:
        if rows := list(rows):
            self._db.executemany(f"REPLACE INTO {table} VALUES ({','.join('?' * width)})", rows)

    def _lifetime_rows(self, all_news: list[SpaceNews]) -> Iterator[tuple[int, ...]]:
        numbers = self._backings
        for space, begun, ended, *_ in all_news:
            gone = {id(mapping) for _, mappings in ended for mapping in mappings}
            lasting = [mapping for mapping in begun if id(mapping) not in gone]
            for died, mappings in (*ended, (FOREVER, lasting)):
                for start, end, offset, perms, backing, born, reported in mappings:
                    if born == died:
                        continue  # it never was, and its successor may have its key
                    size, executable = end - start, 1 if perms & EXECUTE else 0
                    if (start | offset) >> 63:
                        start, offset = _signed(start), _signed(offset)
                    number = numbers[backing]
                    yield (
                        space,
                        executable,
                        born,
                        start,
                        size,
                        offset,
                        perms,
                        number,
                        reported,
                        died,
                    )

    def _fleeting_rows(self, all_news: list[SpaceNews]) -> Iterator[tuple[object, ...]]:
        for news in all_news:
            for _, trail in news.trails:
                if trail.fleeting:
                    yield news.space, *packing.pack_fleeting(trail, self._backings)

    def _change_rows(self, all_news: list[SpaceNews]) -> Iterator[tuple[object, ...]]:
        for news in all_news:
            done = 0
            for position, trail in (*news.trails, (len(news.changes), None)):
                changes, done = news.changes[done:position], position
                if changes:
                    yield None, news.space, *packing.pack_changes(changes, self._backings)
                if trail and trail.changes:
                    yield None, news.space, *packing.pack_trail(trail, self._backings)

    def close(self) -> None:
        database.close(self._db)
