"""Watches the generated code that samples fall in, to learn how far back a late name holds.

A perf map may be written long after its code has run, at exit say, and other code may have been at
the same address before. So a late line applies only to the time in which its code was seen to be
as it then was.
"""

import time
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from contextlib import suppress

from perfmapd.kernel.process_memory import ProcessMemory, cpu_time_ns
from perfmapd.model.symbols.jit_symbols import NEAR_NS, STILL, JitSymbol
from perfmapd.recorder.jit.programs import Program, Programs
from perfmapd.times import SECOND
from perfmapd.workers.pacing import Budget

_STRETCH, _BLOCK, _GRAIN = 1 << 16, 1024, 16  # as the drain tells of samples; and parts of that
_MAX_STRETCHES, _MAX_A_PROGRAM = 256, 32
_FILLING = b"\0\xcc"
_INTERVAL_NS = SECOND // 10
_LONGEST_GAP_NS = SECOND  # from the last look to a line. After an exit there can be no other
_IDLE_NS = 10 * SECOND  # after which a program is left until it is sampled again


def _replaces(old: bytes, new: bytes) -> bool:
    """Says whether any code has changed. Filling that gives way to code was never run."""
    return old != new and any(a != b and a not in _FILLING for a, b in zip(old, new, strict=True))


def _overlapping(starts: list[int], line: JitSymbol) -> list[int]:
    """Returns those of the sorted starts whose stretches hold any of a line's code."""
    first = bisect_right(starts, line.start - _STRETCH)
    return starts[first : bisect_left(starts, line.start + line.size)]


class _Stretch:
    """Some memory, as it was last seen."""

    def __init__(self, code: bytes) -> None:
        self.code, self.since_ns = code, time.monotonic_ns() - NEAR_NS
        self.changed_ns: dict[int, int] = {}  # by the offset of a grain: when that was last found

    def compare(self, code: bytes) -> None:
        old, self.code, now_ns = self.code, code, time.monotonic_ns()
        if old == code:
            return
        for block in range(0, _STRETCH, _BLOCK):
            if old[block : block + _BLOCK] != code[block : block + _BLOCK]:
                grains = range(block, block + _BLOCK, _GRAIN)
                changed = (
                    at for at in grains if _replaces(old[at : at + _GRAIN], code[at : at + _GRAIN])
                )
                self.changed_ns.update(dict.fromkeys(changed, now_ns))

    def still_since_ns(self, start: int, end: int) -> int:
        """Gives the time from which the bytes between two offsets have not changed."""
        grains = range(start - start % _GRAIN, end, _GRAIN) if self.changed_ns else ()
        return max((self.changed_ns.get(at, self.since_ns) for at in grains), default=self.since_ns)


class _Watched:
    """One program's stretches, by their starts."""

    def __init__(self) -> None:
        self.stretches: dict[int, _Stretch] = {}
        self.looked_ns = self.active_ns = time.monotonic_ns()
        self.cpu_ns = 0


class Stillness:
    """Compares sampled code with memory, ten times a second. For the JIT watch's thread.

    `is_read` tells, by pid, whose code is named with no perf map, and so need not be watched.
    """

    def __init__(self, programs: Programs, is_read: Callable[[int], bool]) -> None:
        self._programs, self._is_read = programs, is_read
        self._watched: dict[Program, _Watched] = {}
        self._budget = Budget(0.002, 0.25)

    def on_running(self, program: Program, address: int, memory: ProcessMemory) -> None:
        """Takes a sample in generated code. Raises OSError."""
        if self._is_read(program.pid):
            return
        watched = self._watched.get(program) or _Watched()
        watched.active_ns, start = time.monotonic_ns(), address - address % _STRETCH
        count = sum(len(each.stretches) for each in self._watched.values())
        has_room = count < _MAX_STRETCHES and len(watched.stretches) < _MAX_A_PROGRAM
        if has_room and start not in watched.stretches:
            watched.stretches[start] = _Stretch(memory.read(_STRETCH, start))
            self._watched[program] = watched

    def _dues(self) -> Iterator[tuple[Program, int]]:
        for program, watched in self._watched.items():
            if watched.looked_ns < watched.active_ns + _IDLE_NS and not program.has_ended:
                yield program, max(watched.looked_ns + _INTERVAL_NS, self._budget.due_ns)

    @property
    def due_ns(self) -> int | None:
        return min((due_ns for _, due_ns in self._dues()), default=None)

    def look(self) -> None:
        """Looks at the programs that are due."""
        for program, due_ns in list(self._dues()):
            if self._is_read(program.pid):
                self.drop(program)
            elif due_ns <= time.monotonic_ns() and not self._budget.seconds_to_wait():
                self._look_at(program)

    def _look_at(self, program: Program) -> None:
        watched = self._watched[program] = self._watched.pop(program)  # to the back of the queue
        now_ns = time.monotonic_ns()
        with self._budget.spending(), suppress(OSError):
            if (cpu_ns := cpu_time_ns(program.pid)) != watched.cpu_ns:
                with ProcessMemory(program.pid, program.tid) as memory:
                    copies = [memory.read(_STRETCH, start) for start in watched.stretches]
                for stretch, code in zip(watched.stretches.values(), copies, strict=True):
                    stretch.compare(code)
                watched.cpu_ns, watched.active_ns = cpu_ns, now_ns
            watched.looked_ns = now_ns
            return
        if not program.refresh():  # which finds another thread, if ours has gone
            watched.active_ns = -_IDLE_NS

    def on_lines(self, program: Program, lines: list[JitSymbol]) -> None:
        """Stores how far back each of a perf map's new lines holds, where that is known."""
        if not (watched := self._watched.get(program)):
            return
        starts = sorted(watched.stretches)
        parts = [(line, start) for line in lines for start in _overlapping(starts, line)]
        if parts and not program.has_ended and not self._budget.seconds_to_wait():
            self._look_at(program)
        found = []
        for line, start in parts:
            low, high = max(line.start, start), min(line.start + line.size, start + _STRETCH)
            since_ns = watched.stretches[start].still_since_ns(low - start, high - start)
            if watched.looked_ns + _LONGEST_GAP_NS > line.since_ns:
                since_ns = min(since_ns, line.since_ns)
                found.append(JitSymbol(low, high - low, since_ns, line.seen_ns, STILL, None))
        self._programs.add_symbols(program, found)

    def drop(self, program: Program) -> None:
        self._watched.pop(program, None)
