"""Reads the perf maps and jitdumps that go with a perf.data."""

import os
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import BinaryIO, NamedTuple

from perfmapd.importer.injected import InjectedFunction
from perfmapd.kernel.files.roots import ANYONE, Root
from perfmapd.model.events import Event, Mmap
from perfmapd.model.facts import MmBinding, ProcessFact
from perfmapd.model.mapping import FOREVER, undeleted
from perfmapd.model.symbols.jit_symbols import (
    IMPORTED_DUMP,
    IMPORTED_MAP,
    JITDUMP,
    JitSymbol,
    JitSymbolTable,
)
from perfmapd.recorder.jit.dumps import is_marker
from perfmapd.store.jit_symbol_db import JitSymbolWriter, cost_of
from perfmapd.symbols import jitdump, perf_map
from perfmapd.symbols.elf import ElfNamer

_SLACK_NS = 30 * 10**9  # the wall clock may be known only from when the perf.data was written
_CHUNK = 1 << 22

_Program = tuple[JitSymbolTable, ProcessFact]


class Provenance(NamedTuple):
    """Where and when a perf.data was recorded, which decides what JIT files belong to it."""

    beside: Path | None
    is_this_host: bool
    is_monotonic: bool  # whether perf's clock is that of jitdumps
    first_ns: int  # of what did not come from /proc
    last_ns: int
    wall_offset_ns: int


