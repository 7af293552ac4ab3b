"""Why nothing is being stored, and when to try again."""

import time
from collections.abc import Callable

import structlog

from perfmapd.times import SECOND, format_duration

_LOOK_NS = SECOND // 2
_LONGEST_WAIT_NS = 60 * SECOND

log = structlog.get_logger()


class Pause:
    def __init__(self) -> None:
        self.error: Exception | None = None
        self.since_ns = 0
        self.is_held: Callable[[], bool] = lambda: False  # by someone else who cannot store
        self._looked_ns = self._ended_ns = self._wait_ns = 0

    @property
    def reason(self) -> str | None:
        error = self.error
        return (getattr(error, "strerror", None) or str(error)) if error else None

    def begin(self, error: Exception) -> None:
        if self.error:
            return
        self.error, self.since_ns = error, time.monotonic_ns()
        # Each try leaves a segment, so a fault that keeps coming back is tried ever more seldom.
        is_relapse = self.since_ns - self._ended_ns < max(self._wait_ns, 2 * SECOND)
        self._wait_ns = min(2 * self._wait_ns + SECOND, _LONGEST_WAIT_NS) if is_relapse else 0
        log.error(
            f"storing is paused: {self.reason}. It resumes when there is room, and `status` counts "
            "what is lost until then. Free some space, or lower max_size"
        )

    def is_time_to_look(self) -> bool:
        now_ns = time.monotonic_ns()
        if is_time := now_ns - self._looked_ns >= _LOOK_NS:
            self._looked_ns = now_ns
        return is_time

    def may_end(self) -> bool:
        return time.monotonic_ns() - self.since_ns >= self._wait_ns and not self.is_held()

    def end(self) -> None:
        if self.error:
            self.error, self._ended_ns = None, time.monotonic_ns()
            log.info(
                f"storing has resumed, after {format_duration(self._ended_ns - self.since_ns)}"
            )
