"""A supervised thread that repeats one step."""

import threading
import time
from collections.abc import Callable

from perfmapd.workers import heartbeat
from perfmapd.workers.heartbeat import Heartbeat
from perfmapd.workers.supervisor import Importance, Supervisor

_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.01, 1.0


class LoopWorker:
    """Repeats `step`, which waits for its own work inside `heartbeat.waiting`.

    A step that throws is counted and run again. One that keeps throwing counts as stalled.
    A step that is a loop in C gives its heartbeat by `busy_since_ns`.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        name: str,
        importance: Importance,
        step: Callable[[], None],
        busy_since_ns: Callable[[], int] | None = None,
    ) -> None:
        self.name, self.importance = name, importance
        self._supervisor, self._step = supervisor, step
        self._heartbeat = Heartbeat(busy_since_ns)
        self._last_success = Heartbeat()  # has a time only while the step is failing
        self._has_ended = threading.Event()
        self._is_stopping = False

    def start(self, prepare: Callable[[], object] | None = None) -> None:
        """Starts the thread, which first calls `prepare`."""
        self._supervisor.add(self)
        threading.Thread(target=self._run, args=[prepare], name=self.name, daemon=True).start()

    def stop(self) -> None:
        """Makes the present step the last. The caller must see to it that the step returns."""
        self._is_stopping = True

    def join(self, seconds: float) -> bool:
        with heartbeat.waiting():
            return self._has_ended.wait(seconds)

    @property
    def is_stalled(self) -> bool:
        return self._heartbeat.is_stalled or self._last_success.is_stalled

    @property
    def is_busy(self) -> bool:
        return self._heartbeat.is_slow

    def check(self, now_ns: int) -> bool:
        self._heartbeat.check(now_ns)
        self._last_success.check(now_ns)
        return self.is_stalled

    def _run(self, prepare: Callable[[], object] | None) -> None:
        self._heartbeat.adopt()
        if prepare:
            with self._supervisor.guard(self.name):
                prepare()
        retry_seconds = _MIN_RETRY_SECONDS
        while not self._is_stopping:
            heartbeat.beat()
            try:
                self._step()
            except Exception as error:
                self._supervisor.note_failure(self.name, error)
                self._last_success.beat_ns = self._last_success.beat_ns or time.monotonic_ns()
                heartbeat.sleep(retry_seconds)
                retry_seconds = min(2 * retry_seconds, _MAX_RETRY_SECONDS)
            else:
                self._last_success.beat_ns, retry_seconds = 0, _MIN_RETRY_SECONDS
        self._heartbeat.beat_ns = self._last_success.beat_ns = 0
        self._has_ended.set()
