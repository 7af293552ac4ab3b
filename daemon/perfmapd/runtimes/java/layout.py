"""Finds where a JVM's structures have their members, from the tables that it keeps for debuggers.

Those are gHotSpotVMStructs and gHotSpotVMTypes. Only the types that are named here are taken.
"""

import struct
from collections.abc import Iterator, Mapping
from functools import cache

from perfmapd.runtimes.java.memory import CorruptError, Memory, check

_COLUMNS = {
    "Struct": ("TypeName", "FieldName", "TypeString", "IsStatic", "Offset", "Address"),
    "Type": ("TypeName", "SuperclassName", "Size"),
}
# What libjvm must export.
SYMBOLS = [
    f"gHotSpotVM{table}{suffix}"
    for table, columns in _COLUMNS.items()
    for suffix in ("s", "EntryArrayStride", *(f"Entry{column}Offset" for column in columns))
]

_TYPES = {
    *("Abstract_VM_Version", "AbstractInterpreter", "InterpreterCodelet", "StubQueue"),
    *("CodeCache", "CodeHeap", "VirtualSpace", "HeapBlock", "HeapBlock::Header", "StubRoutines"),
    *("CodeBlob", "CompiledMethod", "nmethod", "PcDesc", "GrowableArrayBase", "GrowableArray<int>"),
    *("Method", "ConstMethod", "ConstantPool", "Klass", "Symbol"),
    *("Universe", "CollectedHeap", "PerfMemory", "PerfDataPrologue", "PerfDataEntry"),
}
_NUMBERS = {
    **dict.fromkeys(["bool", "jbyte", "signed char"], "b"),
    **dict.fromkeys(["int", "jint"], "i"),
    **dict.fromkeys(["unsigned int", "u4", "uint32_t"], "I"),
    **dict.fromkeys(["size_t", "address"], "Q"),
    "u2": "H",
    "int16_t": "h",
}
_MAX_ROWS, _LARGEST_ROW, _LARGEST_TYPE = 8192, 256, 4096
_WORD = struct.Struct("<Q")

_Members = dict[str, tuple[int, struct.Struct | None]]  # each one's offset, and its form if plain


class Fields:
    """One object, as it was when it was read."""

    def __init__(self, members: _Members, data: bytes) -> None:
        self._members, self._data = members, data

    def __contains__(self, name: str) -> bool:
        return name in self._members

    def __getitem__(self, name: str) -> int:
        offset, form = self._members.get(name, (0, None))
        if form is None or offset + form.size > len(self._data):
            raise CorruptError
        return int(form.unpack_from(self._data, offset)[0])


@cache
def _form_of(type_name: str) -> struct.Struct | None:
    code = "Q" if type_name.endswith("*") else _NUMBERS.get(type_name.removeprefix("volatile "))
    return struct.Struct(f"<{code}") if code else None


class Layout:
    """The layout of one JVM's types. `symbols` has the address of each of SYMBOLS."""

    def __init__(self, memory: Memory, symbols: Mapping[str, int]) -> None:
        self.memory, self._symbols = memory, symbols
        self._members: dict[str, _Members] = {name: {} for name in _TYPES}
        self._statics: dict[str, int] = {}
        self._sizes: dict[str, int] = {}
        for owner, (name, type_name, is_static, offset, address) in self._rows("Struct"):
            if is_static & 0xFFFFFFFF:
                self._statics[f"{owner}::{memory.c_string(name)}"] = address
            else:
                form = _form_of(memory.c_string(type_name)) if type_name else None
                self._members[owner][memory.c_string(name)] = offset, form
        for owner, (_, size) in self._rows("Type"):
            self._sizes[owner] = size
        for base in ("CompiledMethod", "CodeBlob"):
            self._members["nmethod"] = self._members[base] | self._members["nmethod"]

    def _rows(self, table: str) -> Iterator[tuple[str, list[int]]]:
        """Yields each row that is about a wanted type, with its other columns."""
        address, stride, *offsets = (
            self.memory.word(self._symbols[name])
            for name in SYMBOLS
            if name.startswith(f"gHotSpotVM{table}")
        )
        check(max(offsets) + _WORD.size <= stride <= _LARGEST_ROW)
        text_at = cache(self.memory.c_string)
        for index in range(_MAX_ROWS):
            row = self.memory.read(address + index * stride, stride)
            name, *columns = (_WORD.unpack_from(row, offset)[0] for offset in offsets)
            if not name:
                return
            if text_at(name) in _TYPES:
                yield text_at(name), columns

    def size(self, type_name: str) -> int:
        check(0 < self._sizes.get(type_name, 0) <= _LARGEST_TYPE)
        return self._sizes[type_name]

    def has(self, type_name: str, member: str) -> bool:
        return member in self._members[type_name]

    def offset(self, type_name: str, member: str) -> int:
        check(self.has(type_name, member))
        return self._members[type_name][member][0]

    def read(self, type_name: str, address: int) -> Fields:
        return Fields(self._members[type_name], self.memory.read(address, self.size(type_name)))

    def address_of(self, static: str) -> int:
        check(static in self._statics)
        return self._statics[static]

    def pointer(self, static: str) -> int:
        return self.memory.word(self.address_of(static))
