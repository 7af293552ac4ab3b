"""Reads the history of address spaces from one segment's index."""

import sqlite3
import struct
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import NamedTuple

from perfmapd.model.changes import Change, Kind
from perfmapd.model.facts import EVERY_SPACE, Cause, InexactInterval, Label, SpaceFact
from perfmapd.model.machine import Machine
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
from perfmapd.model.packed.columns import unpack_columns
from perfmapd.model.packed.sheets import extents_in, mappings_in
from perfmapd.store.maps import packing
from perfmapd.store.maps.life_table import LifeTable
from perfmapd.store.maps.short_programs import History, Replayer
from perfmapd.store.summary import Summary

_UNSIGNED = 2**64 - 1
_KEPT = 16  # of each kind of thing that is dear to work out
# A parent is asked about for each child. From this many times on, its rows are read only once.
_OFTEN, _MAX_TABLE = 4, 500_000
_new_tuple = tuple.__new__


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


class MapHistory:
    """The spaces of a segment, and their mappings, memory and changes.

    It hides whether those are stored as rows, in sheets, or as a short program's slice.
    """

    def __init__(self, db: Callable[[], sqlite3.Connection], summary: Summary) -> None:
        self._db, self._summary = db, summary
        self._backings: dict[int, Backing] = {}
        self._reads: Counter[int] = Counter()  # by space
        self._bundle = lru_cache(_KEPT)(self._read_bundle)
        self._replayed = lru_cache(_KEPT)(self._replay)
        self._life_table = lru_cache(_KEPT)(self._read_life_table)

    @cached_property
    def machine(self) -> Machine:
        """Describes the machine as the recorder did for its own tracker."""
        setup = self._summary.setup
        if self._summary.format == 1:  # where a start in the kernel's half is stored as negative
            rows = self._db().execute(
                "SELECT DISTINCT start, start + size, perms, CAST(path AS TEXT) FROM lifetimes "
                "JOIN backings ON backings.id = backing WHERE start < 0"
            )
            fixed = [(start & _UNSIGNED, end & _UNSIGNED, *rest) for start, end, *rest in rows]
            setup = setup._replace(fixed=fixed)
        return setup.machine

    def _space(self, id: int) -> SpaceFact:
        return SpaceFact(*self._db().execute("SELECT * FROM spaces WHERE id = ?", (id,)).fetchone())

    def has_space(self, id: int) -> bool:
        return bool(self._db().execute("SELECT 1 FROM spaces WHERE id = ?", (id,)).fetchone())

    def _line(self, space: int) -> list[SpaceFact]:
        line = [self._space(space)]
        while (parent := line[-1].parent) is not None and parent < line[-1].id:
            line.append(self._space(parent))
        return line

    def lineage(self, space: int) -> list[SpaceFact]:
        """Lists the space and its ancestors, as far as it inherited mappings from them."""
        line = self._line(space)
        if not line[0].heap and (history := self._replayed(space)):
            return [line[0]._replace(heap=history.heap)]
        return line

    def forked_spaces(self) -> list[SpaceFact]:
        rows = self._db().execute("SELECT * FROM spaces WHERE parent NOTNULL")
        return [SpaceFact(*row) for row in rows]

    def inexact_intervals(self, space: int, for_names: bool = False) -> list[InexactInterval]:
        """Lists them all or, `for_names`, at least those that bear on the names of samples."""
        query = "SELECT cause, since_ns, until_ns FROM doubts WHERE space IN (?, ?)"
        intervals = [
            InexactInterval(space, Cause(cause), since_ns, until_ns)
            for cause, since_ns, until_ns in self._db().execute(query, (space, EVERY_SPACE))
        ]
        history = self._history(space, for_names)
        return list(dict.fromkeys(intervals + history.inexact_intervals)) if history else intervals

    def has_expired(self, space: int) -> bool:
        """Tells whether retention has dropped all but the space's code."""
        query = "SELECT 1 FROM doubts WHERE space = ? AND cause = ?"
        return bool(self._db().execute(query, (space, Cause.EXPIRED)).fetchone())

    def lifetimes(
        self, space: int, code_only: bool, since_ns: int = 0, until_ns: int = FOREVER
    ) -> list[Lifetime]:
        """Lists at least the mappings that were alive at some time between the two.

        They are not clipped to the life of the space: an inherited one was born before it.
        """
        if history := self._history(space, code_only):
            lives = history.lifetimes
            return [life for life in lives if life.mapping.perms & EXECUTE or not code_only]
        line, code_only = self._line(space), code_only or self.has_expired(space)
        inherited: dict[tuple[int, int], Lifetime] = {}
        while True:
            holder = line.pop()
            first_ns, last_ns = (line[-1].born_ns,) * 2 if line else (since_ns, until_ns)
            own = self._own_lifetimes(holder, code_only, first_ns, last_ns)
            if inherited:  # a space has a row for an inherited mapping only if it ended it
                ended = {(life.mapping.born_ns, life.mapping.start): life for life in own}
                own = list((inherited | ended).values())
            if not line:
                return own
            inherited = {
                (mapping.born_ns, mapping.start): _new_tuple(Lifetime, (mapping, FOREVER))
                for mapping, died_ns in own
                if mapping.born_ns <= first_ns < died_ns
            }

    def _own_lifetimes(
        self, space: SpaceFact, code_only: bool, since_ns: int, until_ns: int
    ) -> list[Lifetime]:
        self._reads[space.id] += 1
        is_often = self._reads[space.id] >= _OFTEN
        if is_often and (found := self._life_table(space, code_only)):
            table, inherited = found
            lives = inherited + table.between(since_ns, until_ns)
        else:
            lives = self._stored_lifetimes(space, code_only, since_ns, until_ns)
        blobs = self._db().execute(
            "SELECT packed, count FROM fleeting "
            "WHERE space = ? AND executable IN (?, 1) AND last_ns > ? AND first_ns <= ?",
            (space.id, int(code_only), since_ns, until_ns),
        )
        for packed, count in blobs:
            fleeting = packing.unpack_fleeting(packed, count, self._backing, since_ns, until_ns)
            lives += (life for life in fleeting if life.mapping.perms & EXECUTE or not code_only)
        return lives

    def _read_life_table(
        self, space: SpaceFact, code_only: bool
    ) -> tuple[LifeTable, list[Lifetime]] | None:
        """Reads all of a space's lifetimes. Those that end inherited ones are listed apart."""
        query = "SELECT count(*) FROM lifetimes WHERE space = ? AND executable IN (?, 1)"
        if self._db().execute(query, (space.id, int(code_only))).fetchone()[0] > _MAX_TABLE:
            return None
        lives = self._stored_lifetimes(space, code_only, 0, FOREVER)
        forked_ns = space.born_ns if space.parent else -1
        own = [life for life in lives if life.mapping.born_ns > forked_ns]
        return LifeTable(own), [life for life in lives if life.mapping.born_ns <= forked_ns]

    def _stored_lifetimes(
        self, space: SpaceFact, code_only: bool, since_ns: int, until_ns: int
    ) -> list[Lifetime]:
        """Reads rows and sheets. A mapping in a sheet has a row too if it has ended."""
        lives: dict[tuple[int, int], Lifetime] = {}
        overridden_ns, wanted = space.born_ns, EXECUTE if code_only else 0
        for latest_ns, backings, columns in self._sheets(space.id):
            overridden_ns = max(overridden_ns, latest_ns)
            for mapping in mappings_in(columns, backings):
                if mapping.born_ns <= until_ns and mapping.perms & wanted == wanted:
                    lives[mapping.born_ns, mapping.start] = _new_tuple(Lifetime, (mapping, FOREVER))
        rows = self._db().execute(
            "SELECT born_ns, start, size, offset, perms, backing, reported_ns, died_ns "
            "FROM lifetimes WHERE space = ? AND executable IN (?, 1) AND born_ns <= ? "
            "AND (died_ns > ? OR born_ns <= ?)",
            (space.id, int(code_only), until_ns, since_ns, overridden_ns),
        )
        for born, start, size, offset, perms, number, reported, died in rows:
            start, offset, backing = start & _UNSIGNED, offset & _UNSIGNED, self._backing(number)
            fields = start, start + size, offset, perms, backing, born, reported
            lives[born, start] = _new_tuple(Lifetime, (_new_tuple(Mapping, fields), died))
        return list(lives.values())

    def _sheets(self, space: int) -> Iterator[tuple[int, list[Backing], list[list[int]]]]:
        query = "SELECT latest_ns, bundle, at, size FROM sheets WHERE space = ?"
        for latest_ns, bundle, at, size in self._db().execute(query, (space,)).fetchall():
            try:
                numbers, *columns = unpack_columns(bytes(self._bundle(bundle)[0][at : at + size]))
            except (ValueError, struct.error):
                raise sqlite3.DatabaseError("a sheet is damaged") from None
            yield latest_ns, list(map(self._backing, numbers)), columns

    def _read_bundle(self, id: int) -> tuple[memoryview, list[Backing]]:
        query = "SELECT backings, size, packed FROM bundles WHERE id = ?"
        numbers, size, packed = self._db().execute(query, (id,)).fetchone()
        backings = list(map(self._backing, array("i", numbers)))
        return memoryview(packing.decompressed(packed, size)), backings

    def _history(self, space: int, code_only: bool) -> History | None:
        """Replays a short program, unless its code is all that is wanted, and that has rows."""
        if code_only:
            query = "SELECT 1 FROM slices WHERE space = ? AND NOT has_code"
            if not self._db().execute(query, (space,)).fetchone():
                return None
        return self._replayed(space)

    @cached_property
    def _replayer(self) -> Replayer:
        return Replayer(self.machine)

    def _replay(self, space: int) -> History | None:
        query = (
            "SELECT bundle, at, size, born_ns, pid FROM slices JOIN tenancies USING (space) "
            "JOIN spaces ON spaces.id = space JOIN processes ON processes.id = process "
            "WHERE space = ?"
        )
        if not (row := self._db().execute(query, (space,)).fetchone()):
            return None
        bundle, at, size, born_ns, pid = row
        plain, backings = self._bundle(bundle)
        return self._replayer.replay(space, born_ns, pid, plain[at : at + size], backings)

    def batches(self, space: int, since_ns: int, until_ns: int) -> list[ChangeBatch]:
        return self._batches(
            "space = ? AND last_ns >= ? AND first_ns <= ?", space, since_ns, until_ns
        )

    def batches_after(self, id: int) -> list[ChangeBatch]:
        return self._batches("id > ?", id)

    def latest_batch(self) -> int:
        return self._db().execute("SELECT max(id) FROM changes").fetchone()[0] or 0

    def _batches(self, condition: str, *arguments: int) -> list[ChangeBatch]:
        query = (
            f"SELECT {', '.join(ChangeBatch._fields)} FROM changes WHERE {condition} ORDER BY id"
        )
        return list(map(ChangeBatch._make, self._db().execute(query, arguments)))

    def changes(self, batch: ChangeBatch, address: int | None = None) -> list[Change]:
        """Lists a batch's changes in the order they were made.

        That is the order of time, except for what was learnt late.
        """
        if address is not None and not batch.may_cover(address):
            return []
        query = "SELECT packed, count FROM changes WHERE id = ?"
        packed, count = self._db().execute(query, (batch.id,)).fetchone() or (None, 0)
        if packed is not None:
            return packing.unpack_changes(packed, count, self._backing, address)
        changes = history.changes() if (history := self._replayed(batch.space)) else []
        return [c for c in changes if address is None or c.start <= address < c.end]

    def openings_and_moves(self, batch: ChangeBatch) -> list[Change]:
        """Lists those of a batch's changes that made reserved memory accessible, or moved any."""
        query = "SELECT packed, count FROM changes WHERE id = ?"
        packed, count = self._db().execute(query, (batch.id,)).fetchone() or (None, 0)
        if packed is None:
            changes = self.changes(batch)
        else:
            changes = packing.unpack_protections_and_moves(packed, count)
        return [c for c in changes if c.is_opening or c.kind is Kind.MOVED_IN]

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
        if self._summary.format == 1:
            query = "SELECT packed, count FROM memory WHERE space = ?"
            for row in self._db().execute(query, (space,)):
                yield from packing.unpack_memory(*row)
        for _, _, columns in self._sheets(space):
            yield from extents_in(columns)

    def labels(self, space: int) -> list[Label]:
        query = "SELECT * FROM labels WHERE space = ? ORDER BY seen_ns"
        return [Label._make(row[1:]) for row in self._db().execute(query, (space,))]

    def _backing(self, number: int) -> Backing:
        if number not in self._backings:
            query = "SELECT * FROM backings WHERE id = ?"
            _, device, inode, *rest = self._db().execute(query, (number,)).fetchone()
            self._backings[number] = backing_of(device, inode & _UNSIGNED, *rest)
        return self._backings[number]
