"""Unwinds the stacks that `perf record --call-graph dwarf` copied, once their maps are known."""

import struct
from array import array
from bisect import bisect_right
from collections import Counter
from contextlib import ExitStack, suppress
from functools import lru_cache
from typing import Any

from perfmapd.importer.attrs import UserStack
from perfmapd.model.facts import MmBinding
from perfmapd.model.frames import USER_MARKER
from perfmapd.model.mapping import VDSO, Lifetime, is_anonymous, is_memfd
from perfmapd.native.copied_stacks import REGISTER_COUNT, CopiedStacks, code_table
from perfmapd.native.samples import ENDS_AT_ENTRY, ENDS_DEEPER, ENDS_UNKNOWN
from perfmapd.native.unwinder import FIRST_BINARY, NO_FILE
from perfmapd.numbered import Numbered
from perfmapd.query.context import Context
from perfmapd.query.processes import Process, Processes
from perfmapd.query.symbolize.naming import Namer
from perfmapd.query.timeline import Timeline
from perfmapd.store.copies import DEBUG
from perfmapd.store.totals import Totals
from perfmapd.symbols.elf import DebugFds
from perfmapd.workers.asking import WorkerFailedError

_PC = REGISTER_COUNT - 1
# For each architecture: the DWARF number of each register, by perf's.
_REGISTERS = {
    "x86_64": dict(
        zip((*range(9), *range(16, 24)), (0, 3, 2, 1, 4, 5, 6, 7, _PC, *range(8, 16)), strict=True)
    ),
    "aarch64": {number: number for number in range(REGISTER_COUNT)},
}
_ABI_64 = 2
_NOT_UNWOUND = struct.pack("=Q", ENDS_UNKNOWN)


class Unwinding:
    """Gives samples their user callers. `context` is the import, with no samples yet."""

    def __init__(self, context: Context, architecture: str) -> None:
        self.unsupported = 0  # stacks of a 32-bit program, or of another architecture
        self._context, self._architecture = context, architecture.replace("arm64", "aarch64")
        self._namer, self._processes = Namer(context, context.latest), Processes(context.latest)
        self._stacks = CopiedStacks(self._architecture == "aarch64", self._rules_at)
        self._copies: Numbered[str | None] = Numbered()
        self._endings: Counter[int] = Counter()
        self._places = lru_cache(self._places_in)
        self._changes = lru_cache(1024)(lambda code: sorted(set(code.changes())))
        self._table = lru_cache(1024)(self._table_from)

    @property
    def totals(self) -> Totals:
        complete = self._endings[ENDS_AT_ENTRY]
        return Totals(
            complete_stacks=complete,
            truncated_stacks=self._endings.total() - complete,
            too_deep_stacks=self._endings[ENDS_DEEPER],
        )

    def callers(self, pid: int, time_ns: int, in_kernel: bool, stack: UserStack) -> bytes:
        """Returns what follows the kernel's frames."""
        found = self._walk(self._processes.at(pid, time_ns), time_ns, in_kernel, stack)
        self._endings[int.from_bytes(found[-8:], "little")] += 1
        return found

    def _walk(
        self, process: Process | None, time_ns: int, in_kernel: bool, stack: UserStack
    ) -> bytes:
        abi, mask, values, copy, is_cut = stack
        if abi != _ABI_64 or not (places := self._places(mask)):
            self.unsupported += 1
            return _NOT_UNWOUND
        binding: MmBinding | None = process.mm_binding_at(time_ns) if process else None
        if not (process and binding):
            return _NOT_UNWOUND
        registers, code = array("Q", bytes(8 * REGISTER_COUNT)), process.code(binding)
        for index, number in places:
            registers[number] = values[index]
        changes = self._changes(code)
        table = self._table(code, changes[bisect_right(changes, time_ns) - 1])
        # During an exec, the registers are still those of the program that has gone.
        has_user_pc = in_kernel and code.holder(registers[_PC], time_ns)
        head = struct.pack("=2Q", USER_MARKER, registers[_PC]) if has_user_pc else b""
        return head + self._stacks.callers(table, registers, copy, is_cut)

    def _places_in(self, mask: int) -> list[tuple[int, int]]:
        """Lists each register's index in a sample and its number, or none if any is missing."""
        numbers = _REGISTERS.get(self._architecture, {})
        sampled = (bit for bit in range(64) if mask >> bit & 1)
        places = [(index, numbers[bit]) for index, bit in enumerate(sampled) if bit in numbers]
        return places if numbers and len(places) == len(numbers) else []

    def _table_from(self, code: Timeline, since_ns: int) -> Any:
        """Packs the mappings as they are from one of their changes to the next."""
        lives = (life for life in code.lifetimes if life.mapping.born_ns <= since_ns < life.died_ns)
        return code_table(
            [
                (*life.mapping[:3], 0, 0, 0, self._binary_of(code, life, since_ns), 0)
                for life in lives
            ]
        )

    def _binary_of(self, code: Timeline, life: Lifetime, time_ns: int) -> int:
        backing, copy = life.mapping.backing, None
        if not code.why_distrust(life, time_ns):
            if backing != VDSO and (is_anonymous(backing) or is_memfd(backing)):
                return NO_FILE
            copy = (image := self._namer.image_of(life.mapping)) and image.file
        return FIRST_BINARY + self._copies[copy or None]

    def _rules_at(self, binary: int, sites: list[int]) -> bytes:
        context = self._context
        if not (copy := self._copies.items_in_order[binary - FIRST_BINARY]):
            return b""
        with ExitStack() as opened, suppress(OSError, WorkerFailedError):
            file, debug = opened.enter_context(context.open_copy(copy)), DebugFds()
            if context.copy_path(copy, DEBUG).exists():
                debug = DebugFds(opened.enter_context(context.open_copy(copy, DEBUG)).fd)
            return context.elf.rules(copy, file.fd, sites, debug)
        return b""
