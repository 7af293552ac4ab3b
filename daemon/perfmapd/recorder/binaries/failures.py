"""Counts the files that could not be captured, and remembers those that are worth another try."""

import threading
import time
from collections.abc import Iterable

import structlog

from perfmapd.model.file_id import FileId
from perfmapd.model.procmaps import format_path

MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 2.0, 900.0
_MAX_RETRIES = 20_000

log = structlog.get_logger()


class CaptureFailures:
    """Any thread may call any method."""

    def __init__(self) -> None:
        self.count = 0
        self._lock = threading.Lock()
        self._to_retry: set[FileId] = set()
        self._retried: set[FileId] = set()  # counted already
        self._due_at = 0.0
        self._wait_seconds = MIN_RETRY_SECONDS
        self._has_warned = False

    def add(self, file: FileId, path: bytes, problem: str, *, retry: bool, warn: bool) -> None:
        """Counts a file that gives no names. Only the first that asks for a warning gets one."""
        with self._lock:
            self.count += file not in self._retried
            is_first = warn and not self._has_warned
            self._has_warned |= warn
        if retry:
            self.retry_later([file])
        if is_first:
            log.warning(f"{format_path(path)} has no names: {problem}. `status` counts any more")
        else:
            log.debug(f"{format_path(path)} has no names: {problem}")

    def retry_later(self, files: Iterable[FileId]) -> None:
        with self._lock:
            if not self._to_retry:
                now = time.monotonic()
                if now > self._due_at + 2 * self._wait_seconds:  # the last trouble has passed
                    self._wait_seconds, self._retried = MIN_RETRY_SECONDS, set()
                self._due_at = now + self._wait_seconds
            if len(self._to_retry) < _MAX_RETRIES:
                self._to_retry.update(files)

    @property
    def has_retries(self) -> bool:
        return bool(self._to_retry)

    def take_retries(self, at_once: bool) -> set[FileId]:
        """Returns the files whose retry is due. The wait doubles while they keep failing."""
        with self._lock:
            if not self._to_retry or not (at_once or time.monotonic() >= self._due_at):
                return set()
            self._retried, self._to_retry = self._to_retry, set()
            self._wait_seconds = min(2 * self._wait_seconds, _MAX_RETRY_SECONDS)
            return self._retried
