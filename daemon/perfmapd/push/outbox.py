"""Keeps the cursor, and the batches that have been read but not yet taken by the backend."""

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from perfmapd.errors import PerfmapdError
from perfmapd.push.batch import Batch
from perfmapd.push.windows import Cursor

_APPLICATION_ID = 0x504D5055
_SCHEMA = f"""
PRAGMA locking_mode = EXCLUSIVE;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS cursor (id INTEGER PRIMARY KEY, json TEXT);
CREATE TABLE IF NOT EXISTS batches (id INTEGER PRIMARY KEY, json TEXT);
PRAGMA application_id = {_APPLICATION_ID};
COMMIT;
"""


class Outbox:
    """An SQLite file, which one process holds at a time. Each change to it is whole and synced."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._explaining():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
            self._db = sqlite3.connect(path, timeout=1)
            ((application,),) = self._db.execute("PRAGMA application_id")
            if application != _APPLICATION_ID and path.stat().st_size:
                raise sqlite3.DatabaseError("it is another program's")
            self._db.executescript(_SCHEMA)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                message = f"another push is using {self._path}.\nStop it, or give another --cursor."
            else:
                message = (
                    f"cannot keep the cursor in {self._path}: "
                    f"{getattr(error, 'strerror', None) or error}.\n"
                    "Give --cursor a file of its own, on a disk that has room."
                )
            raise PerfmapdError(message) from None

    def close(self) -> None:
        self._db.close()

    def cursor(self) -> Cursor | None:
        with self._explaining():
            found = self._db.execute("SELECT json FROM cursor").fetchone()
        return Cursor._make(json.loads(found[0])) if found else None

    def advance(self, cursor: Cursor, batches: Iterable[Batch]) -> None:
        """Moves the cursor, and adds what was read on the way."""
        with self._explaining(), self._db:
            self._db.execute("REPLACE INTO cursor VALUES (1, ?)", [json.dumps(cursor)])
            self._add(batches)

    def first(self) -> tuple[int, Batch] | None:
        with self._explaining():
            found = self._db.execute("SELECT id, json FROM batches ORDER BY id LIMIT 1").fetchone()
        return (found[0], Batch.decode(found[1])) if found else None

    def replace(self, id: int, batches: Iterable[Batch] = ()) -> None:
        """Takes a batch out, and puts in any parts of it."""
        with self._explaining(), self._db:
            self._db.execute("DELETE FROM batches WHERE id = ?", [id])
            self._add(batches)

    def _add(self, batches: Iterable[Batch]) -> None:
        rows = ([batch.encode()] for batch in batches)
        self._db.executemany("INSERT INTO batches (json) VALUES (?)", rows)
