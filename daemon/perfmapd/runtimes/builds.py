"""Finds a runtime's symbols in a file, and that file among a process's code.

The recorder needs these at once, so it reads the file itself, within fixed bounds.
"""

import re
import struct
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

from perfmapd.kernel.system import PAGE_SIZE
from perfmapd.model.file_id import FileId
from perfmapd.native.runtimes.python import Extent
from perfmapd.native.unwinder import Code
from perfmapd.runtimes.protocol import MappedBinary
from perfmapd.symbols.elf_headers import EXECUTABLE, Headers

LARGEST_SECTION = 64 << 20
_MAX_SEGMENTS = 4  # of code, in one file
_SYMBOL = struct.Struct("<I2xHQQ")  # name, section, address and size

Build = TypeVar("Build")


def symbols_in(
    headers: Headers, table: bytes, strings: bytes, sought: Iterable[bytes]
) -> dict[bytes, Extent]:
    """Looks up symbols in a symbol table, and returns those that it defines."""
    names = headers.content(strings, LARGEST_SECTION)
    wanted: dict[int, bytes] = {}  # by where the name starts
    for name in sought:
        wanted |= {match.start(): name for match in re.finditer(name + b"\0", names)}
    if not wanted:
        return {}
    entries = headers.content(table, LARGEST_SECTION)
    if headers.is_wide:
        rows = _SYMBOL.iter_unpack(entries[: len(entries) - len(entries) % _SYMBOL.size])
    else:
        narrow = struct.iter_unpack("<3I2xH", entries[: len(entries) - len(entries) % 16])
        rows = ((name, section, address, size) for name, address, size, section in narrow)
    return {
        wanted[name]: Extent(address, size)
        for name, section, address, size in rows
        if section and name in wanted
    }


def exported(headers: Headers, sought: Iterable[bytes]) -> dict[bytes, Extent]:
    return symbols_in(headers, b".dynsym", b".dynstr", sought)


def code_segments(headers: Headers) -> Iterator[tuple[int, int]]:
    """Yields the offset and the stated address of the first page of each segment of code."""
    for load in [load for load in headers.loads if load.flags & EXECUTABLE][:_MAX_SEGMENTS]:
        within_page = load.offset % PAGE_SIZE
        yield load.offset - within_page, load.address - within_page


class Loaded(NamedTuple, Generic[Build]):
    """A build in a process: where a segment of its code is, and the address stated for that."""

    start: int
    address: int
    build: Build

    @property
    def bias(self) -> int:
        return self.start - self.address


class Builds(Generic[Build]):
    """The files that hold one runtime. Any thread may call it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # By file and offset: the latest image's id, the address stated for that, and its build.
        self._builds: dict[tuple[FileId, int], tuple[int, int, Build]] = {}

    def __bool__(self) -> bool:
        return bool(self._builds)

    def add(self, binary: MappedBinary, headers: Headers, build: Build) -> None:
        with self._lock:
            for offset, address in code_segments(headers):
                self._builds[binary.file_id, offset] = binary.image_id, address, build

    def keep(self, is_in_use: Callable[[int], bool]) -> None:
        with self._lock:
            self._builds = {key: own for key, own in self._builds.items() if is_in_use(own[0])}

    def among(self, code: Iterable[Code]) -> Loaded[Build] | None:
        """Finds one among a process's code. The program's own, the lowest, comes first."""
        if not self._builds:
            return None
        for start, _, offset, inode, _, device, _, path_crc in code:
            if found := self._builds.get((FileId(device, inode, path_crc), offset)):
                return Loaded(start, *found[1:])
        return None
