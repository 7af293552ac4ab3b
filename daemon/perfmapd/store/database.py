"""How the store's SQLite files are made, read and left."""

import os
import sqlite3
from contextlib import suppress
from pathlib import Path


def create(path: Path, schema: str) -> sqlite3.Connection:
    path.touch(mode=0o600)
    db = sqlite3.connect(path)
    # Readers see whole commits, and never block us.
    db.executescript(
        "PRAGMA page_size = 4096; PRAGMA synchronous = OFF; PRAGMA journal_mode = WAL;"
        f"BEGIN; {schema} COMMIT; PRAGMA synchronous = NORMAL;"
    )
    return db


def close(db: sqlite3.Connection) -> None:
    # Out of WAL mode it is one file, and opens on read-only media. A reader who has it open
    # prevents the change, and then it stays as it is.
    with suppress(sqlite3.Error):
        db.executescript("PRAGMA busy_timeout = 200; PRAGMA journal_mode = DELETE;")
    db.close()


def read(path: Path) -> sqlite3.Connection:
    """It shows the file as it stands at the first question."""
    uri = path.absolute().as_uri() + "?mode=ro"
    if not os.access(path.parent, os.W_OK) and not Path(f"{path}-wal").exists():
        uri += "&immutable=1"  # else a file left in WAL mode wants to create others
    db = sqlite3.connect(uri, uri=True)
    db.execute("BEGIN")
    return db


def remove(path: Path) -> None:
    for suffix in ("", "-wal", "-shm"):
        Path(f"{path}{suffix}").unlink(missing_ok=True)
