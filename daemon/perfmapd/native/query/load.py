"""Adds samples up by step of the wall clock and by series. See native/query/load.c."""

import struct
from array import array
from collections.abc import Iterable, Sequence

from perfmapd.native._c import checked, ffi, lib, owned

CELL = struct.Struct("=qd2I")  # step, amount, series, count


class Cells:
    """An amount and a count of samples, for each step and series that has any."""

    def __init__(self, step_ns: int) -> None:
        self._c = owned(lib.pm_load_new(step_ns), lib.pm_load_free)

    def add_samples(
        self,
        samples: bytes,
        series_of: Iterable[int],
        is_timed: Sequence[bool],
        clock_syncs: Sequence[tuple[int, int]],
    ) -> None:
        """Adds a call tree's samples. The lists are by thread.

        Each clock sync is a time, and the wall clock's offset from then on.
        """
        stacked = ffi.from_buffer("struct pm_stacked[]", samples)
        series = ffi.from_buffer("uint32_t[]", array("I", series_of))
        checked(
            lib.pm_load_add_samples(
                self._c, stacked, len(stacked), series, is_timed, clock_syncs, len(clock_syncs)
            )
        )

    def add_cells(
        self, packed: bytes, step_ns: int, series_of: Sequence[int], scales: Sequence[float]
    ) -> None:
        """Adds cells whose step divides this one's. The two lists are by their series."""
        cells = ffi.from_buffer("struct pm_cell[]", packed)
        checked(
            lib.pm_load_add_cells(
                self._c, cells, len(cells), step_ns, series_of, scales, len(series_of)
            )
        )

    def take(self) -> bytes:
        """Returns the cells, which CELL unpacks, and starts afresh."""
        size = ffi.new("size_t *")
        start = lib.pm_load_cells(self._c, size)
        packed = bytes(ffi.buffer(start, size[0])) if size[0] else b""
        lib.pm_load_clear(self._c)
        return packed
