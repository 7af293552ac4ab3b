"""Takes out of a run's listings the names that no remaining segment can need."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from perfmapd.maps.announcements import IMAGES, JITDUMP
from perfmapd.maps.mapping import FOREVER
from perfmapd.maps.ranges import Ranges
from perfmapd.store import database
from perfmapd.store.listings import ROW_BYTES
from perfmapd.store.segment import Segment
from perfmapd.times import SECOND

_WORTH_SIFTING = 64 << 10  # of one listing
_ROWS_A_COMMIT, _PAGES_A_COMMIT = 1000, 64
_OLD = "FROM announcements WHERE listing = ? AND seen_ns < ?"
_WANTED = """
WITH RECURSIVE wanted(id) AS (
    SELECT id FROM listings WHERE until_ns >= ?
    UNION SELECT parent FROM listings JOIN wanted USING (id) WHERE parent NOTNULL
) DELETE FROM listings WHERE id NOT IN wanted
"""

Span = tuple[int, int]


def _cut(_: Span, start: int, end: int) -> Span:
    return start, end


def _cover(spans: Ranges[Span], start: int, end: int) -> bool:
    """Adds a span, and says whether all of it was there already."""
    touching = list(spans.within(start - 1, end + 1))
    if any(low <= start and end <= high for low, high in touching):
        return True
    if touching:
        start, end = min(start, touching[0][0]), max(end, touching[-1][1])
    spans.swap(start, end, (start, end), _cut)
    return False


def _moved_from(segment: Segment, pid: int) -> Ranges[Span]:
    """Memory takes its names along, so later names for its old addresses do not replace them."""
    spans: Ranges[Span] = Ranges()
    for process in segment.processes(pid):
        for tenancy in segment.tenancies(process.id):
            for start, end, _, _, shift, *_ in segment.memory(tenancy.space):
                if shift:
                    _cover(spans, start - shift, end - shift)
    return spans


class Expiry:
    def __init__(self) -> None:
        self._kept: dict[int, int] = {}  # by listing: how many old names its last sifting left
        self._path: Path | None = None

    def apply(self, path: Path, oldest: Segment) -> None:
        """Raises sqlite3.Error."""
        if path != self._path:
            self._path, self._kept = path, {}
        horizon_ns = oldest.summary.started_ns - SECOND
        with closing(database.edit(path)) as db:
            with db:
                db.execute(f"PRAGMA user_version = {oldest.number}")
                db.execute(_WANTED, (horizon_ns,))
            ended = "SELECT listing FROM charges WHERE listing NOT IN (SELECT id FROM listings)"
            with db:
                for table in ("announcements", "files", "charges"):
                    db.execute(f"DELETE FROM {table} WHERE listing IN ({ended})")
            self._sift_all(db, horizon_ns, lambda pid: _moved_from(oldest, pid))
            while db.execute("PRAGMA freelist_count").fetchone()[0]:
                db.executescript(
                    f"PRAGMA incremental_vacuum({_PAGES_A_COMMIT}); PRAGMA wal_checkpoint;"
                )
            db.executescript("PRAGMA busy_timeout = 50; PRAGMA wal_checkpoint(TRUNCATE);")

    def _sift_all(
        self, db: sqlite3.Connection, horizon_ns: int, moved_from: Callable[[int], Ranges[Span]]
    ) -> None:
        """Each time that a listing's old names have grown by a quarter, which bounds the work."""
        query = "SELECT DISTINCT id, pid FROM charges JOIN listings ON id = listing WHERE bytes > ?"
        earlier, self._kept = self._kept, {}
        for listing, pid in db.execute(query, (_WORTH_SIFTING,)).fetchall():
            # A child has the names that held at its fork.
            forks = "SELECT min(forked_ns) FROM listings WHERE parent = ?"
            forked_ns = db.execute(forks, (listing,)).fetchone()[0] or FOREVER
            before_ns = min(horizon_ns, forked_ns - SECOND)
            ((count,),) = db.execute(f"SELECT count(*) {_OLD}", (listing, before_ns))
            if count > 1.25 * (kept := earlier.get(listing, 0)):
                replaced = sorted(_replaced(db, listing, before_ns, moved_from(pid)))
                for at in range(0, len(replaced), _ROWS_A_COMMIT):
                    _remove(db, listing, replaced[at : at + _ROWS_A_COMMIT])
                kept = count - len(replaced)
            self._kept[listing] = kept


_Row = tuple[int, int, int, int]  # scale, start, serial and cost


def _replaced(
    db: sqlite3.Connection, listing: int, before_ns: int, moved: Ranges[Span]
) -> Iterator[_Row]:
    """Those of which every byte had been given another name, by the same kind of source."""
    query = (
        "SELECT scale, start, serial, size, source, length(name) + length(detail) "
        f"{_OLD} ORDER BY seen_ns DESC, serial DESC"
    )
    named: dict[tuple[bool, bool], Ranges[Span]] = {}
    for scale, start, serial, size, source, length in db.execute(query, (listing, before_ns)):
        spans = named.setdefault((source in IMAGES, source == JITDUMP), Ranges())
        end = start + size
        if size and _cover(spans, start, end) and not any(moved.within(start, end)):
            yield scale, start, serial, ROW_BYTES + length


def _remove(db: sqlite3.Connection, listing: int, rows: list[_Row]) -> None:
    cost = sum(row[3] for row in rows)
    with db:
        db.executemany(
            "DELETE FROM announcements WHERE (listing, scale, start, serial) = (?,?,?,?)",
            ((listing, *row[:3]) for row in rows),
        )
        db.execute(
            "UPDATE charges SET bytes = max(bytes - ?1, 0) WHERE listing = ?2 "
            "AND owner = (SELECT max(owner) FROM charges WHERE listing = ?2)",
            (cost, listing),
        )
