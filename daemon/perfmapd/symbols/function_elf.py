"""Wraps one generated function and its .eh_frame in an ELF file, so that libdw can read them."""

import os
import struct

from perfmapd.symbols.elf_headers import MACHINES

_HEADER = struct.Struct("=16sHHIQQQIHHHHHH")
_SEGMENT = struct.Struct("=IIQQQQQQ")
_SECTION = struct.Struct("=IIQQQQIIQQ")
_IDENT = b"\x7fELF\x02\x01\x01"  # 64 bits, little-endian
_ET_DYN, _PT_LOAD, _PF_RX = 3, 1, 5
_SHT_PROGBITS, _SHT_STRTAB, _SHF_ALLOC = 1, 3, 2
_NAMES = b"\0.eh_frame\0.shstrtab\0"

TEXT_OFFSET = 128


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 8)


def build(code: bytes, eh_frame: bytes) -> bytes:
    """Returns the file, in which the code lies at TEXT_OFFSET.

    A jitdump's .eh_frame finds its function by distance, and takes itself to lie right after the
    code, at a multiple of 8.
    """
    frames_at = TEXT_OFFSET + len(_padded(code))
    names_at = frames_at + len(_padded(eh_frame))
    sections_at = names_at + len(_padded(_NAMES))
    sections = [
        (0, 0, 0, 0, 0, 0),
        (_NAMES.index(b".eh"), _SHT_PROGBITS, _SHF_ALLOC, frames_at, frames_at, len(eh_frame)),
        (_NAMES.index(b".sh"), _SHT_STRTAB, 0, 0, names_at, len(_NAMES)),
    ]
    kind = (_IDENT, _ET_DYN, MACHINES[os.uname().machine], 1)
    places = (0, _HEADER.size, sections_at, 0)  # the entry, segments, sections; and no flags
    counts = (_HEADER.size, _SEGMENT.size, 1, _SECTION.size, len(sections), len(sections) - 1)
    segment = _SEGMENT.pack(_PT_LOAD, _PF_RX, 0, 0, 0, names_at, names_at, 8)
    head = (_HEADER.pack(*kind, *places, *counts) + segment).ljust(TEXT_OFFSET, b"\0")
    table = b"".join(_SECTION.pack(*section, 0, 0, 1, 0) for section in sections)
    return head + _padded(code) + _padded(eh_frame) + _padded(_NAMES) + table
