"""Drops from a finished segment all that some users have there and no sample needs.

That is the history of their data mappings with its stacks, and their processes and threads that
came and went with no sample. What explains the segment's last crashes stays. The rest is copied to
new files, so a reader or a power cut meets the old or the new, whole.
"""

import errno
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from contextlib import closing
from itertools import chain
from pathlib import Path

from perfmapd.model.facts import Cause
from perfmapd.model.mapping import FOREVER
from perfmapd.model.ranges import RangeUnion
from perfmapd.native.samples import SampleStore
from perfmapd.store import database, layout
from perfmapd.store.index import LATER_TABLES, SCHEMA
from perfmapd.store.maps import packing
from perfmapd.store.segment import Segment
from perfmapd.store.syncer import sync

_STEPS_A_CALL = 100_000  # of SQLite's, between two calls of `must_end`

_GIVEN = """
CREATE TEMP TABLE owners (uid INTEGER PRIMARY KEY);
CREATE TEMP TABLE generators (pid INTEGER PRIMARY KEY);
CREATE TEMP TABLE started (ns INT);
CREATE TEMP TABLE sampled (pid INT, tid INT, PRIMARY KEY (pid, tid));
"""
_CHOOSE = """
CREATE TEMP TABLE last_spaces AS
SELECT process, space, max(since_ns) FROM old.tenancies GROUP BY process;

-- A space stays whole if another user's has inherited its mappings, or if it crashed.
CREATE TEMP TABLE thinned (id INTEGER PRIMARY KEY);
INSERT INTO thinned WITH RECURSIVE needed(id) AS (
    SELECT parent FROM old.spaces WHERE owner NOT IN owners AND parent NOTNULL
    UNION SELECT space FROM last_spaces WHERE process IN (
        SELECT process FROM old.crashes GROUP BY process ORDER BY max(time_ns) DESC LIMIT 16
    )
    UNION SELECT parent FROM old.spaces JOIN needed USING (id) WHERE parent NOTNULL
) SELECT id FROM old.spaces WHERE owner IN owners AND id NOT IN needed;

CREATE TEMP TABLE dropped (id INTEGER PRIMARY KEY);
INSERT INTO dropped SELECT id FROM old.processes
WHERE ended_ns NOTNULL AND seen_ns > (SELECT ns FROM started)
    AND pid NOT IN (SELECT pid FROM sampled) AND pid NOT IN generators
    AND id NOT IN (SELECT process FROM old.crashes)
    AND NOT EXISTS (SELECT 1 FROM old.tenancies WHERE process = id AND space NOT IN thinned);

CREATE TEMP TABLE kept (id INTEGER PRIMARY KEY);
INSERT INTO kept WITH RECURSIVE used(id) AS (
    SELECT space FROM old.tenancies WHERE process NOT IN dropped
    UNION SELECT parent FROM old.spaces JOIN used USING (id) WHERE parent NOTNULL
) SELECT id FROM used UNION SELECT id FROM old.spaces WHERE id NOT IN thinned;
"""
_WITH_STACKS = """
SELECT DISTINCT pid FROM old.processes WHERE id IN (
    SELECT process FROM last_spaces WHERE space NOT IN thinned
    UNION SELECT process FROM old.crashes
)
"""
_WHOLE = "space NOT IN thinned"
_CODE = f"{_WHOLE} OR (executable AND space IN kept)"
# Which rows are copied, of the tables that lose some.
_KEPT_ROWS = {
    "processes": "id NOT IN dropped",
    "thread_names": """process NOT IN dropped AND (
        since_ns <= (SELECT ns FROM started)
        OR EXISTS (SELECT 1 FROM old.processes WHERE id = process
            AND (pid = tid OR (pid, tid) IN sampled))
        OR EXISTS (SELECT 1 FROM old.tenancies t WHERE t.process = thread_names.process
            AND space NOT IN thinned))""",
    "commands": "process NOT IN dropped",
    "identities": "process NOT IN dropped",
    "ownerships": "process NOT IN dropped",
    "tenancies": "process NOT IN dropped",
    "spaces": "id IN kept",
    "doubts": "space IN kept OR space = 0",
    "lifetimes": _CODE,
    "fleeting": _CODE,
    "changes": _WHOLE,
    "labels": _WHOLE,
    "slices": _WHOLE,
    "sheets": "space IN kept",
    "bundles": "owner ISNULL OR id IN (SELECT bundle FROM old.slices WHERE space NOT IN thinned)",
}


