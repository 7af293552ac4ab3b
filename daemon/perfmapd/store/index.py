"""A segment's SQLite index: its tables, and their writer."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from perfmapd.maps.facts import Facts
from perfmapd.maps.mapping import EXECUTE, Backing
from perfmapd.store.summary import Summary

_SCHEMA = """
CREATE TABLE summary (id INTEGER PRIMARY KEY, json TEXT);
CREATE TABLE processes (
    id INTEGER PRIMARY KEY, pid INT, ppid INT, comm TEXT, seen_ns INT, started_ns INT, ended_ns INT
);
CREATE INDEX processes_by_pid ON processes (pid);
CREATE TABLE thread_names (
    process INT, tid INT, since_ns INT, comm TEXT, PRIMARY KEY (process, tid, since_ns)
) WITHOUT ROWID;
CREATE TABLE identities (
    process INT, since_ns INT, json TEXT, inherited INT, PRIMARY KEY (process, since_ns)
) WITHOUT ROWID;
CREATE TABLE spaces (id INTEGER PRIMARY KEY, process INT, parent INT, born_ns INT, died_ns INT);
CREATE INDEX spaces_by_process ON spaces (process);
CREATE TABLE doubts (
    space INT, cause TEXT, since_ns INT, until_ns INT, PRIMARY KEY (space, cause, since_ns)
) WITHOUT ROWID;
CREATE TABLE backings (id INTEGER PRIMARY KEY, device INT, inode INT, path BLOB);
CREATE TABLE lifetimes (
    space INT, executable INT, born_ns INT, start INT, size INT, offset INT, perms INT,
    backing INT, reported_ns INT, died_ns INT, ending INT,
    PRIMARY KEY (space, executable, born_ns, start)
) WITHOUT ROWID;
CREATE TABLE images (
    key TEXT, id INT, first_ns INT, last_ns INT, file TEXT, problem TEXT, PRIMARY KEY (key, id)
) WITHOUT ROWID;
"""


class Image(NamedTuple):
    """Says which secured file shows the code of `key`, if that was mapped between two times."""

    key: str
    id: int
    first_ns: int
    last_ns: int
    file: str | None  # in the vault
    problem: str | None  # why there is no file


VDSO_KEY = "vdso"
KERNEL_KEY_PREFIX = "kernel:"


def file_key(backing: Backing) -> str:
    return f"file:{backing.device}:{backing.inode}"


def kernel_key(name: str, start: int, end: int) -> str:
    return f"{KERNEL_KEY_PREFIX}{start:x}:{end:x}:{name}"


def parse_kernel_key(key: str) -> tuple[str, int, int]:
    _, start, end, name = key.split(":", 3)
    return name, int(start, 16), int(end, 16)


def _signed(value: int) -> int:
    """SQLite has no unsigned integers."""
    return value - (value >> 63 << 64)


class IndexWriter:
    def __init__(self, path: Path) -> None:
        self._backings: dict[Backing, int] = {}
        path.touch(mode=0o600)
        self._db = sqlite3.connect(path)
        # Readers see whole commits, and never block us.
        self._db.executescript(
            "PRAGMA page_size = 4096; PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF;"
            f"BEGIN; {_SCHEMA} COMMIT; PRAGMA synchronous = NORMAL;"
        )

    def commit(self, facts: Facts, images: Iterable[Image], summary: Summary) -> None:
        document = summary._asdict() | {
            "setup": summary.setup._asdict(),
            "totals": summary.totals._asdict(),
        }
        identities = (
            (fact.process, fact.since_ns, json.dumps(fact.identity._asdict()), fact.inherited)
            for fact in facts.identities
        )
        new_backings: list[tuple[object, ...]] = []
        with self._db:
            self._put("summary", 2, [(0, json.dumps(document))])
            self._put("processes", 7, facts.processes)
            self._put("thread_names", 4, facts.thread_names)
            self._put("identities", 4, identities)
            self._put("spaces", 5, facts.spaces)
            self._put("doubts", 4, facts.doubts)
            self._put("lifetimes", 11, self._lifetime_rows(facts, new_backings))
            self._put("backings", 4, new_backings)
            self._put("images", 6, images)

    def _put(self, table: str, width: int, rows: Iterable[tuple[object, ...]]) -> None:
        self._db.executemany(f"REPLACE INTO {table} VALUES ({','.join('?' * width)})", rows)

    def _lifetime_rows(
        self, facts: Facts, new_backings: list[tuple[object, ...]]
    ) -> Iterator[tuple[int, ...]]:
        backings = self._backings
        for space, lifetimes in facts.lifetimes:
            for (start, end, offset, perms, backing, born, reported), died, ending in lifetimes:
                if (number := backings.get(backing)) is None:
                    number = backings[backing] = len(backings)
                    new_backings.append((number, backing[0], _signed(backing[1]), backing[2]))
                size, executable = end - start, 1 if perms & EXECUTE else 0
                if (start | offset) >> 63:
                    start, offset = _signed(start), _signed(offset)
                yield (
                    space, executable, born, start, size, offset, perms,
                    number, reported, died, int(ending),
                )  # fmt: skip

    def close(self) -> None:
        # Out of WAL mode the index is one file, and opens on read-only media. A reader who has it
        # open prevents the change, and then it stays as it is.
        with suppress(sqlite3.Error):
            self._db.executescript("PRAGMA busy_timeout = 200; PRAGMA journal_mode = DELETE;")
        self._db.close()
