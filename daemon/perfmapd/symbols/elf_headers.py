"""The few facts about an ELF file that the recorder needs at once, read within fixed bounds.

Symbols and DWARF are for libelf, in the worker.
"""

import os
import struct
from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple, Self

MAGIC = b"\x7fELF"
MACHINES = {"i386": 3, "x86_64": 62, "aarch64": 183}  # e_machine, by architecture
OBJECT = 1  # a kind of file
LOAD, DYNAMIC, NOTE = 1, 2, 4  # kinds of segment
EXECUTABLE, WRITABLE = 1, 2  # their flags
STRINGS, NOTES, NO_BITS = 3, 7, 8  # kinds of section
CODE, COMPRESSED = 4, 0x800  # flags of theirs
_MAX_SEGMENTS = 256
_LONGEST_NOTES, _LONGEST_NAMES = 1 << 16, 1 << 22
_FARTHEST = 1 << 48

Read = Callable[[int, int], bytes]  # given a size and an offset; it may give less


class ProgramHeader(NamedTuple):
    """One segment of an ELF file."""

    kind: int
    flags: int
    offset: int
    address: int
    size: int  # in the file
    size_in_memory: int

    @property
    def end(self) -> int:
        return self.offset + self.size


class Section(NamedTuple):
    """One section of an ELF file."""

    name: bytes
    kind: int
    flags: int
    offset: int
    size: int


def build_id_among(notes: bytes, order: str) -> bytes | None:
    at = 0
    while at + 12 <= len(notes):
        name_size, size, kind = struct.unpack_from(order + "3I", notes, at)
        name, at = notes[at + 12 : at + 12 + name_size], at + 12 + (name_size + 3 & ~3)
        if kind == 3 and name == b"GNU\0" and 4 <= size <= min(64, len(notes) - at):
            return notes[at : at + size]
        at += size + 3 & ~3
    return None


class Headers:
    """An ELF file's headers. Raises ValueError if there is no sound ELF header."""

    def __init__(self, read: Read) -> None:
        self._read = read
        self.raw = header = read(64, 0)
        if len(header) < 64 or header[:4] != MAGIC or not {*header[4:6]} <= {1, 2}:
            raise ValueError("not an ELF file")
        self.is_wide, self.order = header[4] == 2, "<>"[header[5] - 1]
        self.word = "Q" if self.is_wide else "I"
        fields = struct.unpack_from(f"{self.order}HHI3{self.word}I6H", header, 16)
        self.kind, self.machine, version, _, at, self.sections_at = fields[:6]
        size, stride, count = fields[7:10]
        self._section_stride, self._section_count, self._names_index = fields[10:]
        if version != 1 or size != (64 if self.is_wide else 52) or count > _MAX_SEGMENTS:
            raise ValueError("a damaged ELF header")
        self.segments = [
            ProgramHeader(*row) if self.is_wide else ProgramHeader(row[0], row[5], *row[1:5])
            for row in self._table(
                "IIQQ8xQQ8x" if self.is_wide else "III4xIII4x", at, stride, count
            )
        ]
        self.loads = [segment for segment in self.segments if segment.kind == LOAD]

    @classmethod
    def of_file(cls, fd: int) -> Self:
        return cls(partial(os.pread, fd))

    def _bytes(self, offset: int, size: int, max_size: int) -> bytes:
        return self._read(size, offset) if size <= max_size and offset < _FARTHEST else b""

    def _table(self, fields: str, at: int, stride: int, count: int) -> list[tuple[int, ...]]:
        layout = struct.Struct(self.order + fields)
        data = self._bytes(at, count * stride, _LONGEST_NAMES) if stride == layout.size else b""
        return list(layout.iter_unpack(data)) if at and len(data) == count * stride else []

    @cached_property
    def sections(self) -> list[Section]:
        """The sections, or none unless they are sound, which in memory they may well not be."""
        fields = "IIQ8xQQ24x" if self.is_wide else "III4xII16x"
        rows = self._table(fields, self.sections_at, self._section_stride, self._section_count)
        if self._names_index >= len(rows) or any(rows[0]) or rows[self._names_index][1] != STRINGS:
            return []
        names = self._bytes(rows[self._names_index][3], rows[self._names_index][4], _LONGEST_NAMES)
        if names[:1] != b"\0" or not names.strip(b"\0") or max(rows)[0] >= len(names):
            return []
        return [Section(names[at : at + 32].partition(b"\0")[0], *rest) for at, *rest in rows]

    @property
    def file_size(self) -> int:
        ends = [segment.end for segment in self.loads]
        if self.sections:
            ends.append(self.sections_at + self._section_count * self._section_stride)
            ends += (s.offset + s.size for s in self.sections if s.kind != NO_BITS)
        return max(ends, default=0)

    def has(self, name: bytes) -> bool:
        return any(s.name == name and s.kind != NO_BITS for s in self.sections)

    def content(self, name: bytes, max_size: int = 4096) -> bytes:
        found = (s for s in self.sections if s.name == name and s.kind != NO_BITS)
        return next((self._bytes(s.offset, s.size, max_size) for s in found), b"")

    def at(self, address: int, size: int) -> bytes:
        """Reads what the file has for an address that it states."""
        holders = (s for s in self.loads if s.address <= address <= s.address + s.size - size)
        return next((self._bytes(s.offset + address - s.address, size, size) for s in holders), b"")

    @cached_property
    def build_id(self) -> bytes | None:
        # A debug file keeps its program's segments, whose offsets no longer hold.
        places = [(s.offset, s.size) for s in self.sections if s.kind == NOTES]
        places = places or [(s.offset, s.size) for s in self.segments if s.kind == NOTE]
        notes = (self._bytes(offset, size, _LONGEST_NOTES) for offset, size in places[:32])
        return next(filter(None, (build_id_among(some, self.order) for some in notes)), None)

    @property
    def debug_link(self) -> tuple[bytes, int] | None:
        """The debug file's name and CRC."""
        link = self.content(b".gnu_debuglink")
        name = link.partition(b"\0")[0]
        if not name or b"/" in name or len(link) < len(name) + 5:
            return None
        return name, struct.unpack(self.order + "I", link[-4:])[0]

    @property
    def shared_link(self) -> tuple[bytes, bytes] | None:
        """The path and build id of the DWARF that dwz has moved out of a debug file."""
        path, _, build_id = self.content(b".gnu_debugaltlink").partition(b"\0")
        return (path, build_id) if build_id else None


def loaded_size_of(fd: int) -> int:
    """Returns where in a file its last segment ends, or a size beyond all if it has none."""
    try:
        return max(segment.end for segment in Headers.of_file(fd).loads)
    except ValueError:
        return _FARTHEST
