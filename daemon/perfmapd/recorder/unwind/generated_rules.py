"""Gets unwind rules for generated code: from a jitdump's records, or from the code itself."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress

from perfmapd.kernel.process_memory import ProcessMemory
from perfmapd.model.ranges import RangeUnion
from perfmapd.native.elf import CODE_AFTER, CODE_BEFORE
from perfmapd.native.unwinder import RuleRequest
from perfmapd.open_file import OpenFile
from perfmapd.symbols import function_elf
from perfmapd.symbols.elf import ElfNamer
from perfmapd.workers.pacing import Budget

_LARGEST_FUNCTION = 1 << 20

_Record = tuple[int, int, bytes]  # a function's start, its size and its .eh_frame
FindRecord = Callable[[int, int], _Record | None]  # by pid and address


def _stretches_around(addresses: Iterable[int]) -> RangeUnion:
    return RangeUnion((max(at - CODE_BEFORE, 0), at + CODE_AFTER) for at in addresses)


class GeneratedRules:
    """Reads the code here, and has the ELF worker decode it. Past its budget it gives no rules."""

    def __init__(self, worker: ElfNamer, find_record: FindRecord) -> None:
        self._worker, self._find_record = worker, find_record
        self._budget = Budget(share=0.03, burst_seconds=2)

    def answer(
        self, pid: int, requests: list[RuleRequest]
    ) -> list[tuple[list[RuleRequest], bytes]]:
        """Returns all the requests in groups, each with its rules, which may be empty."""
        groups: defaultdict[_Record | None, list[RuleRequest]] = defaultdict(list)
        for request in requests:
            record = self._find_record(pid, request.key >> 1)
            groups[record if record and record[1] <= _LARGEST_FUNCTION else None].append(request)
        if not self._budget.seconds_to_wait():
            with self._budget.spending(), suppress(OSError), ProcessMemory(pid, pid) as memory:
                return [
                    (asked, self._rules(pid, memory, record, [request.key for request in asked]))
                    for record, asked in groups.items()
                ]
        return [(requests, b"")]

    def _rules(
        self, pid: int, memory: ProcessMemory, record: _Record | None, sites: list[int]
    ) -> bytes:
        with OpenFile(fd := os.memfd_create("code")):
            if not record:
                for start, end in _stretches_around(site >> 1 for site in sites):
                    os.pwrite(fd, memory.read(end - start, start), start)
                return self._worker.generated_rules(f"process {pid}", fd, sites)
            start, size, eh_frame = record
            image = function_elf.build(memory.read(size, start), eh_frame)
            os.write(fd, image)
            shift = 2 * (function_elf.TEXT_OFFSET - start)  # a site is twice its offset
            return self._worker.rules(f"function {hash(image)}", fd, [s + shift for s in sites])
