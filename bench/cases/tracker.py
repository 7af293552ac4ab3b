"""How fast the tracker is, and how its cost and memory grow.

It needs no privileges. The peer is the plainest tracker there is, timed in the same run: a sorted
list, searched with bisect, which keeps no history, knows no merges, and copies itself to fork.
"""

import gc
import random
import tempfile
import time
import tracemalloc
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from perfmapd.model import events
from perfmapd.model.changes import Kind
from perfmapd.model.machine import Hook, Machine
from perfmapd.model.mapping import ANONYMOUS, Backing, Mapping
from perfmapd.store.index import IndexWriter
from perfmapd.store.summary import Setup, Summary, TargetKind
from perfmapd.store.totals import Totals
from perfmapd.tracker.tracker import Tracker
from table import Figures, compare

PAGE, SLOT, BASE, PID = 4096, 16 * 4096, 0x7F0000000000, 1
EVENTS, A_COMMIT = 200_000, 10_000
RATE = "thousands of events a second"
LIBRARY = Backing(8, 1, b"/usr/lib/library.so", stamp=1)
SETUP = Setup(
    host="host",
    boot_id="boot",
    architecture="x86_64",
    kernel="6.1",
    target_kind=TargetKind.MACHINE,
    target="the whole machine",
    cgroup=None,
    events=[],
    event_units={},
    frequency=99,
    period=None,
    call_graph="fp",
    samples_kernel=True,
    unmap_source="bcc",
    unmap_hook="lock",
    unmap_reason="",
)

Events = list[events.Event]


class Case(NamedTuple):
    name: str
    live: int
    work: str  # a method of Script
    events: int = EVENTS
    stores: bool = False


CASES = [
    Case("mmap and munmap, apart", 60_000, "apart"),
    Case("mmap that merges, and munmap", 60_000, "merging"),
    Case("mprotect, split and merge", 60_000, "protecting"),
    Case("holes in one merged mapping", 60_000, "in_one"),
    *(Case("a third each of the first three", n, "mixed") for n in (600, 6000, 60_000, 600_000)),
    Case("the same, stored in the index", 60_000, "mixed", stores=True),
    *(Case("mmap, munmap, fork and exit", n, "forks", 2 * A_COMMIT) for n in (600, 60_000)),
]


class Script:
    """Events as the kernel would send them, for a process with about `live` mappings."""

    def __init__(self, live: int) -> None:
        self._live, self._random = live, random.Random(live)
        self._time_ns = self._total = 0

    def _report(self, start: int, pages: int, perms: int, backing: Backing, new: int) -> Events:
        self._time_ns += 1000
        self._total += new * PAGE
        now = self._time_ns
        mapping = Mapping(start, start + pages * PAGE, 0, perms, backing, now, now)
        return [events.Mmap(now, PID, PID, mapping)]

    def _unmap(self, start: int, pages: int) -> Events:
        self._time_ns += 1000
        self._total -= pages * PAGE
        end = start + pages * PAGE
        return [events.Unmapped(self._time_ns, PID, PID, start, end, Kind.MUNMAP, self._total)]

    def _slots(self) -> Iterator[int]:
        while True:
            yield BASE + self._random.randrange(self._live) * SLOT

    def opening(self, spacing: int = SLOT) -> Events:
        found: Events = [events.Exec(0, PID, "bench"), events.ExecDone(1, PID, 0, 0)]
        for number in range(self._live):
            if spacing == SLOT:
                found += self._report(BASE + number * SLOT, 4, 3, ANONYMOUS, 4)
            else:  # each merges with all before it
                found += self._report(BASE, number + 1, 3, ANONYMOUS, 1)
        return found

    def apart(self) -> Iterator[Events]:
        for start in self._slots():
            yield self._report(start + 8 * PAGE, 4, 5, LIBRARY, 4) + self._unmap(
                start + 8 * PAGE, 4
            )

    def merging(self) -> Iterator[Events]:
        for start in self._slots():
            yield self._report(start, 6, 3, ANONYMOUS, 2) + self._unmap(start + 4 * PAGE, 2)

    def protecting(self) -> Iterator[Events]:
        for start in self._slots():
            split = self._report(start + PAGE, 2, 5, ANONYMOUS, 0)
            yield split + self._report(start, 4, 3, ANONYMOUS, 0)

    def mixed(self) -> Iterator[Events]:
        kinds = [self.apart(), self.merging(), self.protecting()]
        while True:
            yield next(self._random.choice(kinds))

    def in_one(self) -> Iterator[Events]:
        """Makes and fills holes in one mapping that was merged from `live` others."""
        while True:
            start = BASE + self._random.randrange(self._live) * PAGE
            yield self._unmap(start, 1) + self._report(BASE, self._live, 3, ANONYMOUS, 1)

    def forks(self) -> Iterator[Events]:
        """Forks again and again.

        The parent changes its map each time, so that no copy comes free.
        """
        for change in self.apart():
            now = self._time_ns
            yield [*change, events.Fork(now, 2, 2, PID, PID), events.Exit(now, 2, 2, PID)]


