"""Reads another process's memory, without making it any."""

import os
import re
import time
from contextlib import ExitStack, suppress
from typing import Self

from perfmapd.kernel import pagemap, system
from perfmapd.kernel.system import PAGE_SIZE
from perfmapd.model.mapping import SHARED, Mapping
from perfmapd.open_file import OpenFile

# In the top byte of a page's entry: bit 7 if it is present, bit 6 if it is in swap.
_POPULATED = re.compile(rb"[\x40-\xff]+")
_LIMIT = 1 << 62


def yama_refusal(is_of_descendants: bool) -> tuple[str, str] | None:
    """Returns the cause and the cure, if Yama keeps us out of our own user's processes."""
    scope = system.sysctl("kernel.yama.ptrace_scope") or 0
    cause = (
        f"kernel.yama.ptrace_scope is {scope}, so the memory of processes cannot be read, and "
        "generated code may lack names and callers"
    )
    if scope >= 3:
        return cause, "set it to 2 or less in /etc/sysctl.d, and reboot"
    is_restricted = scope == 2 or (scope == 1 and not is_of_descendants)
    if is_restricted and not system.has_capability(system.CAP_SYS_PTRACE):
        return cause, "run with sudo, or `sudo sysctl kernel.yama.ptrace_scope=0`"
    return None


class ProcessMemory:
    """The memory of the address space that a task had when this was made. Raises OSError."""

    def __init__(self, pid: int, tid: int) -> None:
        with ExitStack() as files:
            self._memory, self._pages = (
                files.enter_context(open(f"/proc/{pid}/task/{tid}/{name}", "rb", 0)).fileno()
                for name in ("mem", "pagemap")
            )
            self._files = files.pop_all()
        self._views: list[tuple[Mapping, OpenFile]] = []

    @property
    def descriptors(self) -> tuple[int, int]:
        """The descriptors of /proc's mem and pagemap."""
        return self._memory, self._pages

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._files.close()

    def add_view(self, mapping: Mapping, file: OpenFile) -> None:
        """Takes a mapping's file, which has the pages that the process has yet to touch."""
        self._views.append((mapping, self._files.enter_context(file)))

    def _view(self, start: int, end: int) -> tuple[Mapping, OpenFile] | None:
        return next((v for v in self._views if v[0].start <= start and end <= v[0].end), None)

    def populated(self, start: int, end: int) -> list[tuple[int, int]]:
        """Returns the parts of a range whose pages are present or in swap.

        To read any other page would allocate it, or wait on the process's own fault handler.
        """
        if start < end and self._view(start, end):
            return [(start, end)]
        return self._present(start, end)

    def _present(self, start: int, end: int) -> list[tuple[int, int]]:
        if not 0 <= start < end < _LIMIT:
            return []
        first, flags = start // PAGE_SIZE, pagemap.page_flags(self._pages, start, end)
        if not flags and not pagemap.has_space(self._pages):
            raise ProcessLookupError
        spans = (found.span() for found in _POPULATED.finditer(flags))
        return [
            (max((first + low) * PAGE_SIZE, start), min((first + high) * PAGE_SIZE, end))
            for low, high in spans
        ]

    def read(self, size: int, address: int) -> bytes:
        """Reads a range, with zeros for the pages that are not there."""
        data = bytearray(size)
        if view := self._view(address, address + size):
            mapping, file = view
            data[:] = file.read(size, mapping.offset_of(address)).ljust(size, b"\0")
            if mapping.perms & SHARED:
                return bytes(data)
        for start, end in self._present(address, address + size):
            count = -1
            with suppress(OSError):  # it has just been unmapped, or is a device's
                count = os.preadv(
                    self._memory, [memoryview(data)[start - address : end - address]], start
                )
            if not count:
                raise ProcessLookupError
        return bytes(data)


def cpu_time_ns(pid: int) -> int:
    """Reads a process's CPU clock. While that stands still, the process writes to no memory."""
    return time.clock_gettime_ns(~pid << 3 | 2)  # as clock_getcpuclockid numbers it