class JitFiles:
    """Finds the perf maps and jitdumps of the recorded processes, and stores their symbols."""

    def __init__(self, writer: JitSymbolWriter, provenance: Provenance, elf: ElfNamer) -> None:
        self.functions = self.skipped = 0
        self.notes: list[str] = []
        self._writer, self._provenance, self._elf = writer, provenance, elf
        self._programs: dict[int, list[_Program]] = defaultdict(list)  # by pid
        self._dumped: set[int] = set()  # the tables with exact times, which a child inherits
        self._untimed: set[int] = set()

    def read(
        self,
        processes: dict[int, ProcessFact],
        mm_bindings: Iterable[MmBinding],
        events: list[Event],
        injected: list[InjectedFunction],
    ) -> None:
        for id, (process, since_ns, _, until_ns) in enumerate(
            sorted(mm_bindings, key=attrgetter("since_ns")), 1
        ):
            symbol_table = JitSymbolTable(id, processes[process].pid, None, 0, since_ns, until_ns)
            self._programs[symbol_table.pid].append((symbol_table, processes[process]))
        markers = {
            (event.pid, undeleted(event.mapping.backing.path)): event.mapping.backing.inode
            for event in events
            if isinstance(event, Mmap) and is_marker(event.mapping.backing)
        }
        by_pid: dict[int, list[InjectedFunction]] = defaultdict(list)
        for function in injected:
            by_pid[function.pid].append(function)
        marked = {pid for pid, _ in markers} | by_pid.keys()
        markers |= {(pid, b"jit-%d.dump" % pid): 0 for pid in self._programs.keys() - marked}
        with Root() as root:
            for (pid, path), inode in markers.items():
                if file := self._find_dump(root, pid, path, inode):
                    with file:
                        self._read_dump(pid, file, path)
            for pid in by_pid.keys() & self._programs.keys() - self._pids_of(self._dumped):
                self._read_injected(root, pid, by_pid[pid])
            for pid in self._programs.keys() - self._pids_of(self._dumped):
                if file := self._find_map(root, pid):
                    with file:
                        self._read_map(pid, file)
        self._put_symbol_tables()

    def _pids_of(self, symbol_tables: set[int]) -> set[int]:
        return {
            pid for pid, own in self._programs.items() if any(p.id in symbol_tables for p, _ in own)
        }

    def _open_beside(self, root: Root, name: bytes) -> BinaryIO | None:
        beside = self._provenance.beside
        fd = root.open(os.fsencode(beside) + b"/" + name, ANYONE) if beside else None
        return None if fd is None else open(fd, "rb")

    def _find_dump(self, root: Root, pid: int, path: bytes, inode: int) -> BinaryIO | None:
        if file := self._open_beside(root, name := path.rpartition(b"/")[2]):
            return file
        if inode and (file := self._open_in_place(root, pid, path)):
            return file
        if inode:
            self.notes.append(f"{os.fsdecode(name)} was not found. Put it beside the perf.data")
        return None

    def _find_map(self, root: Root, pid: int) -> BinaryIO | None:
        name = b"perf-%d.map" % pid
        return self._open_beside(root, name) or self._open_in_place(root, pid, b"/tmp/" + name)

    def _open_in_place(self, root: Root, pid: int, path: bytes) -> BinaryIO | None:
        """Opens a file at its original path.

        Another process may have had the pid, so the file must date from this one's life.
        """
        if not self._provenance.is_this_host or (fd := root.open(path, ANYONE)) is None:
            return None
        found, (_, process) = os.fstat(fd), self._programs[pid][-1]
        written_ns = found.st_mtime_ns - self._provenance.wall_offset_ns
        earliest_ns, latest_ns = process.started_ns or 0, process.ended_ns or FOREVER
        if found.st_uid in (0, os.geteuid()) and (
            earliest_ns - _SLACK_NS <= written_ns <= latest_ns + _SLACK_NS
        ):
            return open(fd, "rb")
        os.close(fd)
        self.notes.append(
            f"{os.fsdecode(path)} is not read: it is another user's, or from another time. "
            "If it is the right one, put it beside the perf.data"
        )
        return None

    def _read_injected(self, root: Root, pid: int, functions: list[InjectedFunction]) -> None:
        """Reads the jitdump from which perf made its files or, failing that, the files."""
        folder, _, name = functions[0].path.rpartition(b"/")
        dump = b"jit-%s.dump" % name.split(b"-")[1]
        path = folder + b"/" + dump
        if self._provenance.is_monotonic and (
            file := self._open_beside(root, dump) or self._open_in_place(root, pid, path)
        ):
            with file:
                self._read_dump(pid, file, path, must_be_timed=True)
        if pid in self._pids_of(self._dumped):
            return
        named = [(f, self._name_of_injected(root, f)) for f in functions]
        self._add_timed(pid, [(pid, f.time_ns, f.start, f.size, name, None) for f, name in named])
        if missing := [function for function, name in named if not name]:
            self.notes.append(
                f"{len(missing)} of the files that `perf inject` wrote were not found, such as "
                f"{os.fsdecode(missing[0].path)}. Put them, or {dump.decode()}, beside the "
                "perf.data"
            )

    def _name_of_injected(self, root: Root, function: InjectedFunction) -> bytes | None:
        file = self._open_beside(root, function.path.rpartition(b"/")[2])
        is_beside = file is not None
        if not file and self._provenance.is_this_host and (fd := root.open(function.path, ANYONE)):
            file = open(fd, "rb")  # noqa: SIM115
        if not file:
            return None
        with file:
            if not is_beside and os.fstat(file.fileno()).st_ino != function.inode:
                return None
            return (self._elf.name_in(file.fileno(), function.offset) or "").encode() or None

    def _read_map(self, pid: int, file: BinaryIO) -> None:
        while chunk := file.read(_CHUNK) + file.readline(perf_map.LONGEST_LINE):
            lines, damaged = perf_map.parse_lines(chunk)
            self.skipped += damaged
            self._add_untimed(pid, IMPORTED_MAP, [(*line, None) for line in lines])

    def _add_untimed(
        self, pid: int, source: int, found: list[tuple[int, int, bytes | None, str | None]]
    ) -> None:
        """Adds symbols that were made at some moment in the life of the pid's last program."""
        symbol_table, _ = self._programs[pid][-1]
        since_ns = symbol_table.since_ns
        times = since_ns, max(min(symbol_table.until_ns - 1, self._provenance.last_ns), since_ns)
        self._untimed.add(symbol_table.id)
        self._add(symbol_table, [JitSymbol(*f[:2], *times, source, *f[2:]) for f in found])

    def _add(self, symbol_table: JitSymbolTable, jit_symbols: list[JitSymbol]) -> None:
        self.functions += sum(known.name is not None for known in jit_symbols)
        cost = cost_of(jit_symbols)
        self._writer.add(symbol_table.id, jit_symbols, 0, cost)
        self._writer.commit()

    def _read_dump(
        self, pid: int, file: BinaryIO, path: bytes, must_be_timed: bool = False
    ) -> None:
        name = os.fsdecode(path.rpartition(b"/")[2])
        try:
            header = jitdump.parse_header(file.read(jitdump.HEADER_SIZE))
        except ValueError as error:
            self.notes.append(f"{name} is not read: {error}")
            return
        is_timed = self._provenance.is_monotonic and not header.has_counter_stamps
        if not is_timed and must_be_timed:
            return
        if not is_timed:
            self.notes.append(
                f"{name} is not by perf's clock, so an address that it names twice has no name. "
                "Record with `perf record -k mono`"
            )
        reader = jitdump.Reader(header, partial(os.pread, file.fileno()))
        for functions in reader.read_all(os.fstat(file.fileno()).st_size):
            by_pid = defaultdict(list)
            for function in functions:  # in a container, its own pid is not the one that perf saw
                by_pid[pid if function[0] == header.pid else function[0]].append(function)
            for writer, own in by_pid.items():
                if writer not in self._programs:
                    self.skipped += len(own)
                elif is_timed:
                    self._add_timed(writer, own)
                else:
                    self._add_untimed(writer, IMPORTED_DUMP, [function[2:] for function in own])
        self.skipped += reader.damaged

    def _add_timed(self, pid: int, functions: list[jitdump.Function]) -> None:
        for index, (symbol_table, process) in enumerate(self._programs[pid]):
            # One that was already running has had its code since before anything was recorded.
            is_older = not index and process.started_ns is None
            floor_ns = max(self._provenance.first_ns, symbol_table.since_ns) if is_older else 0
            until_ns, own = min(symbol_table.until_ns, self._provenance.last_ns + 1), []
            for _, stamp, start, size, name, lines in functions:
                time_ns = max(stamp, floor_ns)
                if symbol_table.since_ns <= time_ns < until_ns:
                    own.append(JitSymbol(start, size, time_ns, time_ns, JITDUMP, name, lines))
            if own:
                self._dumped.add(symbol_table.id)
                self._add(symbol_table, own)

    def _dumped_parent(
        self, symbol_table: JitSymbolTable, process: ProcessFact
    ) -> JitSymbolTable | None:
        if symbol_table.since_ns != process.started_ns:
            return None  # it began with an exec, or before the recording
        for known, _ in self._programs.get(process.ppid or 0, ()):
            if (
                known.id in self._dumped
                and known.since_ns <= symbol_table.since_ns < known.until_ns
            ):
                return known
        return None

    def _put_symbol_tables(self) -> None:
        every = sorted(program for own in self._programs.values() for program in own)
        for symbol_table, process in every:
            if parent := self._dumped_parent(symbol_table, process):
                symbol_table = symbol_table._replace(
                    parent=parent.id, forked_ns=symbol_table.since_ns
                )
                self._dumped.add(symbol_table.id)
            if symbol_table.id in self._dumped or symbol_table.id in self._untimed:
                self._writer.put(symbol_table)
        self._writer.commit()
