"""An ELF file that holds only names, each for a few bytes of made-up code."""

import struct
from itertools import accumulate

from perfmapd.symbols.elf_headers import MACHINES

_TEXT, _SLOT = 0x200, 16
_SECTION_NAMES = (b"", b".note.gnu.build-id", b".text", b".symtab", b".strtab", b".shstrtab")
_HEADER, _SEGMENT = struct.Struct("<16sHHI3QI6H"), struct.Struct("<II6Q")
_SECTION, _SYMBOL = struct.Struct("<II4QII2Q"), struct.Struct("<IBBHQQ")
_GLOBAL_FUNCTION = 0x12


def offset_of(index: int) -> int:
    """Gives the middle of a name's code, since some readers step back from a return address."""
    return _TEXT + index * _SLOT + _SLOT // 2


def _strings(names: list[bytes] | tuple[bytes, ...]) -> tuple[bytes, list[int]]:
    return b"\0".join(names) + b"\0", [0, *accumulate(len(name) + 1 for name in names)]


def symbol_file(names: list[bytes], build_id: bytes, architecture: str) -> bytes:
    strings, places = _strings([b"", *names])
    section_names, name_places = _strings(_SECTION_NAMES)
    note = struct.pack("<3I4s", 4, len(build_id), 3, b"GNU") + build_id
    note_at, text_end = _HEADER.size + 2 * _SEGMENT.size, _TEXT + len(names) * _SLOT
    symbols = bytes(_SYMBOL.size) + b"".join(
        _SYMBOL.pack(places[index + 1], _GLOBAL_FUNCTION, 0, 2, _TEXT + index * _SLOT, _SLOT)
        for index in range(len(names))
    )
    symbols_at = text_end + len(_SECTION_NAMES) * _SECTION.size
    strings_at = symbols_at + len(symbols)
    sections = [  # type, flags, address, offset, size, link, info, alignment, size of an entry
        (0,) * 9,
        (7, 2, note_at, note_at, len(note), 0, 0, 4, 0),
        (1, 6, _TEXT, _TEXT, text_end - _TEXT, 0, 0, _SLOT, 0),
        (2, 0, 0, symbols_at, len(symbols), 4, 1, 8, _SYMBOL.size),
        (3, 0, 0, strings_at, len(strings), 0, 0, 1, 0),
        (3, 0, 0, strings_at + len(strings), len(section_names), 0, 0, 1, 0),
    ]
    sizes = _HEADER.size, _SEGMENT.size, 2, _SECTION.size, len(sections), len(sections) - 1
    machine = MACHINES.get(architecture, 0)
    head = _HEADER.pack(b"\x7fELF\2\1\1", 3, machine, 1, 0, _HEADER.size, text_end, 0, *sizes)
    head += _SEGMENT.pack(1, 5, 0, 0, 0, text_end, text_end, 4096)
    head += _SEGMENT.pack(4, 4, note_at, note_at, note_at, len(note), len(note), 4)
    table = b"".join(_SECTION.pack(name_places[i], *fields) for i, fields in enumerate(sections))
    return (head + note).ljust(text_end, b"\0") + table + symbols + strings + section_names
