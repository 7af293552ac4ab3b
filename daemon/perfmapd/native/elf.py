"""ELF symbols and source lines, and the way to become fit to read a stranger's."""

import os
from typing import Any

from perfmapd.native._c import checked, ffi, lib, owned

Place = tuple[str | None, str | None, int | None]  # an inlined function, its file and its line
# With this bit, an offset is instead the address of a variable, as the file states it.
VARIABLE = 1 << 64
# How much `generated_rules` reads around a site.
CODE_BEFORE: int = lib.PM_CODE_BEFORE
CODE_AFTER: int = lib.PM_CODE_AFTER


def _text(pointer: Any) -> bytes:
    return b"" if pointer == ffi.NULL else bytes(ffi.string(pointer))


def demangle(name: bytes) -> str:
    return str(_text(lib.pm_demangle(name)) or name, "utf-8", "backslashreplace")


class ElfSymbols:
    """Raises ValueError unless the file is an ELF executable, library or object file."""

    def __init__(self, fd: int, debug_fd: int, shared_debug_fd: int, mini_debug: bytes) -> None:
        self._mini_debug = ffi.new("char[]", mini_debug)
        elf = lib.pm_elf_open(fd, debug_fd, shared_debug_fd, self._mini_debug, len(mini_debug))
        if elf == ffi.NULL:
            raise ValueError("not an ELF executable or library")
        self._elf = owned(elf, lib.pm_elf_free)
        self._is_stub = ffi.new("bool *")

    def __len__(self) -> int:
        return int(lib.pm_elf_symbol_count(self._elf))

    def name(self, offset: int) -> str | None:
        if offset & VARIABLE:
            found, is_stub = lib.pm_elf_variable(self._elf, offset - VARIABLE), False
        else:
            found, is_stub = lib.pm_elf_name(self._elf, offset, self._is_stub), self._is_stub[0]
        unversioned = _text(found).partition(b"@")[0]
        return demangle(unversioned) + "@plt" * is_stub if unversioned else None

    def places(self, offset: int) -> list[Place]:
        """Innermost first. The last is in the function that has the symbol, and names none."""
        found = ffi.new("struct pm_place **")
        count = 0 if offset & VARIABLE else lib.pm_elf_places(self._elf, offset, found)
        return [_place(found[0][index]) for index in range(count)]

    def rules(self, sites: list[int]) -> bytes:
        """How to unwind from each, in the form that the drain takes."""
        to = ffi.new("uint8_t[]", len(sites) * lib.PM_RULE_SIZE)
        return bytes(ffi.buffer(to, lib.pm_elf_rules(self._elf, sites, len(sites), to)))


def generated_rules(fd: int, sites: list[int]) -> bytes:
    """Reads rules from instructions. The file holds a process's code, at its addresses."""
    to = ffi.new("uint8_t[]", len(sites) * lib.PM_RULE_SIZE)
    return bytes(ffi.buffer(to, lib.pm_generated_rules(fd, sites, len(sites), to)))


def _place(place: Any) -> Place:
    folder, file = _text(place.folder), _text(place.file)
    if file and folder.startswith(b"/"):  # a relative one is part of the file's name already
        file = os.path.join(folder, file)
    return (
        demangle(_text(place.function)) or None,
        file.decode(errors="backslashreplace") or None,
        place.line or None,
    )


def drop_privileges(uid: int, gid: int) -> None:
    checked(lib.pm_drop_privileges(uid, gid))
