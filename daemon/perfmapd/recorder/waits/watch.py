"""The wait watch, which has the waits that go on stored when they are needed."""

import os
import threading
import time

from perfmapd.model.units import LOWEST_THRESHOLD_NS
from perfmapd.recorder.waits.scanners import Scanner
from perfmapd.times import SECOND
from perfmapd.workers import heartbeat
from perfmapd.workers.loop import LoopWorker
from perfmapd.workers.supervisor import Importance, Supervisor

# Unasked, it scans so that a crash loses little, and takes only the waits that would lose much.
_SHARE, _MIN_SECONDS, _OLD_NS = 0.0002, 10.0, 5 * SECOND
_ROTATION_SECONDS = 5.0  # that the end of a segment waits for a scan


class WaitWatch:
    """Scans on a thread of its own, since reading a process's memory can block.

    `catch_up` is for any thread, and the rest for the tracker's.
    """

    def __init__(self, supervisor: Supervisor, scanner: Scanner, wake_fd: int) -> None:
        self.scanner, self._wake_fd = scanner, wake_fd
        self._worker = LoopWorker(supervisor, "wait watch", Importance.AUXILIARY, self._step)
        self._changed = threading.Condition()
        self._asked = self._answered = 0
        self._rest_seconds = _MIN_SECONDS
        self._rotation: tuple[int, float] | None = None  # its request, and when it stops waiting
        self._is_over = False

    def start(self, pids: set[int]) -> None:
        self.scanner.begin(pids)
        self._worker.start()

    def _ask(self) -> int:
        with self._changed:
            self._asked += 1
            self._changed.notify_all()
            return self._asked

    def catch_up(self, seconds: float) -> bool:
        """Has every wait stored up to now. Returns False if that takes longer."""
        request = self._ask()
        with self._changed, heartbeat.waiting():
            return self._changed.wait_for(
                lambda: self._answered >= request or self._is_over, seconds
            )

    def may_rotate(self) -> bool:
        """Says whether a segment has its waits, and may end. If not, the tracker is woken later."""
        self._rotation = self._rotation or (self._ask(), time.monotonic() + _ROTATION_SECONDS)
        request, deadline = self._rotation
        if self._answered >= request or time.monotonic() >= deadline:
            self._rotation = None
        return self._rotation is None

    def finish(self, seconds: float) -> bool:
        """Stores the last pieces, and stops. Returns False if some may be missing."""
        is_whole = self.catch_up(seconds)
        self._worker.stop()
        with self._changed:
            self._is_over = True
            self._changed.notify_all()
        self.scanner.end()
        return is_whole

    def _step(self) -> None:
        with self._changed, heartbeat.waiting():
            is_asked = self._changed.wait_for(
                lambda: self._asked > self._answered or self._is_over, self._rest_seconds
            )
            request = self._asked
        if self._is_over:
            return
        before = time.thread_time()
        self.scanner.scan(LOWEST_THRESHOLD_NS if is_asked else _OLD_NS)
        self._rest_seconds = max((time.thread_time() - before) / _SHARE, _MIN_SECONDS)
        with self._changed:
            self._answered = request
            self._changed.notify_all()
        if self._rotation:
            os.eventfd_write(self._wake_fd, 1)
