"""Gets what has been written onto the disk, so that a power cut costs under two seconds.

Samples wait a second in the drain. The rest of that time is for this thread, and for the disk.
"""

import os
import queue
import threading
import time
from collections.abc import Sequence
from pathlib import Path

_LOOK_SECONDS, _IDLE_LOOK_SECONDS = 0.5, 10.0
_ALERT_SECONDS = 1.5
_LONGEST_WAIT_SECONDS = 0.9
_SHORTEST_WAIT_SECONDS = 0.2


def sync(path: Path) -> None:
    """A file or a folder, if it is still there. The one above a recording may be closed to us."""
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
    """Any thread may call any method."""

    def __init__(self) -> None:
        self.error: OSError | None = None  # the owner clears it
        self._growing: Sequence[Path] = ()
        self._once: queue.SimpleQueue[Path] = queue.SimpleQueue()
        self._states: dict[Path, tuple[int, int] | None] = {}
        self._has_news = threading.Event()
        self._alert_until = 0.0
        self._lock = threading.Lock()

    def start(self) -> None:
        threading.Thread(target=self._run, name="sync", daemon=True).start()

    def follow(self, growing: Sequence[Path]) -> None:
        """They are synced in this order, and at once when the first has grown."""
        self._growing = growing

    def add(self, *paths: Path) -> None:
        for path in paths:
            self._once.put(path)
        self.hurry()

    def hurry(self) -> None:
        self._alert_until = time.monotonic() + _ALERT_SECONDS
        self._has_news.set()

    def stay_alert(self) -> None:
        """Something worth keeping has been written. Otherwise it seldom looks."""
        if time.monotonic() >= self._alert_until:
            self._has_news.set()
        self._alert_until = time.monotonic() + _ALERT_SECONDS

    def sync(self) -> None:
        with self._lock:
            due = [self._once.get() for _ in range(self._once.qsize())]
            earlier, self._states = self._states, {path: _state(path) for path in self._growing}
            for path, state in self._states.items():
                if state != earlier.get(path):
                    due += [path] if earlier.get(path) else [path, path.parent]
            for path in dict.fromkeys(due):
                sync(path)

    def _run(self) -> None:
        synced = 0.0
        while True:
            is_alert = time.monotonic() < self._alert_until
            is_due = self._has_news.wait(_LOOK_SECONDS if is_alert else _IDLE_LOOK_SECONDS)
            self._has_news.clear()
            try:
                is_due |= any(_state(p) != self._states.get(p) for p in self._growing[:1])
                if is_due or time.monotonic() - synced >= _LONGEST_WAIT_SECONDS:
                    time.sleep(max(synced + _SHORTEST_WAIT_SECONDS - time.monotonic(), 0))
                    synced = time.monotonic()
                    self.sync()
            except OSError as error:
                self.error = error
