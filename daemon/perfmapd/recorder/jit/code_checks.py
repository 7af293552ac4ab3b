"""Checks that named JIT code is still in memory, since no event tells of code that is overwritten.

What has changed is stored, and the symbol table says when the rest was last found intact. A change
need not be a replacement, since runtimes patch their code.
query/symbolize/staleness.py decides what follows.
"""

import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

from perfmapd.kernel.process_memory import ProcessMemory, cpu_time_ns
from perfmapd.model.mapping import FOREVER
from perfmapd.model.ranges import Ranges
from perfmapd.model.symbols.jit_symbols import (
    ALTERED,
    COPYING_NS,
    MIN_TELLING_SIZE,
    OVERWRITTEN,
    JitSymbol,
)
from perfmapd.recorder.jit.programs import Program, Programs
from perfmapd.workers.pacing import Budget

_INTERVAL_NS = 500_000_000
_ANSWERING_SECONDS = 0.5  # of checking, for one query
_MAX_BYTES, _MAX_BYTES_A_PROGRAM = 128 << 20, 32 << 20
_PIECE_BYTES = 1024  # what one counts for besides its code, which bounds the time too
_MAX_LINES = 10_000  # in one turn. More are a flood or a backlog, and too old to copy
_BLOCK = 1 << 16


class _CodePiece(NamedTuple):
    """A function, or what later ones have left of it."""

    start: int
    end: int
    code: bytes
    named_ns: int
    round: int  # how many checks there had been
    is_patched: bool = False  # `code` is as a check found it


def _cut(piece: _CodePiece, start: int, end: int) -> _CodePiece:
    code = piece.code[start - piece.start : end - piece.start]
    return piece._replace(start=start, end=end, code=code)


def _cost(piece: _CodePiece) -> int:
    return _PIECE_BYTES + len(piece.code)


def _is_telling(code: bytes) -> bool:
    """Tells whether there is enough code to compare: a few bytes are too often alike."""
    return len(code) - code.count(0) >= MIN_TELLING_SIZE


def _is_overwritten(old: bytes, new: bytes) -> bool:
    """Says whether most of the code differs. Zeros say nothing: an absent page reads as those."""
    alike = [ours == theirs for ours, theirs in zip(old, new, strict=True) if ours and theirs]
    return _is_telling(old) and 2 * sum(alike) < len(alike)


class _CodeCopy:
    """Reads each block of a process once. Raises OSError."""

    def __init__(self, memory: ProcessMemory) -> None:
        self._block_at = cache(partial(memory.read, _BLOCK))

    def read(self, start: int, end: int) -> bytes:
        bases = range(start - start % _BLOCK, end, _BLOCK)
        return b"".join(self._block_at(at)[max(start - at, 0) : end - at] for at in bases)


class _Code:
    """What one program's named code should be."""

    def __init__(self) -> None:
        self.pieces: Ranges[_CodePiece] = Ranges()
        self.lines: list[JitSymbol] = []  # of a perf map, whose code has yet to be copied
        self.size = 0
        self.due_ns = 0
        self.round = self.checked_ns = self.cpu_ns = 0  # as of the last check
        self.has_new_pieces = self.has_new_mappings = self.is_abandoned = False

    def put(self, start: int, end: int, piece: _CodePiece | None) -> list[_CodePiece]:
        """Puts a piece, or nothing, in a range, and returns what was there."""
        self.size -= sum(map(_cost, self.pieces.within(start - 1, end + 1)))
        old = self.pieces.swap(start, end, piece, _cut)
        self.size += sum(map(_cost, self.pieces.within(start - 1, end + 1)))
        return [_cut(p, max(p.start, start), min(p.end, end)) for p in old]

    def finding(self, piece: _CodePiece, source: int, now_ns: int) -> JitSymbol:
        since_ns = self.checked_ns if piece.round < self.round else piece.named_ns
        return JitSymbol(piece.start, piece.end - piece.start, since_ns, now_ns, source, None)


