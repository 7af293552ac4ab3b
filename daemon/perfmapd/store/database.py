"""Creates, opens and closes the store's SQLite files."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

ERRORS = (OSError, sqlite3.Error)  # of storing anything
LARGEST_LOG = 4 << 20


@contextmanager
def closed_on_failure(db: sqlite3.Connection) -> Iterator[None]:
    """Closes the connection if the block raises.

    A connection refers to itself, so one that is only dropped keeps its descriptors.
    """
    try:
        yield
    except BaseException:
        db.close()
        raise


def create(path: Path, schema: str, log_bytes: int = LARGEST_LOG) -> sqlite3.Connection:
    """Creates a database in WAL mode.

    Readers see whole commits, and never block the writer. Syncing `log_of` makes commits durable.
    """
    path.touch(mode=0o600)
    db = edit(path)
    with closed_on_failure(db):
        db.executescript(
            "PRAGMA page_size = 4096; PRAGMA journal_mode = MEMORY;"
            "PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL;"
            f"PRAGMA wal_autocheckpoint = {log_bytes // 4096};"
            f"PRAGMA journal_size_limit = {log_bytes}; BEGIN; {schema} COMMIT;"
        )
    return db


def edit(path: Path) -> sqlite3.Connection:
    """Opens an existing database for writing."""
    db = sqlite3.connect(path.absolute().as_uri() + "?mode=rw", uri=True)
    with closed_on_failure(db):
        db.executescript(
            "PRAGMA synchronous = NORMAL; PRAGMA temp_store = MEMORY; PRAGMA secure_delete = OFF;"
        )
    return db


def log_of(path: Path) -> Path:
    """Gives the path of the write-ahead log.

    Unlike the database itself, it bears no POSIX lock, which closing any descriptor would drop.
    """
    return Path(f"{path}-wal")


def is_damage(error: sqlite3.Error) -> bool:
    """Tells damage from a lack of space, memory or descriptors, which may pass."""
    return not isinstance(error, sqlite3.OperationalError) or "no such table" in str(error)


def close(db: sqlite3.Connection) -> None:
    # Out of WAL mode it is one file, and opens on read-only media. A reader who has it open
    # prevents the change, and then it stays as it is. The change is of a few bytes, and is made
    # with no rollback journal, since one that a crash left behind would keep readers out.
    with suppress(sqlite3.Error):
        db.executescript("PRAGMA busy_timeout = 200; PRAGMA journal_mode = MEMORY;")
    db.close()


def read(path: Path) -> sqlite3.Connection:
    """Opens a database for reading. It shows the file as it stands at the first statement."""
    uri = path.absolute().as_uri() + "?mode=ro"
    if not os.access(path.parent, os.W_OK) and not log_of(path).exists():
        uri += "&immutable=1"  # else a file left in WAL mode wants to create others
    db = sqlite3.connect(uri, uri=True)
    db.execute("PRAGMA temp_store = MEMORY")  # a service may write nowhere else
    db.execute("BEGIN")
    return db


def files_of(path: Path) -> list[Path]:
    """Lists the database and the files that SQLite may keep beside it."""
    return [Path(f"{path}{suffix}") for suffix in ("", "-wal", "-shm")]


def remove(path: Path) -> None:
    for file in files_of(path):
        file.unlink(missing_ok=True)
