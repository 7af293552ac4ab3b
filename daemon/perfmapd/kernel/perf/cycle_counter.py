"""Turns readings of the CPU's counter into CLOCK_MONOTONIC."""

import time
from bisect import bisect_left
from collections.abc import Callable

from perfmapd.native.syscalls import read_counter

_MIN_SPAN_NS = 20_000_000
_MAX_PAIRS = 4096


class CycleCounter:
    """Converts counter readings to times, by the two nearest pairs of readings of both.

    One rate would not do, since NTP bends the clock and not the counter.
    """

    ERROR_NS = 1_000_000  # far more than a conversion is ever out by

    def __init__(self) -> None:
        self._pairs = [read_counter()]

    def note(self) -> None:
        if time.monotonic_ns() - self._pairs[-1][1] >= _MIN_SPAN_NS:
            self._pairs.append(read_counter())
            if len(self._pairs) > _MAX_PAIRS:
                del self._pairs[1:-1:2]

    def clock(self) -> Callable[[int], int]:
        if len(self._pairs) < 2:
            time.sleep(_MIN_SPAN_NS / 1e9)
        self.note()
        return self._convert

    def _convert(self, count: int) -> int:
        pairs = self._pairs
        index = bisect_left(pairs, (count, 0))
        is_between = 0 < index < len(pairs)
        (low, low_ns), (high, high_ns) = (
            pairs[index - 1 : index + 1] if is_between else (pairs[0], pairs[-1])
        )
        return low_ns + (count - low) * (high_ns - low_ns) // max(high - low, 1)
