"""The thread that enforces retention. Removing a segment can take too long for the tracker's."""

import threading

import structlog

from perfmapd.store.binary_store import BinaryStore
from perfmapd.store.retention import Retention
from perfmapd.times import SECOND

_GROWTH = 16 << 20  # bytes a second. It looks before that could fill the spare eighth of max_size
_MIN_SECONDS, _MAX_SECONDS = 0.1, 30.0
_LOOKS_IN_AGE = 4

log = structlog.get_logger()


class Pruner:
    def __init__(self, binary_store: BinaryStore, run: int, boot_id: str) -> None:
        self.retention = Retention(binary_store, run, boot_id, self._on_expiry)
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="pruner", daemon=True)
        self._is_over = self._has_told = self._has_warned = False

    def set_limits(self, max_size: int | None, max_age_ns: int | None) -> None:
        self.retention.set_limits(max_size, max_age_ns)
        self._wake.set()

    def start(self) -> None:
        self._thread.start()

    def finish(self) -> None:
        self._is_over = True
        self._wake.set()
        self._thread.join()
        self.prune()

    def prune(self) -> None:
        try:
            self.retention.enforce()
        except Exception as error:  # if this thread ended, the disk would fill
            if not self._has_warned:
                log.warning(f"cannot drop the oldest data: {error}. It will be tried again")
            self._has_warned = True
        else:
            self._has_warned = False

    def _run(self) -> None:
        waited = 0.0
        while not self._is_over:
            self._wake.clear()
            self.prune()
            seconds = self.retention.max_size / 8 / _GROWTH
            if max_age_ns := self.retention.max_age_ns:
                seconds = min(seconds, max_age_ns / SECOND / _LOOKS_IN_AGE)
            seconds = min(seconds, 2 * waited or 1)  # the first binaries come soon
            self._wake.wait(waited := min(max(seconds, _MIN_SECONDS), _MAX_SECONDS))

    def _on_expiry(self) -> None:
        if not self._has_told:
            self._has_told = True
            log.info(
                "the recording has reached max_size or max_age, so its oldest data is being dropped"
            )
