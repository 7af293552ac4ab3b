"""How a worker's thread shows the supervisor that it is making progress.

The functions act on the calling thread's heartbeat, and do nothing on a thread that has none.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STALL_NS = 15_000_000_000  # longer than any timeout within a worker's step
_SLOW_NS = 1_000_000_000

_of_thread = threading.local()


class Heartbeat:
    """When one thread last made progress. C code keeps its own time, which `read_native` gives."""

    def __init__(self, read_native: Callable[[], int] | None = None) -> None:
        self.beat_ns = 0  # 0 while the thread waits for work
        self.is_stalled = False
        self._read_native = read_native
        self._overdue_ns = 0

    def adopt(self) -> None:
        """Makes this the calling thread's heartbeat."""
        _of_thread.heartbeat = self

    @property
    def busy_since_ns(self) -> int:
        return self._read_native() if self._read_native else self.beat_ns

    @property
    def is_slow(self) -> bool:
        return 0 < self.busy_since_ns < time.monotonic_ns() - _SLOW_NS

    def check(self, now_ns: int) -> None:
        """Updates `is_stalled`.

        It takes two checks in a row, since every beat looks old after SIGSTOP or a paused guest.
        """
        since_ns = self.busy_since_ns
        overdue_ns = since_ns if now_ns - since_ns > STALL_NS else 0
        self.is_stalled = overdue_ns != 0 and overdue_ns == self._overdue_ns
        self._overdue_ns = overdue_ns


def beat() -> None:
    """Says that the thread is at work, and has just made progress."""
    if heartbeat := getattr(_of_thread, "heartbeat", None):
        heartbeat.beat_ns = time.monotonic_ns()


@contextmanager
def waiting() -> Iterator[None]:
    """Marks a wait for work, or one with a deadline. Neither is a stall, however long."""
    if heartbeat := getattr(_of_thread, "heartbeat", None):
        heartbeat.beat_ns = 0
    try:
        yield
    finally:
        beat()


def sleep(seconds: float) -> None:
    with waiting():
        time.sleep(seconds)
