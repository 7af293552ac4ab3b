"""Reads what the kernel tells of its own code. Failures are OSErrors."""

import os
import re
from typing import Self

from perfmapd.native._c import checked, ffi, lib, owned

_WHOLE_SYMBOL = re.compile(rb"(\S+)\+0x0/0x([0-9a-f]+)")


class QuietRings:
    """Rings that are read now and then, all at once. It is for one thread at a time."""

    def __init__(self) -> None:
        self._c = owned(lib.pm_quiet_rings_new(), lib.pm_quiet_rings_free)
        self._size, self._has_lost = ffi.new("size_t *"), ffi.new("bool *")

    def add(self, fd: int, size: int) -> None:
        checked(lib.pm_quiet_rings_add(self._c, fd, size))

    def take(self) -> tuple[bytes, bool]:
        """Returns the new records, and whether some may have been lost."""
        at = lib.pm_quiet_rings_take(self._c, self._size, self._has_lost)
        return bytes(ffi.buffer(at, self._size[0])) if self._size[0] else b"", self._has_lost[0]


class SymbolDescriber:
    """Asks the kernel where a symbol ends. See native/perf/symbol_describer.c."""

    def __init__(self) -> None:
        text_fd = ffi.new("int *")
        self._fds = checked(lib.pm_describer_open(text_fd)), text_fd[0]
        self._text = ffi.new("char[]", lib.PM_DESCRIPTION_SIZE + 1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for fd in self._fds:
            os.close(fd)

    def size_of(self, name: bytes, start: int) -> int:
        """Returns 0 unless a symbol of that name begins there."""
        checked(lib.pm_describe_symbol(*self._fds, start, self._text))
        found = _WHOLE_SYMBOL.match(ffi.string(self._text))
        return int(found[2], 16) if found and found[1] == name else 0
