"""Reads one segment, which needs no other."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from perfmapd.model.changes import Change
from perfmapd.model.events import PfnsRead
from perfmapd.model.facts import (
    EVERY_SPACE,
    Cause,
    IdentityFact,
    InexactInterval,
    Label,
    MmBinding,
    Ownership,
    ProcessFact,
    SpaceFact,
    ThreadName,
)
from perfmapd.model.mapping import (
    EXECUTE,
    FOREVER,
    SMALLEST_PAGE_BITS,
    Backing,
    Lifetime,
    Mapping,
    backing_of,
)
from perfmapd.model.memory import Extent
from perfmapd.native.samples import SampleBlock
from perfmapd.store import database, layout, packing
from perfmapd.store.index import KERNEL_KEY_PREFIX, SCHEMA, Image
from perfmapd.store.journal import identity_from
from perfmapd.store.sample_file import EXPIRED, SampleFile
from perfmapd.store.summary import Ending, Summary, read_summary

_UNSIGNED = 2**64 - 1


class ChangeBatch(NamedTuple):
    """Some changes to one space, from one commit. Later batches have higher ids."""

    id: int
    space: int
    first_ns: int
    last_ns: int
    first_page: int
    last_page: int

    def may_cover(self, address: int) -> bool:
        return self.first_page <= address >> SMALLEST_PAGE_BITS <= self.last_page


class Segment:
    """A segment's summary, samples and index.

    With no index it still has its samples, but nothing to name them by.
    """

    def __init__(self, folder: Path, damage: list[str], may_be_starting: bool = False) -> None:
        """Raises LaterFormatError or, with no summary, OSError, ValueError or sqlite3.Error."""
        self._folder, self._damage = folder, damage
        self.number = int(folder.name)
        self._connection: sqlite3.Connection | None = None
        self._is_bare = False
        self._backings: dict[int, Backing] = {}
        self.summary = self._read_summary(may_be_starting)
        self._samples = SampleFile(folder, self.summary.sample_bytes, damage)

    def _read_summary(self, may_be_starting: bool) -> Summary:
        own = read_summary(self._folder)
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
            self._connection.executescript(SCHEMA)
        return self._connection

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
        if self._connection:
            self._connection.close()
            self._connection = None

    def whole_summary(self) -> Summary:
        """Gives the summary, with the samples that were stored since the last commit."""
        return self.summary if self.summary.ending else self._samples.add_to(self.summary)

    def sample_blocks(self, since_ns: int, until_ns: int) -> Iterator[SampleBlock]:
        """Yields the blocks that may hold samples from between these times."""
        return self._samples.between(since_ns, until_ns)

    def block_count(self, since_ns: int, until_ns: int) -> int:
        return len(self._samples.blocks_between(since_ns, until_ns))

    def processes(self, pid: int | None = None) -> list[ProcessFact]:
        where, arguments = ("", ()) if pid is None else ("WHERE pid = ?", (pid,))
        rows = self._db.execute(f"SELECT * FROM processes {where} ORDER BY id", arguments)
        return list(map(ProcessFact._make, rows))

    def thread_names(self, process: int) -> list[ThreadName]:
        query = "SELECT * FROM thread_names WHERE process = ? ORDER BY since_ns"
        return list(map(ThreadName._make, self._db.execute(query, (process,))))

    def identities(self, process: int) -> list[IdentityFact]:
        query = "SELECT since_ns, json FROM identities WHERE process = ? ORDER BY since_ns"
        return [
            IdentityFact(process, since_ns, identity_from(json.loads(text)))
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

    def lineage(self, space: int) -> list[SpaceFact]:
        """Lists the space and its ancestors, as far as it inherited mappings from them."""
        line: list[SpaceFact] = []
        next_id: int | None = space
        while next_id is not None and (not line or next_id < line[-1].id):
            row = self._db.execute("SELECT * FROM spaces WHERE id = ?", (next_id,)).fetchone()
            line.append(SpaceFact._make(row))
            next_id = line[-1].parent
        return line

    def spaces(self) -> Iterator[SpaceFact]:
        return map(SpaceFact._make, self._db.execute("SELECT * FROM spaces"))

    def inexact_intervals(self, space: int) -> list[InexactInterval]:
        query = "SELECT cause, since_ns, until_ns FROM doubts WHERE space IN (?, ?)"
        return [
            InexactInterval(space, Cause(cause), since_ns, until_ns)
            for cause, since_ns, until_ns in self._db.execute(query, (space, EVERY_SPACE))
        ]

    def lifetimes(
        self, space: int, code_only: bool, since_ns: int = 0, until_ns: int = FOREVER
    ) -> list[Lifetime]:
        """Lists at least the mappings that were alive at some time between the two.

        They are not clipped to the life of the space: an inherited one was born before it.
        """
        line = self.lineage(space)
        inherited: dict[tuple[int, int], Lifetime] = {}
        while True:
            holder = line.pop()
            first_ns, last_ns = (line[-1].born_ns,) * 2 if line else (since_ns, until_ns)
            # A space has a row for an inherited mapping only if it ended it.
            own = self._own_lifetimes(holder, code_only, first_ns, last_ns)
            found = inherited | {(life.mapping.born_ns, life.mapping.start): life for life in own}
            if not line:
                return list(found.values())
            inherited = {
                key: Lifetime(life.mapping)
                for key, life in found.items()
                if life.mapping.born_ns <= first_ns < life.died_ns
            }

    def _own_lifetimes(
        self, space: SpaceFact, code_only: bool, since_ns: int, until_ns: int
    ) -> Iterator[Lifetime]:
        rows = self._db.execute(
            "SELECT born_ns, start, size, offset, perms, backing, reported_ns, died_ns "
            "FROM lifetimes WHERE space = ? AND executable IN (?, 1) AND born_ns <= ? "
            "AND (died_ns > ? OR born_ns <= ?)",
            (space.id, int(code_only), until_ns, since_ns, space.born_ns),
        )
        for born, start, size, offset, perms, number, reported, died in rows:
            start, offset, backing = start & _UNSIGNED, offset & _UNSIGNED, self._backing(number)
            yield Lifetime(
                Mapping(start, start + size, offset, perms, backing, born, reported), died
            )
        blobs = self._db.execute(
            "SELECT packed, count FROM fleeting "
            "WHERE space = ? AND executable IN (?, 1) AND last_ns > ? AND first_ns <= ?",
            (space.id, int(code_only), since_ns, until_ns),
        )
        for packed, count in blobs:
            lives = packing.unpack_fleeting(packed, count, self._backing, since_ns, until_ns)
            yield from (life for life in lives if life.mapping.perms & EXECUTE or not code_only)

    def fixed_mappings(self) -> tuple[Mapping, ...]:
        """Gives what the kernel puts in every process with no event: [vsyscall], if it has that."""
        rows = self._db.execute(  # a start in the kernel's half is stored as negative
            "SELECT DISTINCT start, size, perms, path FROM lifetimes "
            "JOIN backings ON backings.id = backing WHERE start < 0"
        )
        return tuple(
            Mapping(
                start & _UNSIGNED, start + size & _UNSIGNED, 0, perms, Backing(0, 0, path), 0, 0
            )
            for start, size, perms, path in rows
        )

    def batches(self, space: int, since_ns: int, until_ns: int) -> list[ChangeBatch]:
        return self._batches(
            "space = ? AND last_ns >= ? AND first_ns <= ?", space, since_ns, until_ns
        )

    def batches_after(self, id: int) -> list[ChangeBatch]:
        return self._batches("id > ?", id)

    def latest_batch(self) -> int:
        return self._db.execute("SELECT max(id) FROM changes").fetchone()[0] or 0

    def _batches(self, condition: str, *arguments: int) -> list[ChangeBatch]:
        query = (
            f"SELECT {', '.join(ChangeBatch._fields)} FROM changes WHERE {condition} ORDER BY id"
        )
        return list(map(ChangeBatch._make, self._db.execute(query, arguments)))

    def changes(self, batch: ChangeBatch, address: int | None = None) -> list[Change]:
        """Lists a batch's changes in the order they were made.

        That is the order of time, except for what was learnt late.
        """
        if address is not None and not batch.may_cover(address):
            return []
        query = "SELECT packed, count FROM changes WHERE id = ?"
        packed, count = self._db.execute(query, (batch.id,)).fetchone()
        return packing.unpack_changes(packed, count, self._backing, address)

    def changes_in_order(
        self, space: int, since_ns: int, until_ns: int, address: int | None = None
    ) -> Iterator[Change]:
        """Yields at least the changes between two times, in time order.

        Batches overlap where something was learnt late.
        """
        waiting: list[Change] = []
        for batch in sorted(self.batches(space, since_ns, until_ns), key=attrgetter("first_ns")):
            yield from (change for change in waiting if change.time_ns < batch.first_ns)
            waiting = [change for change in waiting if change.time_ns >= batch.first_ns]
            waiting = sorted(waiting + self.changes(batch, address), key=attrgetter("time_ns"))
        yield from waiting

    def memory(self, space: int) -> Iterator[Extent]:
        """Yields what a space with no parent held before its first change here."""
        for row in self._db.execute("SELECT packed, count FROM memory WHERE space = ?", (space,)):
            yield from packing.unpack_memory(*row)

    def labels(self, space: int) -> list[Label]:
        query = "SELECT * FROM labels WHERE space = ? ORDER BY seen_ns"
        return [Label._make(row[1:]) for row in self._db.execute(query, (space,))]

    def pfn_readings(self, since_ns: int, until_ns: int) -> Iterator[PfnsRead]:
        """Yields the readings of pagemap between two times, in time order."""
        query = "SELECT * FROM sightings WHERE since_ns >= ? AND until_ns <= ? ORDER BY since_ns"
        for pid, since, until, count, packed in self._db.execute(query, (since_ns, until_ns)):
            yield PfnsRead(until, pid, since, until, list(packing.unpack_pfns(packed, count)))

    def _backing(self, number: int) -> Backing:
        if number not in self._backings:
            query = "SELECT * FROM backings WHERE id = ?"
            _, device, inode, *rest = self._db.execute(query, (number,)).fetchone()
            self._backings[number] = backing_of(device, inode & _UNSIGNED, *rest)
        return self._backings[number]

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