def _code_by_space(segment: Segment, pids: Iterable[int]) -> dict[int, RangeUnion]:
    """Gives, for these pids' spaces and their ancestors, where they or their heirs have code."""
    code: dict[int, set[tuple[int, int]]] = defaultdict(set)
    processes = (fact for pid in pids for fact in segment.processes(pid))
    for space in {b.space for fact in processes for b in segment.mm_bindings(fact.id)}:
        own = {life.mapping[:2] for life in segment.history.lifetimes(space, code_only=True)}
        for ancestor in segment.history.lineage(space):
            code[ancestor.id] |= own
    return {space: RangeUnion(ranges) for space, ranges in code.items()}


def _copy_changes_to_code(db: sqlite3.Connection, space: int, code: RangeUnion) -> None:
    """Keeps the changes by which JIT symbols are bound to memory: all, if any code has moved."""
    query = "SELECT id, packed, count FROM old.changes WHERE space = ? AND space IN thinned"
    rows = []
    for id, packed, count in db.execute(f"{query} AND count", (space,)):
        columns, has_moved = packing.sift_changes(packed, count, code.overlaps)
        if has_moved:
            db.execute("REPLACE INTO changes SELECT * FROM old.changes WHERE space = ?", (space,))
            return
        rows += [(id, space, *columns)] if columns else []
    db.executemany("INSERT INTO changes VALUES (?,?,?,?,?,?,?,?)", rows)


def _copy(db: sqlite3.Connection, segment: Segment, uids: Iterable[int], pids: set[int]) -> None:
    blocks = chain(segment.sample_blocks(0, FOREVER), segment.wait_blocks(0, FOREVER))
    db.executescript(_GIVEN)
    db.executemany("INSERT INTO owners VALUES (?)", zip(uids))
    db.executemany("INSERT INTO generators VALUES (?)", zip(pids))
    db.execute("INSERT INTO started VALUES (?)", (segment.summary.started_ns,))
    threads = {thread for block in blocks for thread in block.threads()}
    db.executemany("INSERT INTO sampled VALUES (?, ?)", threads)
    db.executescript(_CHOOSE)
    for (name,) in db.execute(
        "SELECT name FROM main.sqlite_master WHERE type = 'table'"
    ).fetchall():
        db.execute(f"INSERT INTO {name} SELECT * FROM old.{name} WHERE {_KEPT_ROWS.get(name, 1)}")
    db.execute(
        "REPLACE INTO doubts SELECT id, ?, 0, ? FROM thinned WHERE id IN kept",
        (Cause.EXPIRED, FOREVER),
    )
    for space, code in _code_by_space(segment, pids).items():
        _copy_changes_to_code(db, space, code)
    db.commit()


def _thin_stacks(segment: Segment, folder: Path, pids: list[int]) -> None:
    """Keeps only the map stacks of these processes."""
    draft = folder / f"{layout.MAP_STACKS}.new"
    try:
        draft.touch(mode=0o600)
        with draft.open("wb") as file:
            store = SampleStore(file.fileno())
            for block in segment.stack_blocks_between(0, FOREVER):
                store.copy(block, pids)
            store.flush()
        sync(draft)
        draft.rename(folder / layout.MAP_STACKS)
    finally:
        draft.unlink(missing_ok=True)


def thin(
    folder: Path, uids: Collection[int], jit_pids: set[int], must_end: Callable[[], bool]
) -> None:
    """Thins a segment. `jit_pids` may have JIT symbols. Raises OSError or sqlite3.Error."""
    index, draft = folder / layout.INDEX, folder / f"{layout.INDEX}.new"
    if database.log_of(index).exists():  # which the new file must not inherit
        database.close(database.edit(index))
        if database.log_of(index).exists():
            raise OSError(errno.EBUSY, "a query has its index open")
    draft.unlink(missing_ok=True)
    try:
        draft.touch(mode=0o600)
        with closing(database.edit(draft)) as db, closing(Segment(folder, [])) as segment:
            db.set_progress_handler(must_end, _STEPS_A_CALL)
            db.executescript(f"PRAGMA journal_mode = OFF; {SCHEMA} {LATER_TABLES}")
            db.execute("ATTACH ? AS old", (f"{index.absolute().as_uri()}?mode=ro",))
            _copy(db, segment, uids, jit_pids)
            pids = [pid for (pid,) in db.execute(_WITH_STACKS)]
        sync(draft)
        draft.rename(index)
        _thin_stacks(segment, folder, pids)
        sync(folder)
    finally:
        draft.unlink(missing_ok=True)
