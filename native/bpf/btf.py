"""Member offsets of kernel structures, from BTF.

libbpf could answer, but refuses a whole file in which it meets one kind of type newer than
itself. This stops reading once it has its answers, and they all come early.
"""

import struct
from collections.abc import Iterator

_STRUCT, _UNION = 4, 5
# The bytes that follow a type's header, by kind: fixed, and for each of its `vlen` items.
_FIXED = {1: 4, 3: 12, 14: 4, 17: 4}
_EACH = {4: 12, 5: 12, 6: 8, 13: 8, 15: 12, 19: 12}
_LAST_KIND = 19


class Btf:
    def __init__(self, data: bytes) -> None:
        try:
            magic, _, _, header, start, size, strings = struct.unpack_from("=HBBIIII", data)
        except struct.error:
            magic = 0
        if magic != 0xEB9F:
            raise ValueError("not BTF")
        self._data = data
        self._strings = header + strings
        self._next = header + start
        self._end = min(self._next + size, len(data))
        self._types = [0]  # where each type starts; ids count from 1
        self._structs: dict[bytes, int] = {}

    def offset(self, structure: str, member: str) -> int:
        name = structure.encode()
        while name not in self._structs:
            self._read_type(structure)
        for found, bits in self._members(self._structs[name], depth=0):
            if found == member.encode():
                return bits // 8
        raise ValueError(f"the kernel's struct {structure} has no member {member}")

    def _read_type(self, sought: str) -> None:
        at = self._next
        if at + 12 > self._end:
            raise ValueError(f"the kernel's BTF has no {sought}")
        name, info = struct.unpack_from("=II", self._data, at)
        kind = info >> 24 & 0x1F
        self._next += 12 + _FIXED.get(kind, 0) + _EACH.get(kind, 0) * (info & 0xFFFF)
        if kind > _LAST_KIND or self._next > self._end:
            raise ValueError(f"the kernel's BTF cannot be read as far as {sought}")
        if kind == _STRUCT and name:
            self._structs.setdefault(self._string(name), len(self._types))
        self._types.append(at)

    def _members(self, type_id: int, depth: int) -> Iterator[tuple[bytes, int]]:
        """Names and bit offsets, those inside nameless structs and unions too."""
        while type_id >= len(self._types):
            self._read_type(f"type {type_id}")
        at = self._types[type_id]
        (info,) = struct.unpack_from("=I", self._data, at + 4)
        if not type_id or depth > 8 or info >> 24 & 0x1F not in (_STRUCT, _UNION):
            return
        members = self._data[at + 12 : at + 12 + 12 * (info & 0xFFFF)]
        for name, inner, place in struct.iter_unpack("=III", members):
            bits = place & 0xFFFFFF  # the top byte is a bitfield's width
            if name:
                yield self._string(name), bits
            else:
                yield from ((found, bits + more) for found, more in self._members(inner, depth + 1))

    def _string(self, offset: int) -> bytes:
        start = self._strings + offset
        return self._data[start : self._data.find(b"\0", start)]
