"""Wraps the system calls that Python lacks, such as perf_event_open. Failures are OSErrors."""

import os
from dataclasses import dataclass
from enum import IntEnum, IntFlag
from typing import NamedTuple

from perfmapd.native._c import checked, ffi, lib

_MOST_CPUS = 8192  # that a kernel can be built for


class Role(IntEnum):
    """What an event is opened for: enum pm_role."""

    RING = lib.PM_ROLE_RING
    SAMPLES = lib.PM_ROLE_SAMPLES
    MAPS = lib.PM_ROLE_MAPS
    PROBE = lib.PM_ROLE_PROBE
    WAKEUP = lib.PM_ROLE_WAKEUP
    MESSAGES = lib.PM_ROLE_MESSAGES
    STACKS = lib.PM_ROLE_STACKS
    SWITCHES = lib.PM_ROLE_SWITCHES
    KERNEL_SYMBOLS = lib.PM_ROLE_KERNEL_SYMBOLS
    TRACEPOINT = lib.PM_ROLE_TRACEPOINT


class Field(IntFlag):
    """What an event's samples hold, beyond the thread, the time and the ip."""

    CALL_CHAIN = lib.PM_CALL_CHAIN
    DATA = lib.PM_DATA
    PHYSICAL = lib.PM_PHYSICAL
    PAGE_SIZE = lib.PM_PAGE_SIZE
    COST = lib.PM_COST
    MAJOR = lib.PM_MAJOR
    STACK = lib.PM_STACK
    FALLBACK = lib.PM_FALLBACK
    SWITCHES = lib.PM_SWITCHES
    PROGRAM = lib.PM_PROGRAM
    MESSAGES = lib.PM_MESSAGES
    OF_WAITS = lib.PM_OF_WAITS


@dataclass(frozen=True)
class Attributes:
    """How to open an event: struct pm_event."""

    role: Role
    type: int = 0
    config: tuple[int, ...] = (0, 0, 0)
    frequency: int = 0
    period: int = 0
    wakeup_bytes: int = 0
    stack_bytes: int = 0
    precise: int = 0
    fields: int = 0
    exclude_user: bool = False
    exclude_kernel: bool = False
    exclude_guest: bool = False
    inherit: bool = False
    disabled: bool = False
    enable_on_exec: bool = False
    counts_lost: bool = False


class CounterReading(NamedTuple):
    """An event's own totals, with those of the copies that children have inherited."""

    value: int = 0
    enabled_ns: int = 0
    running_ns: int = 0
    lost: int = 0  # records, where the kernel counts them


def open_event(
    attributes: Attributes, pid: int, cpu: int, cgroup: bool = False, leader_fd: int = -1
) -> int:
    event = ffi.new("struct pm_event *", vars(attributes))
    return checked(lib.pm_event_open(event, pid, cpu, cgroup, leader_fd))


def redirect_event(fd: int, ring_fd: int) -> None:
    checked(lib.pm_event_redirect(fd, ring_fd))


def enable_event(fd: int, on: bool) -> None:
    checked(lib.pm_event_enable(fd, on))


def filter_event(fd: int, program_fd: int) -> None:
    checked(lib.pm_event_filter(fd, program_fd))


def read_event(fd: int) -> CounterReading:
    return CounterReading(*memoryview(os.read(fd, 32)).cast("Q"))


def event_id(fd: int) -> int:
    found = ffi.new("uint64_t *")
    checked(lib.pm_event_id(fd, found))
    return int(found[0])


def is_on_overlay(fd: int) -> bool:
    return bool(lib.pm_is_on_overlay(fd))


def identify_by_mapping(fd: int) -> tuple[int, int, int]:
    """Returns the device, inode and generation that an MMAP2 record gives for a file."""
    inode, identity = ffi.new("uint64_t *"), ffi.new("uint64_t *")
    checked(lib.pm_identify_by_mapping(fd, inode, identity))
    return identity[0] & 0xFFFFFFFF, inode[0], identity[0] >> 32


def bpf_set(map_fd: int, key: int, value: int) -> None:
    checked(lib.pm_bpf_set(map_fd, key, value))


def bpf_get(map_fd: int, key: int) -> int:
    found = ffi.new("uint64_t *")
    checked(lib.pm_bpf_get(map_fd, key, found))
    return int(found[0])


def bpf_sum(map_fd: int, key: int) -> int:
    """Adds up the counts of every CPU."""
    found = ffi.new("uint64_t[]", _MOST_CPUS)
    checked(lib.pm_bpf_get(map_fd, key, found))
    return int(sum(ffi.unpack(found, _MOST_CPUS)))


def have_one_space(pid: int, other_pid: int) -> bool:
    return checked(lib.pm_compare_spaces(pid, other_pid)) == 0


def file_handle(path: bytes) -> list[int]:
    words = ffi.new("uint32_t[]", lib.PM_HANDLE_WORDS)
    return list(ffi.unpack(words, checked(lib.pm_file_handle(path, words))))


def open_cgroup(mount_fd: int, id: int) -> int:
    return checked(lib.pm_cgroup_open(mount_fd, id))


def read_counter() -> tuple[int, int]:
    """Reads the CPU's counter, and CLOCK_MONOTONIC at that moment."""
    count = ffi.new("uint64_t *")
    time_ns = lib.pm_read_counter(count)
    return count[0], time_ns


def mount_id(fd: int) -> int:
    return int(lib.pm_mount_id(fd))


def open_inotify() -> int:
    return checked(lib.pm_inotify_open())


def watch_file(inotify_fd: int, fd: int, mask: int) -> int:
    """Adds an inotify watch. Returns its number, which is the same for all of one inode."""
    return checked(lib.pm_inotify_add(inotify_fd, b"/proc/self/fd/%d" % fd, mask))


def unwatch_file(inotify_fd: int, watch: int) -> None:
    checked(lib.pm_inotify_remove(inotify_fd, watch))
