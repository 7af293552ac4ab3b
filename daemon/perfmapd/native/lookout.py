"""Times the growth of perf maps. It runs without the GIL."""

import os
from typing import NamedTuple

from perfmapd.native._c import checked, ffi, lib, owned

FILE_CLOCK_LAG_NS: int = lib.PM_FILE_CLOCK_LAG_NS
_MARKS_AT_ONCE = 256


class Mark(NamedTuple):
    """struct pm_mark."""

    fd: int
    folder: int
    number: int
    size: int
    mtime_ns: int
    since_ns: int
    seen_ns: int
    born_ns: int


class Lookout:
    """One thread runs it, and one other does the rest."""

    def __init__(self, marked_fd: int, wake_ns: int) -> None:
        self._lookout = owned(lib.pm_lookout_new(marked_fd, wake_ns), lib.pm_lookout_free)
        self._marks = ffi.new("struct pm_mark[]", _MARKS_AT_ONCE)

    def run(self) -> None:
        lib.pm_lookout_run(self._lookout)

    def look(self, is_last: bool = False) -> None:
        lib.pm_lookout_look(self._lookout, is_last)

    def add_folder(self, fd: int) -> int:
        """Closes the descriptor, and returns the one by which the folder is known."""
        try:
            return checked(lib.pm_lookout_add_folder(self._lookout, fd))
        finally:
            os.close(fd)

    def add_map(self, folder: int, number: int) -> int:
        return checked(lib.pm_lookout_add_map(self._lookout, folder, number))

    def drop(self, fd: int) -> None:
        lib.pm_lookout_drop(self._lookout, fd)

    def take(self) -> list[Mark]:
        marks: list[Mark] = []
        while count := lib.pm_lookout_take(self._lookout, self._marks, _MARKS_AT_ONCE):
            marks += (Mark(*(getattr(c, f) for f in Mark._fields)) for c in self._marks[0:count])
        return marks
