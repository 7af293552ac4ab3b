"""The programs that have generated code, each with its table of JIT symbols."""

import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import structlog

from perfmapd.errors import is_out_of_descriptors
from perfmapd.kernel import proc
from perfmapd.model.events import Mmap
from perfmapd.model.mapping import FOREVER, SHARED
from perfmapd.model.recent import Recent
from perfmapd.model.symbols.jit_symbols import JitSymbol, JitSymbolTable
from perfmapd.recorder.jit.shared_memory import SharedObjects, SharedViews
from perfmapd.store import database
from perfmapd.store.binary_store import BinaryStore
from perfmapd.store.jit_symbol_db import ROW_BYTES, JitSymbolWriter, cost_of
from perfmapd.store.retention.limits import Retention

_MAX_BIRTHS = 4096
_MAX_WARNINGS = 5
_MAX_CODE_BYTES = 16 << 20
_MAX_WAITING_BYTES = 4 << 20  # while nothing can be stored

log = structlog.get_logger()


class Birth(NamedTuple):
    """The fork or exec with which a program began."""

    time_ns: int
    parent_pid: int | None = None  # or else it began with an exec
    follows_jit: bool = False  # the program before that exec had generated code too


@dataclass(eq=False)
class Program:
    """One process between two execs, which has generated code."""

    symbol_table: JitSymbolTable
    birth: Birth | None  # None if it was not seen
    parent: "Program | None"
    tid: int
    number: int  # its pid, as it sees it
    shared: SharedViews
    uids: set[int] = field(default_factory=set)  # all that it is known to have had
    clock_offset_ns: int = 0
    has_exited: bool = False
    is_full: bool = False  # it has been given up, so no more of its symbols are stored
    code_room: int = _MAX_CODE_BYTES  # how many more bytes of its code may be kept
    writes_snapshots: bool = False  # as its `Runtime` says

    @property
    def pid(self) -> int:
        return self.symbol_table.pid

    @property
    def has_ended(self) -> bool:
        return self.symbol_table.until_ns != FOREVER

    @property
    def owner(self) -> int:
        """Who pays for what is kept of it."""
        return max(self.uids, default=0)

    def lineage(self) -> Iterator["Program"]:
        """Yields it, and then each of its ancestors."""
        program: Program | None = self
        while program:
            yield program
            program = program.parent

    def refresh(self) -> bool:
        """Reads its own pid, its uids and its clock's offset. Returns False if it has gone."""
        if self.has_ended:
            return False
        for tid in self._tids():
            with suppress(ProcessLookupError, PermissionError):
                self.number, uids, self.clock_offset_ns = proc.own_view(self.pid, tid)
                self.uids |= uids
                self.tid = tid
                return True
        return False

    def _tids(self) -> Iterator[int]:
        yield self.tid
        yield from proc.thread_ids(self.pid)


@dataclass
class Counts:
    """What the JIT watch has named, skipped and refused."""

    functions: int = 0
    skipped: int = 0  # lines and records
    refused: int = 0  # files


