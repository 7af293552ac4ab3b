"""Follows the jitdumps that programs have marked by mapping them."""

import re
import time
from collections import defaultdict
from contextlib import ExitStack

from perfmapd.kernel.files.mapped_files import open_mapped
from perfmapd.kernel.files.remote_files import Files
from perfmapd.kernel.files.roots import UntrustedFileError, check_owner
from perfmapd.kernel.perf.cycle_counter import CycleCounter
from perfmapd.model.events import Mmap
from perfmapd.model.mapping import FOREVER, Backing
from perfmapd.model.procmaps import format_path
from perfmapd.model.symbols.jit_symbols import JITDUMP, UNTIMED_JITDUMP, JitSymbol, make_jit_symbol
from perfmapd.open_file import OpenFile
from perfmapd.recorder.jit.code_checks import CodeChecks
from perfmapd.recorder.jit.programs import Program, Programs
from perfmapd.recorder.jit.unwind_records import Load, UnwindRecords
from perfmapd.symbols import jitdump

LARGEST = 16 << 30
_MAX_A_PROGRAM = 16
_NAME = re.compile(rb".*/jit-[^/]+\.dump( \(deleted\))?", re.DOTALL)


def is_marker(backing: Backing) -> bool:
    """Tells whether a mapping is of a jitdump, which a runtime maps only to announce it."""
    return bool(_NAME.fullmatch(backing.path))


class _Dump:
    """One jitdump, the programs that write to it, and how far it has been read."""

    def __init__(self, file: OpenFile, event: Mmap, program: Program) -> None:
        self.file, self.backing, self.program = file, event.mapping.backing, program
        # A child goes on writing to its parent's file, under its own pid.
        self.writers = [program]
        self.error: OSError | None = None  # of measuring it
        self.header = b""
        self.reader: jitdump.Reader | None = None
        self.size = 0  # as of `seen_ns`. What is unread came between the two times
        self.since_ns = self.seen_ns = program.symbol_table.since_ns
        self.is_behind = False
        self.is_due = True  # to be measured as soon as it is not behind
        self.is_whole = False  # its writers had all ended by `seen_ns`


