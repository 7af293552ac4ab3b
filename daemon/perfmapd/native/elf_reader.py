"""Reads symbols, source lines and unwind rules from ELF files, and demangles names.

Importing this loads libdw and libelf, so only the unprivileged ELF worker does.
"""

import os
import struct
from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any

from perfmapd._elf import ffi, lib
from perfmapd.native.elf import Place, Skeleton, Symbol


class Folding(IntEnum):
    """Which identical functions the tools that made a file can fold into one."""

    STATICS = lib.PM_FOLDS_STATICS
    ANY = lib.PM_FOLDS_ANY
    ANY_AND_DROPS_STATICS = lib.PM_FOLDS_AND_DROPS_STATICS  # gold keeps no symbol of a folded one


class Demangling(IntEnum):
    """How much a demangled name says."""

    BARE = lib.PM_BARE
    PARAMETERS = lib.PM_PARAMETERS
    EVERYTHING = lib.PM_EVERYTHING


def _text(pointer: Any) -> bytes:
    return b"" if pointer == ffi.NULL else bytes(ffi.string(pointer))


def _items(found: Any, count: int) -> Any:
    """Gives the array that a function has pointed `found` to. With no items it may be NULL."""
    return found[0][0:count] if count else ()


def libiberty_demangle(name: bytes, detail: Demangling) -> bytes:
    """Returns nothing if the name is not mangled, or is too much for the library."""
    return _text(lib.pm_demangle(name, detail))


def is_deleting_destructor(name: bytes) -> bool:
    return bool(lib.pm_is_deleting_destructor(name))


class ElfSymbols:
    """An open ELF file, with its debug files.

    Raises ValueError unless it is an executable, a library or an object file.
    """

    def __init__(self, fd: int, debug_fds: Sequence[int], mini_debug: bytes) -> None:
        """Takes descriptors in the order of struct pm_debug_files, with -1 for a missing one."""
        self._mini_debug = ffi.new("char[]", mini_debug)
        elf = lib.pm_elf_open(fd, (*debug_fds, self._mini_debug, len(mini_debug)))
        if elf == ffi.NULL:
            raise ValueError("not an ELF executable or library")
        self._elf = ffi.gc(elf, lib.pm_elf_free)
        self._address, self._found = ffi.new("uint64_t *"), ffi.new("struct pm_symbol **")
        self.folding = Folding(lib.pm_elf_folding(self._elf))

    def __len__(self) -> int:
        return int(lib.pm_elf_symbol_count(self._elf))

    def address(self, offset: int) -> int | None:
        """Returns the address that the file states for an offset."""
        is_stated = lib.pm_elf_address(self._elf, offset, self._address)
        return int(self._address[0]) if is_stated else None

    def function_start(self, address: int) -> int | None:
        """Returns where the function that holds an address begins, by the unwind table."""
        is_found = lib.pm_elf_function_start(self._elf, address, self._address)
        return int(self._address[0]) if is_found else None

    def variable(self, address: int) -> bytes:
        return _text(lib.pm_elf_variable(self._elf, address))

    def at(self, address: int) -> list[Symbol]:
        """Returns the symbols of the code at an address. The first is the one that perf shows."""
        return self._symbols(lib.pm_elf_symbols_at(self._elf, address, self._found))

    def namesakes(self, name: bytes) -> list[Symbol]:
        """Returns the symbols that read as this name does when demangled, and rarely another."""
        return self._symbols(lib.pm_elf_namesakes(self._elf, name, self._found))

    def static_functions(self, start: int, size: int) -> list[Symbol]:
        """Returns the static functions that DWARF puts in just this range."""
        return self._symbols(lib.pm_elf_static_functions(self._elf, start, size, self._found))

    def line_sequences(self, address: int) -> int:
        """Counts the line sequences that hold an address. Each folded function leaves one."""
        return int(lib.pm_elf_line_sequences(self._elf, address))

    def _symbols(self, count: int) -> list[Symbol]:
        return [
            Symbol(
                _text(s.name), _text(s.source), s.start, s.size, s.binding, s.is_alias, s.is_stub
            )
            for s in _items(self._found, count)
        ]

    def places(self, address: int, describe: Callable[[bytes], str]) -> list[Place]:
        """Returns where in the source an address is, with inlined functions named by `describe`.

        The innermost comes first. The last is in the function that has the symbol, and names none.
        """
        found = ffi.new("struct pm_place **")
        count = lib.pm_elf_places(self._elf, address, found)
        return [_place(place, describe) for place in _items(found, count)]

    def lacks_split_unit(self, address: int) -> bool:
        """Says whether `places` has given no inlined functions for want of a .dwo file."""
        return bool(lib.pm_elf_lacks_split_unit(self._elf, address))

    def skeletons(self) -> list[Skeleton]:
        found = ffi.new("struct pm_skeleton **")
        count = lib.pm_elf_skeletons(self._elf, found)
        return [
            Skeleton(unit.id, os.fsdecode(_text(unit.folder)), os.fsdecode(_text(unit.file)))
            for unit in _items(found, count)
        ]

    def rules(self, sites: list[int]) -> bytes:
        """Returns the unwind rule for each site, in the form that the drain takes."""
        to = ffi.new("uint8_t[]", len(sites) * lib.PM_RULE_SIZE)
        return bytes(ffi.buffer(to, lib.pm_elf_rules(self._elf, sites, len(sites), to)))


def generated_rules(fd: int, sites: list[int]) -> bytes:
    """Reads rules from instructions. The file holds a process's code, at its addresses."""
    to = ffi.new("uint8_t[]", len(sites) * lib.PM_RULE_SIZE)
    return bytes(ffi.buffer(to, lib.pm_generated_rules(fd, sites, len(sites), to)))


def marks_in(code: bytes) -> list[tuple[int, int, int, int]]:
    """Lists where a function of this machine's branches or moves the stack: struct pm_mark."""
    to = ffi.new("struct pm_mark[]", len(code))
    count = lib.pm_list_marks(code, len(code), to, len(to))
    return list(struct.iter_unpack("=4i", ffi.buffer(to, count * ffi.sizeof("struct pm_mark"))))


def _place(place: Any, describe: Callable[[bytes], str]) -> Place:
    function, folder, file = _text(place.function), _text(place.folder), _text(place.file)
    if file and folder.startswith(b"/"):  # a relative one is part of the file's name already
        file = os.path.join(folder, file)
    return (
        describe(function) if function else None,
        file.decode(errors="backslashreplace") or None,
        place.line or None,
    )
