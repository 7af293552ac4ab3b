"""Controls the drain, which turns perf rings into files of blocks without the GIL."""

import os
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, NamedTuple

from perfmapd.native._c import checked, ffi, lib, owned
from perfmapd.native.runtimes.shortfalls import Shortfall

WAS_BORN: int = lib.PM_WAS_BORN
GAVE_BIRTH: int = lib.PM_GAVE_BIRTH
NO_ROUND: int = lib.PM_NO_ROUND
# The channels of notices.
FILES: int = lib.PM_FILES
GENERATED: int = lib.PM_GENERATED
BUDGET_RATE: int = lib.PM_BUDGET_RATE
_HOT_PAGE = struct.Struct("=QQII")


class Ring(IntEnum):
    """What a ring holds: enum pm_ring."""

    MAP_EVENTS = lib.PM_RING_OF_MAP_EVENTS
    SAMPLES = lib.PM_RING_OF_SAMPLES
    STACKS = lib.PM_RING_OF_STACKS


class StackCounts(NamedTuple):
    """How the unwound stacks have ended: struct pm_stack_counts."""

    complete: int
    truncated: int
    too_deep: int
    fallback: int


class RuntimeCounts(NamedTuple):
    """How many stacks have a runtime's frames, and by `Shortfall` how many lack some or all."""

    stacks: int
    shortfalls: list[int]

    def lost(self, causes: Iterable[str]) -> dict[str, int]:
        return {cause: self.shortfalls[Shortfall[cause.upper()]] for cause in causes}


class WaitCounts(NamedTuple):
    """How many waits were stored and lost, and the segment's highest threshold."""

    waits: int
    lost: int
    threshold_ns: int


class Files(NamedTuple):
    """The files that a drain writes to: struct pm_files."""

    samples_fd: int = -1
    journal_fd: int = -1
    stacks_fd: int = -1
    waits_fd: int = -1


class Progress(NamedTuple):
    """What the drain has stored and lost so far. native/drain/api.h explains each field."""

    journalled_ns: int
    sample_bytes: int
    journal_bytes: int
    wait_bytes: int
    samples: int
    map_events: int
    news: int
    cgroup_migrations: int
    waiting_samples: int
    waiting_map_events: int
    data_samples: int
    waiting_data_samples: int
    lost_samples: int
    lost_map_events: int
    overflows: int
    throttles: int
    malformed: int
    unstored: int
    unstored_samples: int
    over_budget: int
    lost_notices: int
    lost_generated: int
    skipped: int
    map_stacks: int
    lost_map_stacks: int
    error: int
    stacks: StackCounts
    python: RuntimeCounts
    java: RuntimeCounts
    waits: WaitCounts


def _progress_from(fill: Callable[[Any], None]) -> Progress:
    progress = ffi.new("struct pm_progress *")
    fill(progress)
    stacks = StackCounts(*(getattr(progress.stacks, field) for field in StackCounts._fields))
    runtimes = (
        RuntimeCounts(c.stacks, list(c.shortfalls)) for c in (progress.python, progress.java)
    )
    plain = (getattr(progress, field) for field in Progress._fields[:-4])
    waits = WaitCounts(*(getattr(progress.waits, field) for field in WaitCounts._fields))
    return Progress._make((*plain, stacks, *runtimes, waits))


