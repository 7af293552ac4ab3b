"""Turns columns of whole numbers into bytes that compress well, and back."""

import struct
from array import array
from collections.abc import Iterable, Sequence

_HEADER = struct.Struct("<cI")  # a type code of `array`, and a count


def _narrowest(column: Sequence[int]) -> str:
    least, most = (min(column), max(column)) if column else (0, 0)
    if least < 0:
        return "q"
    return "B" if most < 1 << 8 else "H" if most < 1 << 16 else "I" if most < 1 << 32 else "Q"


def pack_columns(columns: Iterable[Sequence[int]]) -> bytes:
    """Packs each column as its numbers' lowest bytes, then their second lowest, and so on."""
    parts = []
    for column in columns:
        numbers = array(_narrowest(column), column)
        plain, width = numbers.tobytes(), numbers.itemsize
        parts.append(_HEADER.pack(numbers.typecode.encode(), len(numbers)))
        parts += [plain[at::width] for at in range(width)]
    return b"".join(parts)


def unpack_columns(packed: bytes) -> list[list[int]]:
    """Raises ValueError or struct.error if the bytes are not of `pack_columns`."""
    columns, at = [], 0
    while at < len(packed):
        code, count = _HEADER.unpack_from(packed, at)
        numbers, at = array(code.decode()), at + _HEADER.size
        width = numbers.itemsize
        if code not in b"BHIQq" or at + count * width > len(packed):
            raise ValueError("its columns are malformed")
        plain = bytearray(count * width)
        for byte in range(width):
            plain[byte::width] = packed[at : (at := at + count)]
        numbers.frombytes(plain)
        columns.append(numbers.tolist())
    return columns
