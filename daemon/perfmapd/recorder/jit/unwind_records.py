"""Keeps the .eh_frame that a jitdump gives for each function, in memory, for the unwinder."""

import threading
from collections.abc import Iterable
from typing import NamedTuple

from perfmapd.model.ranges import Ranges
from perfmapd.recorder.jit.programs import Program

MAX_BYTES, MAX_BYTES_A_PROGRAM = 128 << 20, 32 << 20
_ENTRY_BYTES = 300  # what Python takes for an entry, without its .eh_frame


class Load(NamedTuple):
    """One function's place in memory from a time on, with its .eh_frame if it has one."""

    start: int
    size: int
    time_ns: int
    eh_frame: bytes | None


class _Entry(NamedTuple):
    """A part of a function that no later load has covered."""

    start: int
    end: int
    load: Load


def _cost(load: Load) -> int:
    return _ENTRY_BYTES + len(load.eh_frame or b"")


class _RecordTable:
    def __init__(self) -> None:
        self.entries: Ranges[_Entry] = Ranges()
        self.size = 0
        self.inherits = True  # false once a load that hides the parent's could not be kept

    def cover(self, load: Load, is_kept: bool) -> None:
        end = load.start + load.size
        entry = _Entry(load.start, end, load) if is_kept else None
        covered = self.entries.swap(load.start, end, entry, self._cut)
        self.size -= sum(_cost(old.load) for old in covered)
        if is_kept:
            self.size += _cost(load)

    def _cut(self, entry: _Entry, start: int, end: int) -> _Entry:
        self.size += _cost(entry.load)
        return _Entry(start, end, entry.load)


class UnwindRecords:
    """The unwind tables that jitdumps have supplied.

    Any thread may call `find`. A child has its parent's records from before the fork.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tables: dict[Program, _RecordTable] = {}

    def has_any(self, program: Program) -> bool:
        """Tells whether the program has or inherits a record, which a later load could hide."""
        return any(known in self._tables for known in program.lineage())

    def add(self, program: Program, loads: Iterable[Load]) -> None:
        """Takes loads in the order of the jitdump. Past the bounds, they only hide older ones."""
        is_heir = bool(program.parent and self.has_any(program.parent))
        with self._lock:
            table = self._tables.setdefault(program, _RecordTable())
        others = sum(other.size for other in self._tables.values()) - table.size
        room = min(MAX_BYTES_A_PROGRAM, MAX_BYTES - others)
        for load in loads:
            fits = table.size + _cost(load) <= room
            with self._lock:
                table.cover(load, is_kept=fits and (is_heir or bool(load.eh_frame)))
                table.inherits &= fits

    def keep_only_for(self, live: Iterable[Program]) -> None:
        """Forgets the records that none of these programs has or inherits."""
        if self._tables:
            needed = {known for program in live for known in program.lineage()}
            with self._lock:
                self._tables = {p: table for p, table in self._tables.items() if p in needed}

    def find(self, program: Program, address: int) -> tuple[int, int, bytes] | None:
        """Returns the start, size and .eh_frame of the latest function at an address."""
        forked_ns = None
        with self._lock:
            for known in program.lineage():
                table = self._tables.get(known)
                if table and (entry := table.entries.find(address)):
                    start, size, time_ns, eh_frame = entry.load
                    is_its = forked_ns is None or time_ns < forked_ns
                    return (start, size, eh_frame) if eh_frame and is_its else None
                if table and not table.inherits:
                    break
                forked_ns = known.symbol_table.forked_ns
        return None
