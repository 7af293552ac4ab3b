"""Cuts the changes of short programs out of a journal block. See native/tracker/slices.c."""

import struct
from typing import NamedTuple

from perfmapd.native._c import ffi, lib, owned, viewed
from perfmapd.native.burst import BACKING
from perfmapd.native.records import ENTRY

_SLICE = struct.Struct("=3Q")


class Cut(NamedTuple):
    """A block's entries, parted into those for the tracker and those for later."""

    rest: bytes
    slices: list[tuple[int, int, int]]  # the first and last time of each, and its count of entries
    sliced: bytes
    backings: list[tuple[int, int, int, int]]  # as a burst gives them


def cut(entries: memoryview, vdso_text: int) -> Cut:
    start, count = ffi.from_buffer("uint8_t[]", entries), len(entries) // ENTRY.size
    with owned(lib.pm_slices_new(start, count, vdso_text), lib.pm_slices_free) as c:
        views = lib.PM_REST, lib.PM_SLICES, lib.PM_SLICED, lib.PM_SLICE_BACKINGS
        rest, slices, sliced, backings = (viewed(lib.pm_slices_view, c, view) for view in views)
    return Cut(rest, list(_SLICE.iter_unpack(slices)), sliced, list(BACKING.iter_unpack(backings)))
