"""Three ways to keep a chore cheap."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SHORTEST_NS = 10_000_000


class Backoff:
    """Makes a chore due at once, and then after waits that double."""

    __slots__ = ("_due_ns", "_longest_ns", "_wait_ns")

    def __init__(self, longest_ns: int) -> None:
        self._due_ns, self._wait_ns, self._longest_ns = 0, _SHORTEST_NS, longest_ns

    @property
    def is_growing(self) -> bool:
        return self._wait_ns < self._longest_ns

    def take(self) -> bool:
        """Says whether the chore is due and, if it is, starts the next wait."""
        if (now_ns := time.monotonic_ns()) < self._due_ns:
            return False
        self._due_ns = now_ns + self._wait_ns
        self._wait_ns = min(2 * self._wait_ns, self._longest_ns)
        return True


class Pace:
    """Keeps a chore to a share of the time, and to a minimum interval."""

    def __init__(self, share: float, min_seconds: float) -> None:
        self._share, self._min_seconds = share, min_seconds
        self._due = 0.0

    def run(self, chore: Callable[[], None]) -> bool:
        """Runs the chore if it is due, and returns whether it was."""
        if is_due := time.monotonic() >= self._due:
            before = time.thread_time()
            chore()
            cost = time.thread_time() - before
            self._due = time.monotonic() + max(cost / self._share, self._min_seconds)
        return is_due


class Budget:
    """A share of this thread's time, which can be saved up for a burst."""

    def __init__(self, share: float, burst_seconds: float) -> None:
        self._share, self._burst = share, burst_seconds
        self._empty_at = 0.0

    @property
    def due_ns(self) -> int:
        return int(self._empty_at * 1e9)

    def seconds_to_wait(self) -> float:
        return max(self._empty_at - time.monotonic(), 0)

    def spend(self, seconds: float) -> None:
        full_at = time.monotonic() - self._burst / self._share
        self._empty_at = max(self._empty_at, full_at) + min(seconds, self._burst) / self._share

    @contextmanager
    def spending(self) -> Iterator[None]:
        before = time.thread_time()
        try:
            yield
        finally:
            self.spend(time.thread_time() - before)
