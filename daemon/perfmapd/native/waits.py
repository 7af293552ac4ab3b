"""Sets up the recording of waits, and stores those that go on. See native/waits/."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from perfmapd.native._c import checked, ffi, lib, owned
from perfmapd.native.drain import Drain
from perfmapd.native.runtimes.python import Interpreter

MAX_WAITING_BYTES: int = lib.PM_MAX_WAITING_BYTES
_RESTING_BYTES: int = ffi.sizeof("struct pm_resting")
_PID_AND_TID = struct.Struct(f"={ffi.offsetof('struct pm_resting', 'pid')}x2I")


class Scheduler(NamedTuple):
    """The kernel's code that is left out of waits: struct pm_scheduler."""

    text_start: int = 0
    text_end: int = 0
    waking_start: int = 0
    waking_end: int = 0
    locks: tuple[tuple[int, int], ...] = ()


class Settings(NamedTuple):
    """What the BPF program is told: struct pm_wait_settings."""

    price_ns: int = 0
    since_ns: int = 0
    shortest_ns: int = 0
    cgroup_id: int = 0
    own_pid: int = 0

    def store(self, map_fd: int) -> None:
        value = ffi.new("struct pm_wait_settings *", self)
        checked(lib.pm_bpf_put(map_fd, ffi.new("uint32_t *"), value))


class Resting(NamedTuple):
    """A thread that a scan has found waiting."""

    pid: int
    tid: int
    record: bytes


def take_waits(drain: Drain, scheduler: Scheduler, price_ns: int = 0) -> None:
    """Readies a drain. With a price for each stack, it works waits out from switches."""
    lib.pm_drain_take_waits(drain.c, [scheduler], price_ns)


def assume_wait(drain: Drain, pid: int, tid: int, state: int, since_ns: int) -> None:
    lib.pm_drain_assume_wait(drain.c, pid, tid, state, since_ns)


def store_waits(drain: Drain, shortest_ns: int) -> None:
    lib.pm_drain_store_waits(drain.c, shortest_ns)


def _resting(record: bytes) -> Resting:
    pid, tid = _PID_AND_TID.unpack_from(record)
    return Resting(pid, tid, record)


def resting_threads(link_fd: int) -> Iterator[list[Resting]]:
    """Runs a scan, and yields what it finds a batch at a time, each as of just then."""
    with open(checked(lib.pm_bpf_iterate(link_fd)), "rb", buffering=0) as listing:
        while batch := listing.read(1 << 16):
            yield [
                _resting(batch[at : at + _RESTING_BYTES])
                for at in range(0, len(batch), _RESTING_BYTES)
            ]


class StackReader:
    """Reads the stacks of resting threads, and has the drain store their waits so far."""

    def __init__(self, drain: Drain, places_fd: int) -> None:
        self._drain = drain
        self._c = owned(lib.pm_scan_new(places_fd), lib.pm_scan_free)

    def enter(
        self, memory_fd: int, pagemap_fd: int, stack_bytes: int, python: Interpreter | None
    ) -> None:
        lib.pm_scan_enter(
            self._c, memory_fd, pagemap_fd, stack_bytes, python.to_c() if python else ffi.NULL
        )

    def add(self, thread: Resting) -> int:
        """Takes a thread of the process entered. Returns the bytes that wait to be unwound."""
        record = ffi.new("struct pm_resting *")
        ffi.memmove(record, thread.record, _RESTING_BYTES)
        return int(lib.pm_drain_add_resting(self._drain.c, self._c, record))