class Programs:
    """The live programs, and the way by which their JIT symbols are stored."""

    def __init__(
        self, writer: JitSymbolWriter, binary_store: BinaryStore, retention: Retention
    ) -> None:
        self.live: dict[int, Program] = {}  # by pid
        self.exits: dict[int, Program] = {}  # by pidfd
        self.begun: list[Program] = []  # the owner empties these two
        self.ended: list[Program] = []
        self.counts = Counts()
        self.error: Exception | None = None  # for which JIT symbols are waiting to be stored
        self._writer, self._binary_store, self._retention = writer, binary_store, retention
        self._births: Recent[int, Birth] = Recent(_MAX_BIRTHS)
        self._uncommitted: dict[Program, int] = {}  # from when
        self._shared_objects = SharedObjects()
        self._count = self._warnings = 0

    def exited(self) -> list[Program]:
        """Returns the programs that have exited, and have yet to be ended."""
        return [program for program in self.live.values() if program.has_exited]

    def was_born(self, pid: int) -> bool:
        return pid in self._births

    def on_fork(self, pid: int, parent_pid: int, time_ns: int) -> None:
        self._on_birth(pid, Birth(time_ns, parent_pid))
        if parent_pid in self.live:
            self.find_or_begin(pid, pid, time_ns)

    def on_exec(self, pid: int, time_ns: int) -> None:
        self._on_birth(pid, Birth(time_ns, None, pid in self.live))

    def on_mmap(self, program: Program, event: Mmap) -> None:
        """Notes a mapping, also for the children that were forked before we heard of it."""
        if not (event.mapping.perms & SHARED or program.shared):
            return
        views = [other.shared for other in self.live.values()]
        shown_by = partial(self._shared_objects.shown_by, owner=program.owner, live=views)
        heirs = [program]
        for other in self.live.values():  # each comes after its parent
            if other.parent in heirs and other.birth and other.birth.time_ns > event.time_ns:
                heirs.append(other)
        for heir in heirs:
            heir.shared.on_mmap(event, shown_by)

    def _on_birth(self, pid: int, birth: Birth) -> None:
        if program := self.live.get(pid):
            self.end(program, birth.time_ns, has_exited=birth.parent_pid is not None)
        self._births.put(pid, birth)

    def find_or_begin(self, pid: int, tid: int, time_ns: int) -> Program | None:
        """Returns the program with that pid at that time, or None if another has followed it."""
        birth = self._births.get(pid)
        if birth and time_ns < birth.time_ns:
            return None
        if pid not in self.live:
            waiting = [self._begin(pid, tid, birth, time_ns)]
            # We may hear late of the mapping that made it of interest.
            while waiting:
                parent = waiting.pop()
                waiting += [
                    self._begin(child, child, born, born.time_ns)
                    for child, born in self._births.items()
                    if born.parent_pid == parent.pid
                    and born.time_ns > time_ns
                    and child not in self.live
                ]
        return self.live[pid]

    def _begin(self, pid: int, tid: int, birth: Birth | None, time_ns: int) -> Program:
        parent = self.live.get(birth.parent_pid or 0) if birth else None
        if birth and parent and parent.symbol_table.since_ns > birth.time_ns:
            parent = None
        since_ns = forked_ns = birth.time_ns if birth else time_ns
        if not birth:
            with suppress(ProcessLookupError, PermissionError):
                stat = proc.stat(pid, pid)
                since_ns, forked_ns = min(stat.started_ns, time_ns), stat.started_ns + proc.TICK_NS
                # With another stack, that is a foster parent, or has since called exec.
                if stat.is_forked and stat.parent_pid in self.live:
                    is_alike = (
                        proc.stat(stat.parent_pid, stat.parent_pid).stack_top == stat.stack_top
                    )
                    parent = self.live[stat.parent_pid] if is_alike else None
        self._count += 1
        symbol_table = JitSymbolTable(
            self._count, pid, parent.symbol_table.id if parent else None, forked_ns, since_ns
        )
        shared = SharedViews(self._writer, symbol_table.id, parent.shared if parent else None)
        self.live[pid] = program = Program(symbol_table, birth, parent, tid, pid, shared)
        if not program.refresh():  # it has gone already, and was most likely as its parent is
            program.uids = set(parent.uids) if parent else {os.geteuid()}
            program.clock_offset_ns = parent.clock_offset_ns if parent else 0
        try:
            self.exits[os.pidfd_open(pid)] = program
        except OSError as error:
            program.has_exited = True
            if is_out_of_descriptors(error):
                self.refuse(f"the JIT code of pid {pid} is not followed: {error.strerror}")
        self.begun.append(program)
        self._writer.put(symbol_table)
        return program

    def end(self, program: Program, time_ns: int, has_exited: bool) -> None:
        if program.has_ended:
            return
        program.has_exited = has_exited
        self._amend(program, program.symbol_table._replace(until_ns=time_ns))
        del self.live[program.pid]
        for fd in [fd for fd, known in self.exits.items() if known is program]:
            os.close(fd)
            del self.exits[fd]
        self.ended.append(program)

    def end_exited(self) -> None:
        for program in self.exited():
            self.end(program, time.monotonic_ns(), has_exited=True)

    def _amend(self, program: Program, symbol_table: JitSymbolTable) -> None:
        if symbol_table != program.symbol_table:
            program.symbol_table = symbol_table
            self._writer.put(symbol_table)

    def add_symbols(self, program: Program, jit_symbols: list[JitSymbol]) -> bool:
        if not jit_symbols or program.is_full:
            return False
        size = cost_of(jit_symbols)
        if not self._retention.has_room_for_names:
            self.give_up(program, jit_symbols[0].since_ns, "max_size has no room for them")
            return False
        if not self._binary_store.charge(program.owner, size):
            problem = f"the code of uid {program.owner} has filled binary_quota"
            self.give_up(program, jit_symbols[0].since_ns, problem)
            return False
        self._writer.add(program.symbol_table.id, jit_symbols, program.owner, size)
        self._uncommitted.setdefault(program, jit_symbols[0].since_ns)
        return True

    def add_functions(self, program: Program, functions: list[JitSymbol]) -> None:
        named = sum(function.name is not None for function in functions)
        if self.add_symbols(program, functions):
            program.shared.store()
            self.counts.functions += named
        else:
            self.counts.skipped += named

    def add_code(self, program: Program, codes: dict[JitSymbol, bytes]) -> None:
        """Keeps the bytes of functions that have just been added, for `annotate`."""
        if codes and program.code_room and not program.is_full:
            size = sum(map(len, codes.values())) + ROW_BYTES * len(codes)
            program.code_room = max(program.code_room - size, 0)
            if self._retention.take_room_for_code(size):
                self._writer.add_code(program.symbol_table.id, codes)

    def set_unread(self, program: Program, since_ns: int) -> None:
        """Marks a time from which names are withheld, since unread records may replace them."""
        if not program.is_full:
            self._amend(program, program.symbol_table._replace(unread_ns=since_ns))

    def set_flushed(self, program: Program, time_ns: int) -> None:
        self._amend(program, program.symbol_table._replace(flushed_ns=time_ns))

    def set_checked(self, program: Program, time_ns: int) -> None:
        if not program.is_full:  # or else what the check found has not been stored
            self._amend(program, program.symbol_table._replace(checked_ns=time_ns))

    def give_up(self, program: Program, since_ns: int, problem: str) -> None:
        """Withholds a program's names from a time on, for good, and counts that."""
        if not program.is_full:
            self.set_unread(program, since_ns)
            program.is_full = True
            self.refuse(f"the JIT code of pid {program.pid} has no names from here on: {problem}")

    def refuse(self, message: str) -> None:
        self.counts.refused += 1
        if self._warnings < _MAX_WARNINGS:
            self._warnings += 1
            is_last = self._warnings == _MAX_WARNINGS
            log.warning(message + (". `status` counts any more" if is_last else ""))
        else:
            log.debug(message)

    def commit(self) -> None:
        try:
            self._writer.commit()
        except database.ERRORS as error:
            is_lasting = isinstance(error, sqlite3.Error) and database.is_damage(error)
            self.error = None if is_lasting or is_out_of_descriptors(error) else error
            if not is_lasting and self._writer.waiting_bytes < _MAX_WAITING_BYTES:
                return
            self._writer.discard()
            for program, since_ns in self._uncommitted.items():
                self.give_up(program, since_ns, f"they cannot be stored ({error})")
        else:
            self.error = None
        self._uncommitted = {}