class CodeChecks:
    """Keeps a copy of each named function's code, and compares it with memory now and then."""

    def __init__(self, programs: Programs, infers_unmaps: bool) -> None:
        self._programs, self._infers_unmaps = programs, infers_unmaps
        self._code: dict[Program, _Code] = {}
        self._size = 0  # of all their pieces
        self._budget = Budget(0.002, 0.25)

    def _needs_proof(self, program: Program) -> bool:
        """Tells whether queries must know when its code was intact, not only when it changed."""
        is_buffered = program.symbol_table.flushed_ns != FOREVER
        return self._infers_unmaps or is_buffered or program.writes_snapshots

    def _code_for(self, program: Program, functions: list[JitSymbol]) -> _Code | None:
        """Notes that these are unchecked. Returns None if they will stay so."""
        if functions and program.symbol_table.checked_ns:
            first_ns = min(function.seen_ns for function in functions)
            self._programs.set_checked(program, min(program.symbol_table.checked_ns, first_ns))
        if program.has_ended or not functions:
            return None
        code = self._code.get(program) or self._code.setdefault(program, _Code())
        return None if code.is_abandoned else code

    def wants_code(self, program: Program) -> bool:
        return not (
            program.has_ended or (program in self._code and self._code[program].is_abandoned)
        )

    def on_lines(self, program: Program, lines: list[JitSymbol]) -> None:
        """Takes a perf map's lines, which have just been stored."""
        if code := self._code_for(program, lines):
            code.lines += lines

    def on_records(
        self, program: Program, functions: list[JitSymbol], copies: Mapping[JitSymbol, bytes]
    ) -> None:
        """Takes a jitdump's functions, which have just been stored, and their code."""
        if code := self._code_for(program, functions):
            self._add(program, code, functions, copies)

    def on_mmap(self, program: Program) -> None:
        if self._infers_unmaps and (code := self._code.get(program)):
            code.has_new_mappings = True

    def on_ended(self, program: Program) -> None:
        if code := self._code.pop(program, None):
            self._size -= code.size

    def _copy_lines(self, program: Program, code: _Code) -> None:
        lines, code.lines, copies, room = code.lines, [], {}, _MAX_BYTES_A_PROGRAM
        if len(lines) > _MAX_LINES:
            # Any piece may have been renamed. Proof cannot be had without knowing which.
            self._forget(code, for_good=self._needs_proof(program))
            return
        with suppress(OSError), ProcessMemory(program.pid, program.tid) as opened:
            memory = _CodeCopy(opened)
            for line in lines:
                is_fresh = time.monotonic_ns() - line.seen_ns < COPYING_NS // 2
                if is_fresh and MIN_TELLING_SIZE <= line.size <= room:
                    room -= line.size
                    copy = memory.read(line.start, line.start + line.size)
                    if time.monotonic_ns() - line.seen_ns < COPYING_NS:
                        copies[line] = copy
        self._add(program, code, lines, copies)

    def _add(
        self,
        program: Program,
        code: _Code,
        functions: list[JitSymbol],
        copies: Mapping[JitSymbol, bytes],
    ) -> None:
        now_ns, unproven, size = time.monotonic_ns(), [], code.size
        for function in filter(lambda function: function.size, functions):
            start, end = function.start, function.start + function.size
            piece = _CodePiece(start, end, copies.get(function, b""), function.seen_ns, code.round)
            is_kept = _is_telling(piece.code) if self._infers_unmaps else bool(piece.code)
            if is_kept or code.size:
                renamed = code.put(start, end, piece if is_kept else None)
                if code.has_new_mappings:  # it is too late to see whether they took these
                    unproven += renamed
            if not is_kept and function.name and function.size >= MIN_TELLING_SIZE:
                unproven.append(piece)
        if self._needs_proof(program):
            self._programs.add_symbols(
                program, [code.finding(p, ALTERED, now_ns) for p in unproven]
            )
        code.has_new_pieces = True
        self._size += code.size - size
        if code.size > _MAX_BYTES_A_PROGRAM or self._size > _MAX_BYTES:
            self._forget(code, for_good=True)

    def _forget(self, code: _Code, for_good: bool) -> None:
        self._size -= code.size
        code.pieces, code.size, code.is_abandoned = Ranges(), 0, for_good

    def check(self, asked_pids: set[int | None]) -> None:
        """Checks the programs that are due, and those asked about. None stands for all."""
        for program, code in self._code.items():
            if code.lines:
                self._copy_lines(program, code)
        deadline = time.monotonic() + _ANSWERING_SECONDS
        for program, code in list(self._code.items()):
            if code.is_abandoned:
                continue
            is_asked = bool(asked_pids & {None, program.pid}) and self._needs_proof(program)
            is_due = code.has_new_mappings or time.monotonic_ns() >= code.due_ns
            if is_asked and time.monotonic() < deadline:
                self._check(program, code, is_asked=True)
            elif is_due and not self._budget.seconds_to_wait():
                with self._budget.spending():
                    self._check(program, code, is_asked=False)
                self._code[program] = self._code.pop(program)  # to the back of the queue

    def _check(self, program: Program, code: _Code, is_asked: bool) -> None:
        began_ns = time.monotonic_ns()
        code.due_ns = began_ns + _INTERVAL_NS
        try:
            cpu_ns = cpu_time_ns(program.pid)
            has_news = code.has_new_pieces or code.has_new_mappings
            may_differ = cpu_ns != code.cpu_ns or has_news or bool(program.shared)
            if may_differ:
                self._compare(program, code)
        except OSError:
            program.refresh()  # the thread that we go by may have gone
            return
        code.round, code.checked_ns, code.cpu_ns = code.round + 1, began_ns, cpu_ns
        code.has_new_pieces = code.has_new_mappings = False
        # An idle program is not worth a write to the disk.
        if self._needs_proof(program) and (may_differ or is_asked):
            self._programs.set_checked(program, began_ns)

    def _compare(self, program: Program, code: _Code) -> None:
        with ProcessMemory(program.pid, program.tid) as opened:
            memory = _CodeCopy(opened)
            found = ((piece, memory.read(piece.start, piece.end)) for piece in code.pieces)
            changed = [(piece, content) for piece, content in found if content != piece.code]
        now_ns, findings, size = time.monotonic_ns(), [], code.size
        for piece, content in changed:
            # A jitdump's copy may be from before the code was finished, unless that was long ago.
            was_right = piece.round < code.round or program.birth is None
            if was_right and _is_overwritten(piece.code, content):
                findings.append(code.finding(piece, OVERWRITTEN, now_ns))
                code.put(piece.start, piece.end, None)
                continue
            if self._needs_proof(program) and not piece.is_patched:
                findings.append(code.finding(piece, ALTERED, now_ns))
            patched = piece._replace(code=content, is_patched=True)
            code.put(piece.start, piece.end, patched if any(content) else None)
        self._size += code.size - size
        self._programs.add_symbols(program, findings)
