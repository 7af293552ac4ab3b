"""Gets what has been written onto the disk, so that a power cut costs under two seconds.

Samples wait a second in the drain. The rest of that time is for the syncer, and for the disk.
"""

import os
import queue
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from perfmapd.errors import is_out_of_descriptors
from perfmapd.workers import heartbeat

_POLL_SECONDS, _IDLE_POLL_SECONDS = 0.5, 10.0
_ALERT_SECONDS = 1.5
_LONGEST_WAIT_SECONDS = 0.9
_SHORTEST_WAIT_SECONDS = 0.2


def sync(path: Path) -> None:
    """Syncs a file or a folder, unless it has gone or, as a parent may be, is closed to us."""
    try:
        fd = os.open(path, os.O_RDONLY)
    except (FileNotFoundError, PermissionError):
        return
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def _state(path: Path) -> tuple[int, int] | None:
    try:
        found = path.stat()
    except FileNotFoundError:
        return None
    return found.st_size, found.st_mtime_ns


class Syncer:
    """Calls fsync soon after writes. Any thread may use it, and one must keep calling `step`."""

    def __init__(self) -> None:
        self.error: OSError | None = None  # the owner clears it
        self._growing: Sequence[Path] = ()
        self._once: queue.SimpleQueue[Path] = queue.SimpleQueue()
        self._due: dict[Path, None] = {}  # in order
        self._states: dict[Path, tuple[int, int] | None] = {}
        self._has_news = threading.Event()
        self._alert_until = self._synced_at = 0.0
        self._lock = threading.Lock()

    def follow(self, growing: Sequence[Path]) -> None:
        """Syncs these files from now on, in this order, and at once when the first has grown."""
        self._growing = growing

    def add(self, *paths: Path) -> None:
        for path in paths:
            self._once.put(path)
        self.hurry()

    def hurry(self) -> None:
        self._alert_until = time.monotonic() + _ALERT_SECONDS
        self._has_news.set()

    def stay_alert(self) -> None:
        """Has it poll often for a while, since something worth keeping has been written."""
        if time.monotonic() >= self._alert_until:
            self._has_news.set()
        self._alert_until = time.monotonic() + _ALERT_SECONDS

    def sync(self) -> None:
        """Syncs all that is due. Raises OSError, and then the rest stays due."""
        with self._lock:
            for _ in range(self._once.qsize()):
                self._due[self._once.get()] = None
            earlier, self._states = self._states, {path: _state(path) for path in self._growing}
            for path, state in self._states.items():
                if state != earlier.get(path):
                    self._due |= dict.fromkeys([path] if earlier.get(path) else [path, path.parent])
            for path in list(self._due):
                sync(path)
                del self._due[path]
                heartbeat.beat()

    def step(self) -> None:
        """Waits for news, and syncs it."""
        is_alert = time.monotonic() < self._alert_until
        with heartbeat.waiting():
            is_due = self._has_news.wait(_POLL_SECONDS if is_alert else _IDLE_POLL_SECONDS)
        self._has_news.clear()
        try:
            is_due |= any(_state(p) != self._states.get(p) for p in self._growing[:1])
            if is_due or time.monotonic() - self._synced_at >= _LONGEST_WAIT_SECONDS:
                time.sleep(max(self._synced_at + _SHORTEST_WAIT_SECONDS - time.monotonic(), 0))
                self._synced_at = time.monotonic()
                self.sync()
        except OSError as error:
            if is_out_of_descriptors(error):  # nothing is lost by that
                raise
            self._due, self.error = {}, error