class Dumps:
    """The jitdumps that are being followed. For the JIT watch's thread."""

    def __init__(self, files: Files, programs: Programs, checks: CodeChecks) -> None:
        self.unwind_records = UnwindRecords()
        self._files, self._programs, self._checks = files, programs, checks
        self._dumps: list[_Dump] = []
        self._tried: dict[Program, set[tuple[int, int]]] = defaultdict(set)
        self._counter = CycleCounter()

    @property
    def is_watching(self) -> bool:
        return bool(self._dumps)

    @property
    def is_behind(self) -> bool:
        return any(dump.is_behind for dump in self._dumps)

    def on_marker(self, program: Program, event: Mmap) -> None:
        backing, tried = event.mapping.backing, self._tried[program]
        inode = backing.device_and_inode
        followed = (d.backing.device_and_inode for d in self._dumps if program in d.writers)
        if inode in followed or inode in tried or len(tried) >= _MAX_A_PROGRAM:
            return
        tried.add(inode)
        with ExitStack() as on_failure:
            try:
                file = self._files.open(backing.device, open_mapped, event)
                on_failure.enter_context(file)
                program.refresh()
                check_owner(file.stat(), program.uids)
            except OSError as error:
                self._refuse(backing, error.strerror or "it was deleted too soon")
                return
            except UntrustedFileError as error:
                self._refuse(backing, str(error))
                return
            on_failure.pop_all()
        self._dumps.append(dump := _Dump(file, event, program))
        dump.writers = [p for p in self._programs.live.values() if program in p.lineage()]

    def _refuse(self, backing: Backing, problem: str) -> None:
        self._programs.refuse(f"{format_path(backing.path)} is not read: {problem}")

    def on_begun(self, program: Program) -> None:
        for dump in self._dumps:
            if program.parent in dump.writers and program not in dump.writers:
                dump.writers.append(program)

    def on_ended(self, program: Program) -> None:
        self._tried.pop(program, None)
        self.unwind_records.keep_only_for(self._programs.live.values())

    def measure(self) -> None:
        """Notes each file's size. Call it before reading notices, which name all its writers."""
        for dump in self._dumps:
            self._measure(dump)
            if dump.reader is None or dump.reader.header.has_counter_stamps:
                self._counter.note()

    def _measure(self, dump: _Dump) -> None:
        dump.is_due = dump.is_behind
        if not dump.is_behind:
            dump.is_whole = all(program.has_ended for program in dump.writers)
            dump.since_ns = dump.seen_ns
            try:
                dump.size = dump.file.stat().st_size
            except OSError as error:
                dump.error = error
            dump.seen_ns, dump.is_behind = time.monotonic_ns(), True

    def read_on(self) -> None:
        for dump in list(self._dumps):
            try:
                if dump.is_behind:
                    self._read(dump)
            except (OSError, ValueError) as error:
                if isinstance(error, OSError):  # its unread records may replace those read
                    for program in dump.writers:
                        problem = f"its jitdump cannot be read ({error.strerror})"
                        self._programs.give_up(program, dump.since_ns, problem)
                else:
                    self._refuse(dump.backing, str(error))
                dump.is_behind, dump.is_whole = False, True
            if not dump.is_behind:
                self._after_reading(dump)

    def _after_reading(self, dump: _Dump) -> None:
        for program in dump.writers:
            self._programs.set_unread(program, FOREVER)
        if dump.is_whole:
            # A process that is killed takes its buffer with it, and leaves a torn record.
            if dump.reader and not dump.reader.is_torn:
                self._programs.set_flushed(dump.program, FOREVER)
            self._dumps.remove(dump)
            dump.file.close()
            return
        dump.writers = [p for p in dump.writers if p.symbol_table.until_ns > dump.since_ns]
        if dump.is_due or all(program.has_ended for program in dump.writers):
            self._measure(dump)

    def _read(self, dump: _Dump) -> None:
        if dump.error:
            raise dump.error
        if dump.size > LARGEST:
            for program in dump.writers:
                self._programs.give_up(program, dump.since_ns, "its jitdump is over 16 GiB")
        if all(program.is_full for program in dump.writers):
            dump.is_behind, dump.is_whole = False, True
            return
        header = dump.file.read(jitdump.HEADER_SIZE, 0)
        if len(header) < jitdump.HEADER_SIZE or not header.strip(b"\0"):  # it is in some buffer
            dump.is_behind = False
            return
        if not dump.reader or header != dump.header or dump.size < dump.reader.offset:
            dump.header = header
            dump.reader = jitdump.Reader(jitdump.parse_header(header), dump.file.read)
        reader = dump.reader
        reader.keeps_code = any(p.code_room or self._checks.wants_code(p) for p in dump.writers)
        offset, damaged = reader.offset, reader.damaged
        functions = reader.read_on(dump.size, dump.is_whole)
        self._programs.counts.skipped += reader.damaged - damaged
        dump.is_behind = offset < reader.offset < dump.size
        by_pid = defaultdict(list)
        for function in functions:
            by_pid[function[0]].append(function)
        for program in dump.writers:
            own = by_pid.get(program.number, [])
            is_first = program is dump.program and program.number != reader.header.pid
            others = by_pid.get(reader.header.pid, []) if is_first else []
            jit_symbols, codes = self._jit_symbols(dump, reader, program, own, others)
            self._programs.add_functions(program, jit_symbols)
            self._programs.add_code(program, codes)
            if reader.header.is_v8s and program is dump.program and jit_symbols:
                self._programs.set_flushed(program, jit_symbols[-1].since_ns)
            self._checks.on_records(program, jit_symbols, codes)
            if reader.eh_frames or self.unwind_records.has_any(program):
                self._keep_unwind_records(reader, program, others + own)
            if dump.is_behind:
                since_ns = jit_symbols[-1].since_ns if jit_symbols else dump.since_ns
                self._programs.set_unread(program, since_ns)

    def _keep_unwind_records(
        self, reader: jitdump.Reader, program: Program, functions: list[jitdump.Function]
    ) -> None:
        if program.has_ended or not functions:
            return
        clock = self._counter.clock() if reader.header.has_counter_stamps else None
        symbol_table, loads = program.symbol_table, []
        for function in functions:
            pid, stamp, start, size, _, _ = function
            time_ns = clock(stamp) if clock else stamp - program.clock_offset_ns
            if pid != program.number and program.birth is None:
                is_its = time_ns < symbol_table.forked_ns
            else:
                is_its = not stamp or time_ns >= symbol_table.since_ns
            if is_its:
                loads.append(Load(start, size, time_ns, reader.eh_frames.get(function)))
        self.unwind_records.add(program, loads)

    def _jit_symbols(
        self,
        dump: _Dump,
        reader: jitdump.Reader,
        program: Program,
        own: list[jitdump.Function],
        makers: list[jitdump.Function],
    ) -> tuple[list[JitSymbol], dict[JitSymbol, bytes]]:
        """Returns the program's JIT symbols, and their code if the reader keeps that.

        `makers` bear the header's pid, if the program that mapped the file has another.
        """
        symbol_table, header, found, codes = program.symbol_table, reader.header, [], {}
        clock = self._counter.clock() if header.has_counter_stamps and (own or makers) else None
        # One found later has the marker from its parent, and the parent's code up to then.
        is_inherited = program.birth is None
        since_ns, until_ns = symbol_table.since_ns, symbol_table.until_ns
        latest_ns = dump.seen_ns + CycleCounter.ERROR_NS
        for functions in (makers, own):
            for function in functions:
                _, stamp, start, size, name, lines = function
                time_ns = clock(stamp) if clock else stamp - program.clock_offset_ns
                if is_inherited and functions is makers:
                    is_its = 0 < time_ns < symbol_table.forked_ns
                elif not stamp or time_ns > latest_ns:
                    times = (max(dump.since_ns, since_ns), dump.seen_ns)
                    found.append(JitSymbol(start, size, *times, UNTIMED_JITDUMP, name, lines))
                    continue
                elif not (is_its := since_ns <= time_ns < until_ns):
                    self._programs.counts.skipped += time_ns < since_ns and len(dump.writers) == 1
                if is_its:
                    found.append(
                        make_jit_symbol((start, size, time_ns, time_ns, JITDUMP, name, lines))
                    )
                    if reader.codes and function in reader.codes:
                        codes[found[-1]] = reader.codes[function]
        return found, codes
