"""Watches for anything that could have freed a JVM's code or classes, and so let others in.

Only a collection of the old generation unloads classes, and from Java 20 nothing else frees code.
Before that a thread of its own, the sweeper, did. A JVM counts its collections in its PerfData.
"""

import os
import re
import time
from contextlib import suppress
from typing import NamedTuple

from perfmapd.runtimes.java.layout import Layout
from perfmapd.runtimes.java.memory import check

_COUNTER = re.compile(r"sun\.gc\.collector\.([012])\.(name|invocations|time)")
_YOUNG = re.compile(r"young|minor|incremental")
_MAX_ENTRIES = 4096
_SWEEPERS_START_NS = 1_000_000  # of CPU time, in which it has not swept
# A concurrent collector frees code some time after the pause in which it was found dead.
_SETTLING_NS = 200_000_000


class Reading(NamedTuple):
    """What changes whenever something may be freed."""

    stamp: int  # the sum of the collections' counters
    swept_ns: int  # the sweeper's CPU time


def _counters_in_perf_data(layout: Layout) -> list[int] | None:
    """Gives the addresses of the counters of all but young collections, once the JVM is up."""
    memory, start = layout.memory, layout.pointer("PerfMemory::_prologue")
    if not start or not (prologue := layout.read("PerfDataPrologue", start))["accessible"]:
        return None
    found, address = {}, start + prologue["entry_offset"]
    for _ in range(min(prologue["num_entries"], _MAX_ENTRIES)):
        entry = layout.read("PerfDataEntry", address)
        if match := _COUNTER.fullmatch(memory.c_string(address + entry["name_offset"])):
            found[match.groups()] = address + entry["data_offset"]
        check(entry["entry_length"] > 0)
        address += entry["entry_length"]
    if ("0", "name") not in found or not _YOUNG.search(memory.c_string(found["0", "name"])):
        return None
    return [at for (index, what), at in found.items() if index != "0" and what != "name"]


def _counters_of_any_collection(layout: Layout) -> list[int]:
    heap = layout.pointer("Universe::_collectedHeap")
    names = "_total_collections", "_is_gc_active", "_is_stw_gc_active"
    kept = (name for name in names if layout.has("CollectedHeap", name))
    return [heap + layout.offset("CollectedHeap", name) for name in kept]


class Reclaiming:
    """Divides a JVM's time into epochs, within each of which nothing was freed."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.sweeper_fd: int | None = None  # of its schedstat. The owner keeps it open
        self.counters = _counters_in_perf_data(layout) or _counters_of_any_collection(layout)
        self._may_gain_perf_data = True
        self.epoch = time.monotonic_ns()  # so that none is that of an earlier worker
        # A JVM that has never collected has always been calm.
        stamp = self._stamp(self.counters)
        has_collected = layout.memory.int32(_counters_of_any_collection(layout)[0])
        self.latest = Reading(0 if has_collected else stamp, 0)
        self.uncollected_ns = self.unswept_ns = 0  # since when
        self._unsettled_ns = 0  # when it last changed, if no epoch has begun well after that

    @property
    def calm_ns(self) -> int:
        """Gives the time since which no code has been freed."""
        return max(self.uncollected_ns, self.unswept_ns)

    @property
    def is_settled(self) -> bool:
        return not self._unsettled_ns

    def _stamp(self, counters: list[int]) -> int:
        return sum(map(self._layout.memory.word, counters)) % (1 << 64)

    def _swept_ns(self) -> int:
        with suppress(OSError, ValueError, IndexError):  # it has ended, with its JVM
            if self.sweeper_fd is not None:
                swept_ns = int(os.pread(self.sweeper_fd, 64, 0).split()[0])
                return swept_ns if swept_ns > _SWEEPERS_START_NS else 0
        return self.latest.swept_ns

    def check(self) -> bool:
        """Returns whether a new epoch has begun since the last call."""
        reading, now_ns = Reading(self._stamp(self.counters), self._swept_ns()), time.monotonic_ns()
        if reading.stamp != self.latest.stamp:
            self.uncollected_ns = self._unsettled_ns = now_ns
        if reading.swept_ns != self.latest.swept_ns:
            self.unswept_ns = now_ns
        is_new = reading != self.latest
        if self._unsettled_ns and now_ns > self._unsettled_ns + _SETTLING_NS:
            self._unsettled_ns, is_new = 0, True
        self.latest = reading
        self.epoch += is_new
        return is_new

    def narrow(self) -> None:
        """Ceases to count young collections, if the JVM has come to tell them apart."""
        start = self._may_gain_perf_data and self._layout.pointer("PerfMemory::_prologue")
        if start and self._layout.read("PerfDataPrologue", start)["accessible"]:
            self._may_gain_perf_data = False
            if counters := _counters_in_perf_data(self._layout):
                stamp = self._stamp(counters)
                self.check()  # by the wider ones, up to after that reading
                self.counters, self.latest = counters, self.latest._replace(stamp=stamp)
