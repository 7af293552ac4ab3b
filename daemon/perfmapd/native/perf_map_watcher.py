"""Times the growth of perf maps. It runs without the GIL."""

import os
from typing import NamedTuple

from perfmapd.native._c import checked, ffi, lib, owned

FILE_CLOCK_LAG_NS: int = lib.PM_FILE_CLOCK_LAG_NS
_OBSERVATIONS_AT_ONCE = 256


class SizeObservation(NamedTuple):
    """A size that a perf map came to have between two times: struct pm_size_observation."""

    fd: int
    folder: int
    number: int
    size: int
    mtime_ns: int
    since_ns: int
    seen_ns: int
    born_ns: int


class PerfMapWatcher:
    """Observes each size that a perf map has, and when.

    One thread is in `run`, and one other does the rest. Any may call `busy_since_ns`.
    """

    def __init__(self, observed_fd: int, wake_ns: int) -> None:
        self._watcher = owned(lib.pm_map_watcher_new(observed_fd, wake_ns), lib.pm_map_watcher_free)
        self._observations = ffi.new("struct pm_size_observation[]", _OBSERVATIONS_AT_ONCE)

    def run(self) -> None:
        lib.pm_map_watcher_run(self._watcher)

    def busy_since_ns(self) -> int:
        """Returns since when `run` has been at work, or 0 while it sleeps. It takes no lock."""
        return int(lib.pm_map_watcher_busy_since_ns(self._watcher))

    def look(self, is_last: bool = False) -> None:
        """Waits for `run` to look at every file. After the last look, `run` returns."""
        lib.pm_map_watcher_look(self._watcher, is_last)

    def add_folder(self, fd: int) -> int:
        """Watches a folder. Closes the descriptor, and returns the one by which it is known."""
        try:
            return checked(lib.pm_map_watcher_add_folder(self._watcher, fd))
        finally:
            os.close(fd)

    def add_map(self, folder: int, number: int) -> int:
        return checked(lib.pm_map_watcher_add_map(self._watcher, folder, number))

    def drop(self, fd: int) -> None:
        lib.pm_map_watcher_drop(self._watcher, fd)

    def take(self) -> list[SizeObservation]:
        observations: list[SizeObservation] = []
        while count := lib.pm_map_watcher_take(
            self._watcher, self._observations, _OBSERVATIONS_AT_ONCE
        ):
            observations += (
                SizeObservation(*(getattr(c, f) for f in SizeObservation._fields))
                for c in self._observations[0:count]
            )
        return observations