def batches(steps: Iterator[Events], count: int) -> Iterator[Events]:
    for _ in range(0, count, A_COMMIT):
        batch: Events = []
        while len(batch) < A_COMMIT:
            batch += next(steps)
        yield batch


def opened(script: Script, work: str) -> Tracker:
    tracker = Tracker(Machine(Hook.LOCK))
    tracker.apply(script.opening(PAGE if work == "in_one" else SLOT))
    tracker.take_facts()
    return tracker


def seconds(take: Callable[[Events], object], work: Iterator[Events]) -> float:
    spent = 0.0
    for batch in work:
        before = time.thread_time()
        take(batch)
        spent += time.thread_time() - before
    return spent


def tracker_rate(live: int, work: str, count: int = EVENTS, stores: bool = False) -> Figures:
    tracker = opened(script := Script(live), work)
    with tempfile.TemporaryDirectory() as folder:
        index = IndexWriter(Path(folder, "index.db"))

        def take(batch: Events) -> None:
            tracker.apply(batch)
            facts = tracker.take_facts()
            if stores:
                index.commit(facts, [], Summary(SETUP, 0, [], 0, 0, 0, Totals()))

        gc.freeze()  # as in the recorder
        rate = count / seconds(take, batches(getattr(script, work)(), count))
        gc.unfreeze()
        index.close()
    assert not tracker.total_vm_mismatches
    return {RATE: rate / 1000}


def plain_rate(live: int, work: str, count: int) -> Figures:
    starts: list[int] = []
    found: list[Mapping] = []

    def take(batch: Events) -> None:
        for event in batch:
            if isinstance(event, events.Mmap):
                low = bisect_left(starts, event.mapping.start)
                high = bisect_left(starts, event.mapping.end, low)
                starts[low:high], found[low:high] = [event.mapping.start], [event.mapping]
            elif isinstance(event, events.Unmapped):
                high = bisect_left(starts, event.end, low := bisect_left(starts, event.start))
                del starts[low:high], found[low:high]
            elif isinstance(event, events.Fork):
                starts.copy(), found.copy()

    take((script := Script(live)).opening())
    return {RATE: count / seconds(take, batches(getattr(script, work)(), count)) / 1000}


def memory(live: int, count: int) -> Figures:
    tracemalloc.start()
    tracker = opened(script := Script(live), "mixed")
    for batch in batches(script.mixed(), count):
        tracker.apply(batch)
        tracker.take_facts()
    del batch
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return {"MB": held / 1e6}


def tracker(runs: int) -> None:
    gc.set_threshold(50_000)  # as in the recorder
    for name, live, work, count, stores in CASES:
        rivals = {"perfmapd": partial(tracker_rate, live, work, count, stores)}
        if work != "in_one":
            rivals["a plain list"] = partial(plain_rate, live, work, 2 * A_COMMIT)
        compare(f"{name}, among {live:,} mappings", runs, rivals)
    for live in (6000, 60_000):
        rivals = {f"perfmapd, {n:,} events": partial(memory, live, n) for n in (100_000, 1_000_000)}
        compare(f"Memory, with {live:,} mappings", 1, rivals)
