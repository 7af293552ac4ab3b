"""Fills the maps of the BPF program that reads CPython. See native/runtimes/messages.h."""

from typing import Any, NamedTuple

from perfmapd.native._c import checked, ffi, lib
from perfmapd.native.drain import Drain
from perfmapd.native.runtimes.shortfalls import Shortfall

_WORD = 2**64


class Extent(NamedTuple):
    """Where a file states that something is."""

    address: int = 0
    size: int = 0


class Build(NamedTuple):
    """The CPython in a file. One with a shortfall cannot be read."""

    shortfall: Shortfall
    minor: int = 0  # of its version, or 0 if that is not known
    runtime: int = 0  # the address of _PyRuntime
    evaluator: Extent = Extent()
    layout: dict[str, int] = {}  # noqa: RUF012 - struct pm_python_layout, and never changed


class Segment(NamedTuple):
    """An executable segment of a file: struct pm_python_segment."""

    inode: int
    size: int
    modified_seconds: int
    offset: int


def _key(segment: Segment) -> Any:
    return ffi.new("struct pm_python_segment *", [field % _WORD for field in segment])


def _fields(build: Build, address: int) -> dict[str, Any]:
    return {
        "runtime": (build.runtime - address) % _WORD,
        "evaluator": (build.evaluator.address - address) % _WORD,
        "evaluator_size": build.evaluator.size,
        "minor": build.minor,
        "shortfall": build.shortfall,
        "layout": build.layout,
    }


class Interpreter(NamedTuple):
    """The CPython of one process: where a segment of a build lies, and where its file says."""

    start: int
    address: int
    build: Build

    def to_c(self) -> Any:
        return ffi.new("struct pm_interpreter *", [self.start, _fields(self.build, self.address)])


class BuildTable:
    """The files that the program takes for CPython. It is for one thread at a time."""

    def __init__(self, builds_fd: int, settings_fd: int, drain: Drain) -> None:
        self._builds_fd, self._settings_fd = builds_fd, settings_fd
        self._added = 0
        lib.pm_drain_read_python(drain.c, settings_fd)

    def add(self, segment: Segment, address: int, build: Build) -> None:
        """Adds a segment, for whose first page the file states this address."""
        value = ffi.new("struct pm_python_build *", _fields(build, address))
        checked(lib.pm_bpf_put(self._builds_fd, _key(segment), value))
        self._added += 1
        checked(lib.pm_bpf_set(self._settings_fd, lib.PM_PYTHON_BUILDS_ADDED, self._added))

    def remove(self, segment: Segment) -> None:
        checked(lib.pm_bpf_delete(self._builds_fd, _key(segment)))
