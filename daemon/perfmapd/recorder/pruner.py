"""Enforces retention on a thread of its own, since removing a segment can take long."""

import threading
import time

import structlog

from perfmapd.recorder.load_rollups import LoadRollups
from perfmapd.store import database
from perfmapd.store.binary_store import BinaryStore
from perfmapd.store.retention.limits import Retention
from perfmapd.times import SECOND
from perfmapd.workers import heartbeat
from perfmapd.workers.loop import LoopWorker
from perfmapd.workers.supervisor import Importance, Supervisor

_NAME = "pruner"
_GROWTH = 16 << 20  # bytes a second. It prunes before that could fill the spare eighth of max_size
_MIN_SECONDS, _MAX_SECONDS = 0.1, 30.0
_PRUNES_IN_AGE = 4

log = structlog.get_logger()


class Pruner:
    """Drops the oldest data as the limits require. Any thread may call any method."""

    def __init__(
        self, supervisor: Supervisor, binary_store: BinaryStore, run: int, boot_id: str
    ) -> None:
        self.retention = Retention(binary_store, run, boot_id, self._on_expiry)
        self._supervisor, self._binary_store = supervisor, binary_store
        self._rollups = LoadRollups(supervisor, binary_store.directory)
        self._worker = LoopWorker(supervisor, _NAME, Importance.VITAL, self._step)
        self._wake = threading.Event()
        self._waited_seconds = 0.0
        self._has_logged_expiry = False

    def set_limits(self, max_size: int | None, max_age_ns: int | None) -> None:
        self.retention.set_limits(max_size, max_age_ns)
        self._wake.set()

    def start(self) -> None:
        self._worker.start()

    def finish(self, seconds: float) -> None:
        """Prunes once more, unless the worker is still busy after so long."""
        self.retention.deadline = time.monotonic() + seconds
        self._worker.stop()
        self._wake.set()
        if self._worker.join(seconds):
            self._rollups.close()
            with self._supervisor.guard(_NAME):
                self.prune()

    def prune(self) -> None:
        try:
            self.retention.enforce()
        except database.ERRORS as error:  # a restart would not cure these
            self._supervisor.note_failure(_NAME, f"cannot drop the oldest data ({error})")

    def _step(self) -> None:
        self.prune()
        self._rollups.tend(self._binary_store.segment)
        seconds = self.retention.max_size / 8 / _GROWTH
        if max_age_ns := self.retention.max_age_ns:
            seconds = min(seconds, max_age_ns / SECOND / _PRUNES_IN_AGE)
        seconds = min(seconds, 2 * self._waited_seconds or 1)  # the first binaries come soon
        self._waited_seconds = min(max(seconds, _MIN_SECONDS), _MAX_SECONDS)
        with heartbeat.waiting():
            self._wake.wait(self._waited_seconds)
        self._wake.clear()

    def _on_expiry(self) -> None:
        heartbeat.beat()
        if not self._has_logged_expiry:
            self._has_logged_expiry = True
            log.info(
                "the recording has reached max_size or max_age, so its oldest data is being dropped"
            )
