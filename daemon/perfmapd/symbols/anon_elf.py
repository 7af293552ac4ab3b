"""Recognises an ELF image that a private loader has put in memory, and makes a file of it again."""

import struct
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from perfmapd.symbols import elf_headers as elf
from perfmapd.symbols.elf_headers import Headers, ProgramHeader

LARGEST = 1 << 30
_CHUNK = 1 << 20
_LONGEST_DYNAMIC = 1 << 14
_HASH, _STRINGS, _SYMBOLS, _STRINGS_SIZE, _GNU_HASH = 4, 5, 6, 10, 0x6FFFFEF5

Read = Callable[[int, int], bytes]  # given a size and an address; zeros where there is nothing


class Piece(NamedTuple):
    """Addresses that show part of a file."""

    start: int
    end: int
    offset: int


class MemoryImage(NamedTuple):
    """An ELF image in a process's memory, and how to put its file together again."""

    code: list[Piece]
    identity: object  # differs between builds, and stays as the program runs
    size: int
    parts: list[Piece]  # what is copied
    patches: dict[int, bytes]  # by offset: the file's bytes, where memory's will not do
    ends: list[int]  # where it changes if it is still being loaded, or another takes its place

    def chunks(self, read: Read) -> Iterator[bytes]:
        for low in range(0, self.size, _CHUNK):
            high = min(low + _CHUNK, self.size)
            chunk = bytearray(high - low)
            for start, end, offset in self.parts:
                if (first := max(low, offset)) < (last := min(high, offset + end - start)):
                    chunk[first - low : last - low] = read(last - first, start + first - offset)
            for offset, patch in self.patches.items():
                if (first := max(low, offset)) < (last := min(high, offset + len(patch))):
                    chunk[first - low : last - low] = patch[first - offset : last - offset]
            yield bytes(chunk)


def recognise(read: Read, base: int) -> MemoryImage | None:
    """Returns the image whose ELF header is at `base`, if its layout is certain."""
    try:
        headers = Headers(lambda size, offset: read(size, base + offset))
    except ValueError:
        return None
    image = (
        _object(read, base, headers) if headers.kind == elf.OBJECT else _linked(read, base, headers)
    )
    return image if image and image.code else None


def _whole(
    read: Read, base: int, headers: Headers, code: list[tuple[int, int]]
) -> MemoryImage | None:
    """Describes an image that lies in memory just as it did in its file."""
    if (size := headers.file_size) > LARGEST:
        return None
    strings = [s for s in headers.sections if s.kind == elf.STRINGS][:4]
    sums = [zlib.crc32(read(min(s.size, _CHUNK), base + s.offset)) for s in strings]
    identity = headers.raw, headers.segments, headers.sections, headers.build_id, sums
    pieces = [Piece(base + at, base + at + length, at) for at, length in code if length]
    ends = [base, base + min(headers.sections_at, LARGEST)]
    return MemoryImage(pieces, identity, size, [Piece(base, base + size, 0)], {}, ends)


def _object(read: Read, base: int, headers: Headers) -> MemoryImage | None:
    code = [s for s in headers.sections if s.flags & elf.CODE and s.kind != elf.NO_BITS]
    return _whole(read, base, headers, [(s.offset, s.size) for s in code])


def _linked(read: Read, base: int, headers: Headers) -> MemoryImage | None:
    """Finds, by its dynamic table, whether an image lies as in its file or as its segments say."""
    if not headers.loads:
        return None
    bias = base - (headers.loads[0].address - headers.loads[0].offset)
    ends = (bias + segment.address + segment.size for segment in headers.loads)
    if not all(base <= end <= base + 4 * LARGEST for end in ends):
        return None
    text = [segment for segment in headers.loads if segment.flags & elf.EXECUTABLE]
    dynamic = next((segment for segment in headers.segments if segment.kind == elf.DYNAMIC), None)
    as_laid = dynamic and _dynamic_table(read, headers, dynamic, bias + dynamic.address, bias)
    as_filed = dynamic and _dynamic_table(read, headers, dynamic, base + dynamic.offset, bias)
    is_either = all(bias + segment.address == base + segment.offset for segment in text)
    is_filed = bool(headers.sections) or bool(as_filed and not as_laid)
    if is_filed and (is_either or not as_laid):
        return _whole(read, base, headers, [(segment.offset, segment.size) for segment in text])
    if as_laid or (is_either and not dynamic):
        return _laid_out(read, headers, bias, dynamic, as_laid or {})
    return None


def _is_data(segment: ProgramHeader) -> bool:
    return segment.flags & (elf.WRITABLE | elf.EXECUTABLE) == elf.WRITABLE


def _laid_out(
    read: Read, headers: Headers, bias: int, dynamic: ProgramHeader | None, table: dict[int, int]
) -> MemoryImage | None:
    """Describes an image whose segments a loader has put at their addresses."""

    def piece(segment: ProgramHeader) -> Piece:
        return Piece(bias + segment.address, bias + segment.address + segment.size, segment.offset)

    if (size := max(segment.end for segment in headers.loads)) > LARGEST:
        return None
    # The program's data is no business of ours.
    parts = [piece(s) for s in headers.loads if not _is_data(s) or not s.offset]
    code = [piece(s) for s in headers.loads if s.flags & elf.EXECUTABLE and s.size]
    # The section headers were not loaded, so e_shoff, e_shnum and e_shstrndx are cleared.
    patches = {40: bytes(8), 60: bytes(4)} if headers.is_wide else {32: bytes(4), 48: bytes(4)}
    names = b""
    if dynamic and table:
        kept = [(tag, table[tag]) for tag in (_HASH, _GNU_HASH, _STRINGS, _SYMBOLS) if tag in table]
        entry = struct.Struct(headers.order + 2 * headers.word)
        patches[dynamic.offset] = b"".join(entry.pack(*pair) for pair in (*kept, (0, 0)))
        names = read(min(table.get(_STRINGS_SIZE, 0), _CHUNK), bias + table[_STRINGS])
    identity = headers.raw, headers.segments, headers.build_id, zlib.crc32(names)
    base = bias + headers.loads[0].address - headers.loads[0].offset
    # With no table to go by, it may be a whole file that is only half read.
    ends = [base] if table else [base, base + min(headers.sections_at, LARGEST)]
    return MemoryImage(code, identity, size, parts, patches, ends)


def _dynamic_table(
    read: Read, headers: Headers, dynamic: ProgramHeader, address: int, bias: int
) -> dict[int, int]:
    """Reads the dynamic table at an address, if any, undoing a loader's relocation of it."""

    def is_inside(stated: int) -> bool:
        return any(0 <= stated - segment.address < segment.size for segment in headers.loads)

    entry = struct.Struct(headers.order + 2 * headers.word)
    size = min(dynamic.size, _LONGEST_DYNAMIC) // entry.size * entry.size
    table: dict[int, int] = {}
    for tag, value in entry.iter_unpack(read(size, address) if 0 <= address < 1 << 62 else b""):
        if not tag:
            is_sound = all(is_inside(table.get(needed, -1)) for needed in (_STRINGS, _SYMBOLS))
            return table if is_sound else {}
        table[tag] = value - bias if not is_inside(value) and is_inside(value - bias) else value
    return {}
