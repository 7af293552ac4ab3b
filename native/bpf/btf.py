"""Reads member offsets of kernel structures, and the shapes of hooks, from BTF.

libbpf could answer, but an older one refuses the whole of a newer kernel's file. This needs only
the sizes of the records that lie before the ones it wants.
"""

import struct
from collections.abc import Iterator

_STRUCT, _UNION, _TYPEDEF, _FUNC = 4, 5, 8, 12
# A type's size in words, by kind: its fixed part, and what each of its `vlen` items adds.
_FIXED = [3 + {1: 1, 3: 3, 14: 1, 17: 1}.get(kind, 0) for kind in range(20)]
_EACH = [{4: 3, 5: 3, 6: 2, 13: 2, 15: 3, 19: 3}.get(kind, 0) for kind in range(20)]


class Btf:
    """A kernel's BTF, indexed by type. Every failure is a ValueError."""

    def __init__(self, data: bytes) -> None:
        if len(data) < 24 or struct.unpack_from("=H", data) != (0xEB9F,):
            raise ValueError("not BTF")
        header, start, size, strings = struct.unpack_from("=IIII", data, 4)
        types = memoryview(data)[header + start : header + start + size]
        self._words = words = types[: len(types) // 4 * 4].cast("I")
        self._strings = data[header + strings :]
        self._places: dict[str, int] = {}
        self._types = types_at = [0]  # where each type starts; ids count from 1
        self._structs: dict[int, int] = {}  # ids, by where the name starts
        self._functions: dict[int, int] = {}  # likewise
        self._typedefs: dict[int, int] = {}  # the ids that they stand for, likewise
        at, fixed, each = 0, _FIXED, _EACH
        try:
            while True:  # there are over 100,000, and the recorder is waiting
                info = words[at + 1]
                kind = info >> 24 & 0x1F
                if kind == _STRUCT:
                    self._structs.setdefault(words[at], len(types_at))
                elif kind == _FUNC:
                    self._functions[words[at]] = len(types_at)
                elif kind == _TYPEDEF:
                    self._typedefs[words[at]] = words[at + 2]
                types_at.append(at)
                at += fixed[kind] + each[kind] * (info & 0xFFFF)
        except IndexError:
            pass  # the end, or a kind that is newer than this list

    def _place_of(self, name: str) -> int:
        if name not in self._places:
            self._places[name] = self._strings.find(b"\0%s\0" % name.encode()) + 1
        return self._places[name]

    def has_name(self, name: str) -> bool:
        return self._place_of(name) > 0

    def tracepoint_arguments(self, tracepoint: str) -> int:
        """Counts a tracepoint's arguments. The function in its typedef takes one more."""
        try:
            pointer = self._types[self._typedefs[self._place_of(f"btf_trace_{tracepoint}")]]
            return int(self._words[self._types[self._words[pointer + 2]] + 1] & 0xFFFF) - 1
        except LookupError:
            raise ValueError(f"the kernel's BTF has no tracepoint {tracepoint}") from None

    def function_id(self, function: str) -> int:
        name = self._place_of(function)
        if not name or name not in self._functions:
            raise ValueError(f"the kernel's BTF has no function {function}")
        return self._functions[name]

    def parameters(self, function: str) -> list[str]:
        """Returns the names of a function's parameters."""
        try:
            at = self._types[self._words[self._types[self.function_id(function)] + 2]]
        except IndexError:
            raise ValueError(f"the kernel's BTF does not describe {function}") from None
        names = self._words[at + 3 : at + 3 + 2 * (self._words[at + 1] & 0xFFFF) : 2]
        return [self._strings[name : self._strings.index(0, name)].decode() for name in names]

    def offset(self, structure: str, member: str) -> int:
        return self.bit_offset(structure, member) // 8

    def bit_offset(self, structure: str, member: str) -> int:
        name = self._place_of(structure)
        if not name or name not in self._structs:
            raise ValueError(f"the kernel's BTF has no struct {structure}")
        for found, bits in self._members(self._structs[name], depth=0):
            if self._strings.startswith(b"%s\0" % member.encode(), found):
                return bits
        raise ValueError(f"the kernel's struct {structure} has no member {member}")

    def _members(self, type_id: int, depth: int) -> Iterator[tuple[int, int]]:
        """Yields names and bit offsets, those inside nameless structs and unions too."""
        if not 0 < type_id < len(self._types) or depth > 8:
            return
        at = self._types[type_id]
        info = self._words[at + 1]
        if info >> 24 & 0x1F not in (_STRUCT, _UNION):
            return
        members = self._words[at + 3 : at + 3 + 3 * (info & 0xFFFF)]
        for name, inner, place in zip(members[::3], members[1::3], members[2::3]):
            bits = place & 0xFFFFFF  # the top byte is a bitfield's width
            if name:
                yield name, bits
            else:
                yield from ((found, bits + more) for found, more in self._members(inner, depth + 1))
