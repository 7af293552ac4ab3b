"""Applies one process's run of mmaps and munmaps in C. See native/tracker/burst.c."""

import struct
from array import array
from collections.abc import Iterable, Iterator
from typing import Any

from perfmapd.native._c import checked, ffi, lib, owned, viewed

# Start, end, offset, times of birth, report and death, backing, permissions, and if it is a file's.
MAPPING = struct.Struct("<6QiHH")
BACKING = struct.Struct("=2Q2I")
_RANGE, _EXTENT = map(struct.Struct, ("=2Q", "=4Q"))

Tally = tuple[int, int, int, bool]  # a struct pm_tally


class Player:
    """One burst of journal entries. The methods after `play` tell what came of applying it."""

    def __init__(self, entries: memoryview, count: int, pid: int) -> None:
        c = lib.pm_burst_new(ffi.from_buffer("uint8_t[]", entries), count, pid)
        self._c = owned(c, lib.pm_burst_free)

    def _view(self, view: int) -> bytes:
        return viewed(lib.pm_burst_view, self._c, view)

    def entries(self) -> bytes:
        return self._view(lib.PM_ENTRIES)

    def touched(self) -> list[tuple[int, int]]:
        return list(_RANGE.iter_unpack(self._view(lib.PM_TOUCHED)))

    def backings(self) -> Iterator[tuple[int, int, int, int]]:
        """Yields each one's inode, generation and device, text, and whether it is on hugetlbfs."""
        return BACKING.iter_unpack(self._view(lib.PM_BACKINGS))

    def play(self, lent: bytes, numbers: Iterable[int], tally: Tally) -> Tally | None:
        """Applies the burst to the lent mappings. Returns the new tally, or None if C gives up.

        `numbers` has one for each of `backings`.
        """
        mappings = ffi.from_buffer("struct pm_mapping[]", lent)
        c = ffi.new("struct pm_tally *", tally)
        backings = ffi.from_buffer("int32_t[]", array("i", numbers))
        is_played = checked(lib.pm_burst_play(self._c, mappings, len(mappings), backings, c))
        return (c.now_ns, c.size, c.verified_ns, c.is_inexact) if is_played else None

    def deaths(self) -> list[int]:
        return array("Q", self._view(lib.PM_DEATHS)).tolist()

    def lasting(self) -> Iterator[tuple[Any, ...]]:
        return MAPPING.iter_unpack(self._view(lib.PM_LASTING))

    def removed(self) -> list[tuple[int, int]]:
        return list(_RANGE.iter_unpack(self._view(lib.PM_REMOVED)))

    def extents(self) -> list[tuple[int, int, int, int]]:
        return list(_EXTENT.iter_unpack(self._view(lib.PM_EXTENTS)))

    def fleeting(self) -> bytes:
        return self._view(lib.PM_FLEETING)

    def changes(self) -> bytes:
        return self._view(lib.PM_CHANGES)
