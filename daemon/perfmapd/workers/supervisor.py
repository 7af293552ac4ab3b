"""Logs and counts the failures and stalls of every worker, and decides whether the whole is well.

A Python thread cannot be killed. So a worker that throws is run again, a job that hangs is left
behind on its thread, a helper process that hangs is killed, and a vital loop that hangs starves
the watchdog, which has systemd restart the recorder.
"""

import math
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import Protocol

import structlog

from perfmapd.errors import describe_os_error
from perfmapd.workers.heartbeat import Heartbeat

_ALERT_SECONDS, _IDLE_SECONDS = 0.25, 15.0  # between two checks
_LOG_SECONDS = 60.0  # a worker that keeps failing is logged this seldom

log = structlog.get_logger()


class Importance(Enum):
    """What a worker's stall means."""

    VITAL = auto()  # recording is not working, and a restart may cure that
    DISK = auto()  # the state directory's disk is not answering, which no restart cures
    AUXILIARY = auto()  # the rest goes on without it


class Worker(Protocol):
    """What the supervisor needs of a worker."""

    name: str
    importance: Importance

    def check(self, now_ns: int) -> bool:
        """Checks its heartbeats, recovers what it can, and returns whether it is stalled."""

    @property
    def is_busy(self) -> bool:
        """Whether it should be checked again soon."""


class _OwnLoop:
    """A vital thread that runs its own loop, and handles its own exceptions."""

    importance = Importance.VITAL

    def __init__(self, name: str) -> None:
        self.name, self._heartbeat = name, Heartbeat()
        self._heartbeat.adopt()

    def check(self, now_ns: int) -> bool:
        self._heartbeat.check(now_ns)
        return self._heartbeat.is_stalled

    @property
    def is_busy(self) -> bool:
        return self._heartbeat.is_slow


class Supervisor:
    """Checks the workers on a thread of its own. Any thread may call any method."""

    def __init__(self) -> None:
        self.stalled: list[str] = []  # the names of those that are stalled now
        self._lock = threading.Lock()
        self._workers: list[Worker] = []
        self._failures: Counter[str] = Counter()
        self._logged_at: dict[str, float] = {}
        self._alerted = threading.Event()
        self._is_over = False

    def add(self, worker: Worker) -> None:
        self._workers.append(worker)

    def add_this_thread(self, name: str) -> None:
        """Watches the calling thread's heartbeat, as that of a vital worker."""
        self.add(_OwnLoop(name))

    def start(self, on_check: Callable[[bool], None], seconds: float = 0.0) -> None:
        """Starts checking, at least every so many seconds if they are given.

        After each check `on_check` is told True, or False if a restart is called for.
        """
        arguments = (on_check, min(seconds or _IDLE_SECONDS, _IDLE_SECONDS))
        threading.Thread(target=self._run, args=arguments, name="supervisor", daemon=True).start()

    def stop(self) -> None:
        self._is_over = True
        self._alerted.set()

    def alert(self) -> None:
        """Asks for a check soon, since a job has begun that may have to be left behind."""
        if not self._alerted.is_set():
            self._alerted.set()

    def failures(self) -> dict[str, int]:
        """Returns how often each worker has thrown, died or stalled."""
        with self._lock:
            return dict(self._failures)

    def note_failure(self, name: str, cause: str | Exception) -> None:
        """Counts and logs a failure. Only a fault in perfmapd itself gets a traceback."""
        if isinstance(cause, OSError):
            cause = describe_os_error(cause)
        elif isinstance(cause, MemoryError):
            cause = "there is not enough memory. Raise the limit on it"
        elif isinstance(cause, Exception):
            self.note_fault(name, "".join(traceback.format_exception(cause)))
            return
        self._count(name)(f"the {name} failed: {cause}. Recording goes on, and `status` counts it")

    def note_fault(self, name: str, exception: str) -> None:
        """Counts and logs an unexpected exception, given its traceback."""
        message = f"the {name} failed, by a fault in perfmapd. Recording goes on"
        self._count(name)(message, exception=exception)

    def _count(self, name: str) -> Callable[..., object]:
        """Counts a failure, and returns the way to log it: a repeat is for the debug level."""
        with self._lock:
            self._failures[name] += 1
            now = time.monotonic()
            if is_news := now > self._logged_at.get(name, -math.inf) + _LOG_SECONDS:
                self._logged_at[name] = now
        write: Callable[..., object] = log.error if is_news else log.debug
        return write

    @contextmanager
    def guard(self, name: str) -> Iterator[None]:
        """Takes any exception as a failure of the named worker."""
        try:
            yield
        except Exception as error:
            self.note_failure(name, error)

    def _run(self, on_check: Callable[[bool], None], idle_seconds: float) -> None:
        while not self._is_over:
            with self.guard("supervisor"):
                on_check(self._check())
            # Each wakeup costs an idle machine, so it checks often only while there is work.
            if self._alerted.wait(idle_seconds):
                time.sleep(min(_ALERT_SECONDS, idle_seconds))
                self._alerted.clear()

    def _check(self) -> bool:
        """Returns False if a vital worker is stalled, and not for the disk."""
        now_ns, stalled = time.monotonic_ns(), []
        for worker in list(self._workers):
            with self.guard(worker.name):
                if worker.check(now_ns):
                    stalled.append(worker)
            if worker.is_busy:
                self.alert()
        self._report([worker.name for worker in stalled])
        importances = {worker.importance for worker in stalled}
        return Importance.VITAL not in importances or Importance.DISK in importances

    def _report(self, stalled: list[str]) -> None:
        before, self.stalled = self.stalled, stalled
        for name in sorted(set(stalled) - set(before)):
            with self._lock:
                self._failures[name] += 1
            log.error(f"the {name} has stalled. A disk or a mount may have stopped answering")
        for name in sorted(set(before) - set(stalled)):
            log.info(f"the {name} is working again")
