"""Counts the files that could not be captured, and remembers those that are worth another try."""

import threading
import time

import structlog

from perfmapd.model.events import Mmap
from perfmapd.model.file_id import FileId
from perfmapd.model.procmaps import format_path

MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 2.0, 900.0
_MAX_RETRIES = 20_000

log = structlog.get_logger()


class CaptureFailures:
    """The files that give no names. Any thread may call any method."""

    def __init__(self) -> None:
        self.count = 0
        self._lock = threading.Lock()
        self._to_retry: dict[FileId, list[Mmap]] = {}  # with the first and last that failed
        self._retried: set[FileId] = set()  # counted already
        self._due_at = 0.0
        self._wait_seconds = MIN_RETRY_SECONDS
        self._has_warned = False

    def add(self, events: list[Mmap], problem: str, *, retry: bool, warn: bool) -> None:
        """Counts the file of these mappings. Only the first that asks for a warning gets one."""
        backing = events[0].mapping.backing
        file, path = FileId.of(backing), backing.path
        with self._lock:
            self.count += file not in self._retried
            is_first = warn and not self._has_warned
            self._has_warned |= warn
        if retry:
            self.retry_later(file, events)
        if is_first:
            log.warning(f"{format_path(path)} has no names: {problem}. `status` counts any more")
        else:
            log.debug(f"{format_path(path)} has no names: {problem}")

    def retry_later(self, file: FileId, events: list[Mmap]) -> None:
        with self._lock:
            if not self._to_retry:
                now = time.monotonic()
                if now > self._due_at + 2 * self._wait_seconds:  # the last trouble has passed
                    self._wait_seconds, self._retried = MIN_RETRY_SECONDS, set()
                self._due_at = now + self._wait_seconds
            if len(self._to_retry) < _MAX_RETRIES:
                known = sorted({*self._to_retry.get(file, ()), *events}, key=lambda e: e.time_ns)
                self._to_retry[file] = [known[0], known[-1]] if len(known) > 2 else known

    @property
    def has_retries(self) -> bool:
        return bool(self._to_retry)

    def take_retries(self, at_once: bool) -> dict[FileId, list[Mmap]]:
        """Returns the files whose retry is due. The wait doubles while they keep failing."""
        with self._lock:
            if not self._to_retry or not (at_once or time.monotonic() >= self._due_at):
                return {}
            due, self._to_retry = self._to_retry, {}
            self._retried = set(due)
            self._wait_seconds = min(2 * self._wait_seconds, _MAX_RETRY_SECONDS)
            return due