class Drain:
    """Empties the rings, and stores their samples and map events.

    It needs one thread in `run` and one in `write_blocks`. Any thread may call the other methods.
    Only `flush` waits for the disk, and `forget_events` and `take_births`, which flush.
    """

    def __init__(self) -> None:
        flags = os.EFD_CLOEXEC | os.EFD_NONBLOCK
        self.stored_fd = os.eventfd(0, flags)  # readable when the files have grown
        # By channel: readable when take_notices has something.
        self.notice_fds = [os.eventfd(0, flags) for _ in (FILES, GENERATED)]
        self._create()

    def _create(self) -> None:
        self.c = owned(lib.pm_drain_new(self.stored_fd, *self.notice_fds), lib.pm_drain_free)

    def start_over(self) -> None:
        """Unmaps every ring, giving back its locked memory. Only before `run`."""
        ffi.release(self.c)
        self._create()

    def add_ring(self, fd: int, size: int, cpu: int, kind: Ring) -> None:
        checked(lib.pm_drain_add_ring(self.c, fd, size, cpu, kind))

    def add_event(self, id: int, event: int, period: int, fields: int, round: int) -> None:
        checked(lib.pm_drain_add_event(self.c, id, event, period, fields, round))

    def scale_event(self, id: int, scale: float) -> None:
        lib.pm_drain_scale_event(self.c, id, scale)

    def measure_unsampled(self, event: int, period_ns: int) -> None:
        """Starts measuring the time that a clock's samples lack. A period of 0 stops it."""
        lib.pm_drain_measure_unsampled(self.c, event, period_ns)

    def forget_events(self) -> None:
        """Stores the last samples of the events, which must all be closed, and forgets them."""
        self.flush()
        lib.pm_drain_forget_events(self.c)

    @contextmanager
    def watching_births(self) -> Iterator[None]:
        checked(lib.pm_drain_watch_births(self.c, True))
        try:
            yield
        finally:
            lib.pm_drain_watch_births(self.c, False)

    def take_births(self, tids: Iterable[int]) -> list[int]:
        """Returns WAS_BORN and GAVE_BIRTH for each thread, from the FORK records since last."""
        self.flush()
        return [lib.pm_drain_take_births(self.c, tid) for tid in tids]

    def allow_idle(self) -> None:
        """Lets it sleep for longer, since the probe's wakeup event will tell of a change."""
        lib.pm_drain_allow_idle(self.c)

    def expect_launch(self) -> None:
        """Has it look at the rings often, so that a new program's files are opened at once."""
        lib.pm_drain_expect_launch(self.c)

    def run(self) -> None:
        """Drains the rings until `stop`."""
        lib.pm_drain_run(self.c)

    def write_blocks(self) -> None:
        """Compresses and writes finished blocks until `stop`. Without it, only `flush` writes."""
        lib.pm_drain_write_blocks(self.c)

    def busy_since_ns(self) -> int:
        """Returns since when `run` has been at work, or 0 while it sleeps. It takes no lock."""
        return int(lib.pm_drain_busy_since_ns(self.c))

    def writing_since_ns(self) -> int:
        """Returns since when the present block has been being written, or 0. It takes no lock."""
        return int(lib.pm_drain_writing_since_ns(self.c))

    def stop(self) -> None:
        """Makes `run` and `write_blocks` return. A last `flush` writes what is left."""
        lib.pm_drain_stop(self.c)

    def flush(self, files: Files | None = None) -> Progress:
        """Writes all that has happened, then turns to the new files, if given."""
        following = [files] if files else ffi.NULL
        return _progress_from(lambda to: lib.pm_drain_flush(self.c, following, to))

    def progress(self) -> Progress:
        """Reads the counters, without waiting for the disk."""
        return _progress_from(lambda to: lib.pm_drain_progress(self.c, to))

    def halt(self) -> None:
        """Stores nothing that is drained from now on, until it is turned to new files."""
        lib.pm_drain_halt(self.c)

    def add_procfs_record(self, text: bytes, is_urgent: bool) -> None:
        checked(lib.pm_drain_add_procfs_record(self.c, text, len(text), is_urgent))

    def add_familiar_file(self, device: int, inode: int, generation: int) -> None:
        """Has a file's mappings wake nobody, and only the first and last of a batch noticed."""
        lib.pm_drain_add_familiar_file(self.c, inode, generation << 32 | device)

    def forget_familiar_files(self) -> None:
        lib.pm_drain_forget_familiar_files(self.c)

    def note_tracked(self, time_ns: int) -> None:
        """Says how far the tracker has got. While it is far behind, budgets are smaller."""
        lib.pm_drain_note_tracked(self.c, time_ns)

    def glance(self) -> None:
        """Brings the notices up to the present."""
        lib.pm_drain_glance(self.c)

    def spot(self, pid: int, round: int, steadily: bool = False) -> None:
        """Asks for notices of where a process runs. Another round starts over, and 0 stops it."""
        checked(lib.pm_drain_spot(self.c, pid, round and round % 127 + 1, steadily))

    def hot_pages(self) -> list[tuple[int, int, int]]:
        """Returns the pid, address and physical address of the pages most sampled of late."""
        to = ffi.new("struct pm_hot_page[]", lib.PM_HOT_PAGES)
        found = ffi.buffer(to, lib.pm_drain_hot_pages(self.c, to) * _HOT_PAGE.size)
        return [(pid, page, physical) for page, physical, pid, _ in _HOT_PAGE.iter_unpack(found[:])]

    def take_notices(self, channel: int) -> bytes:
        room = 1 << 12
        while True:
            to = ffi.new("uint8_t[]", room)
            size = lib.pm_drain_take_notices(self.c, channel, to, room)
            if size <= room:
                return bytes(ffi.buffer(to, size))
            room = 2 * size
