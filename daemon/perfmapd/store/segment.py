"""Reads one segment, which needs no other."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from perfmapd.model.events import Identity, PfnsRead
from perfmapd.model.facts import (
    CommandFact,
    IdentityFact,
    MmBinding,
    Ownership,
    ProcessFact,
    ThreadName,
)
from perfmapd.model.frames import FUNCTION_KINDS, FrameKind
from perfmapd.model.mapping import FOREVER
from perfmapd.model.signals import Signal, Trait
from perfmapd.native.samples import SampleBlock
from perfmapd.store import database, layout
from perfmapd.store.index import KERNEL_KEY_PREFIX, LATER_TABLES, SCHEMA, Image
from perfmapd.store.journal import identity_from
from perfmapd.store.maps import packing
from perfmapd.store.maps.history import MapHistory
from perfmapd.store.sample_file import EXPIRED, SampleFile
from perfmapd.store.summary import Ending, Summary, read_summary


@lru_cache(1024)
def _identity(text: str) -> Identity:
    return identity_from(json.loads(text))


class Segment:
    """A segment's summary, samples and index.

    With no index it still has its samples, but nothing to name them by.
    """

    def __init__(
        self,
        folder: Path,
        damage: list[str],
        may_be_starting: bool = False,
        remembers: bool = False,
    ) -> None:
        """Raises LaterFormatError or, with no summary, OSError, ValueError or sqlite3.Error."""
        self._folder, self._damage = folder, damage
        self.number = int(folder.name)
        self._connection: sqlite3.Connection | None = None
        self._is_bare = False
        self._history: MapHistory | None = None
        self.summary = self._read_summary(may_be_starting, remembers)
        self._samples = SampleFile(folder / layout.SAMPLES, self.summary.sample_bytes, damage)
        self._map_stacks = SampleFile(folder / layout.MAP_STACKS, 0, damage)
        self._waits = SampleFile(folder / layout.WAITS, 0, damage)

    def _read_summary(self, may_be_starting: bool, remembers: bool) -> Summary:
        own = read_summary(self._folder, remembers)
        # The run that ended it after a crash may have been unable to open its index.
        if own and own.ending and (own.tracked_ns, own.ending) != (own.started_ns, Ending.CRASHED):
            return own
        try:
            self._connection, text = self._open()
            indexed = Summary.decode(text)
        except (sqlite3.Error, ValueError):
            self.close()
            if not own or (may_be_starting and not own.ending):
                raise
            return own
        if own and own.ending:
            return own._replace(tracked_ns=indexed.tracked_ns, clock_syncs=indexed.clock_syncs)
        return indexed

    def _open(self) -> tuple[sqlite3.Connection, str]:
        db = database.read(self._folder / layout.INDEX)
        with database.closed_on_failure(db):
            ((text,),) = db.execute("SELECT json FROM summary")
            if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'sheets'").fetchone():
                for table in LATER_TABLES.replace("CREATE", "CREATE TEMP").split(";"):
                    db.execute(table)
        return db, text

    @property
    def _db(self) -> sqlite3.Connection:
        if not self._connection and not self._is_bare:
            try:
                self._connection, _ = self._open()
            except (sqlite3.Error, ValueError) as error:
                self._give_up_index(error)
        if not self._connection:
            self._connection = sqlite3.connect(":memory:")
            self._connection.executescript(SCHEMA + LATER_TABLES)
        return self._connection

    @property
    def history(self) -> MapHistory:
        self._history = self._history or MapHistory(lambda: self._db, self.summary)
        return self._history

    def _give_up_index(self, cause: object) -> None:
        self.close()
        self._is_bare = True
        if self._folder.exists():
            index = self._folder / layout.INDEX
            self._damage.append(f"{index} cannot be read, so its samples have no names: {cause}")
        else:
            self._damage.append(EXPIRED)

    def give_up_index_if_damaged(self) -> bool:
        """Checks the index, if it is open, and goes on without it if it is damaged."""
        if not self._connection or self._is_bare:
            return False
        with suppress(sqlite3.Error):
            if self._connection.execute("PRAGMA quick_check(1)").fetchone() == ("ok",):
                return False
        self._give_up_index("it is damaged")
        return True

    def close(self) -> None:
        """Gives back the descriptors. The segment opens again if it is asked more."""
        self._history = None
        if self._connection:
            self._connection.close()
            self._connection = None

    def whole_summary(self) -> Summary:
        """Gives the summary, with the samples that were stored since the last commit."""
        return self.summary if self.summary.ending else self._samples.add_to(self.summary)

    def sample_blocks(self, since_ns: int, until_ns: int) -> Iterator[SampleBlock]:
        """Yields the blocks that may hold samples from between these times."""
        return self._samples.between(since_ns, until_ns)

    def wait_blocks(self, since_ns: int, until_ns: int) -> Iterator[SampleBlock]:
        """Yields the blocks that may hold waits that overlap these times, or wakers."""
        has_file = self.summary.setup.wait_source
        return self._waits.between(since_ns, until_ns) if has_file else iter(())

    def block_count(self, since_ns: int, until_ns: int) -> int:
        return len(self._samples.blocks_between(since_ns, until_ns))

    def stack_blocks(self, times: Sequence[int]) -> Iterator[SampleBlock]:
        """Yields the blocks that may hold map stacks from any of these times, which are sorted."""
        return self._map_stacks.at_any_of(times) if self._has_stack_file else iter(())

    def stack_blocks_between(self, since_ns: int, until_ns: int) -> Iterator[SampleBlock]:
        return self._map_stacks.between(since_ns, until_ns) if self._has_stack_file else iter(())

    @property
    def _has_stack_file(self) -> bool:
        return self.summary.setup.reports_crashes

    def crashes(self) -> list[tuple[ProcessFact, Signal]]:
        """Lists the signals of each crash: any handled fault, and then the fatal one."""
        query = (
            "SELECT crashes.*, processes.* FROM crashes JOIN processes ON id = process "
            "ORDER BY crashes.rowid"
        )
        return [
            (
                ProcessFact._make(fact),
                Signal(tid, time_ns, number, code, address % 2**64, pc % 2**64, Trait(traits)),
            )
            for _, tid, time_ns, number, code, address, pc, traits, *fact in self._db.execute(query)
        ]

    def processes(self, pid: int | None = None) -> list[ProcessFact]:
        where, arguments = ("", ()) if pid is None else ("WHERE pid = ?", (pid,))
        rows = self._db.execute(f"SELECT * FROM processes {where} ORDER BY id", arguments)
        return list(map(ProcessFact._make, rows))

    def thread_names(self, process: int) -> list[ThreadName]:
        query = "SELECT * FROM thread_names WHERE process = ? ORDER BY since_ns"
        return list(map(ThreadName._make, self._db.execute(query, (process,))))

    def commands(self, process: int) -> list[CommandFact]:
        query = "SELECT * FROM commands WHERE process = ? ORDER BY since_ns"
        return list(map(CommandFact._make, self._db.execute(query, (process,))))

    def identities(self, process: int) -> list[IdentityFact]:
        query = (  # format 1 has the text in the place of its number
            "SELECT since_ns, coalesce(texts.json, own.json) FROM identities own "
            "LEFT JOIN identity_texts texts ON id = own.json WHERE process = ? ORDER BY since_ns"
        )
        return [
            IdentityFact(process, since_ns, _identity(text))
            for since_ns, text in self._db.execute(query, (process,))
        ]

    def ownerships(self, uid: int, gid: int) -> list[Ownership]:
        query = "SELECT * FROM ownerships WHERE uid = ? AND gid = ? ORDER BY process, since_ns"
        return list(map(Ownership._make, self._db.execute(query, (uid, gid))))

    def mm_bindings(self, process: int) -> list[MmBinding]:
        query = "SELECT * FROM tenancies WHERE process = ? ORDER BY since_ns"
        return list(map(MmBinding._make, self._db.execute(query, (process,))))

    def mm_users(self, space: int, since_ns: int, until_ns: int) -> list[tuple[int, MmBinding]]:
        """Lists the bindings of a space between two times, each with its process's pid."""
        rows = self._db.execute(
            "SELECT pid, tenancies.* FROM tenancies JOIN processes ON id = process "
            "WHERE space = ? AND until_ns >= ? AND since_ns <= ?",
            (space, since_ns, until_ns),
        )
        return [(pid, MmBinding._make(rest)) for pid, *rest in rows]

    def last_use(self, space: int) -> int:
        """Gives until when any process used a space."""
        query = "SELECT max(until_ns) FROM tenancies WHERE space = ?"
        return self._db.execute(query, (space,)).fetchone()[0] or 0

    def pfn_readings(self, since_ns: int, until_ns: int) -> Iterator[PfnsRead]:
        """Yields the readings of pagemap between two times, in time order."""
        query = "SELECT * FROM sightings WHERE since_ns >= ? AND until_ns <= ? ORDER BY since_ns"
        for pid, since, until, count, packed in self._db.execute(query, (since_ns, until_ns)):
            yield PfnsRead(until, pid, since, until, list(packing.unpack_pfns(packed, count)))

    def function(self, number: int) -> tuple[str, str, FrameKind] | None:
        """Gives the name, the file and the kind of a runtime's function."""
        query = "SELECT name, file, kind FROM functions WHERE id = ? AND kind BETWEEN 0 AND ?"
        found = self._db.execute(query, (number, len(FUNCTION_KINDS) - 1)).fetchone()
        return (found[0], found[1], FUNCTION_KINDS[found[2]]) if found else None

    def images(self, key: str) -> list[Image]:
        query = "SELECT * FROM images WHERE key = ? ORDER BY id"
        return [Image(*row) for row in self._db.execute(query, (key,))]

    def kernel_images(self) -> list[Image]:
        query = "SELECT * FROM images WHERE key GLOB ? ORDER BY id"
        return [Image(*row) for row in self._db.execute(query, (KERNEL_KEY_PREFIX + "*",))]

    def write_times(self) -> set[int]:
        """Gives the times at which captured files were written to. Format 1 has none."""
        rows = self._db.execute("SELECT * FROM images")
        return {Image(*row).written_ns for row in rows} - {FOREVER}
