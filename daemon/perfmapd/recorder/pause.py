"""Why nothing is being stored, and when to try again."""

import errno
import sqlite3
import time

import structlog

from perfmapd.errors import is_out_of_descriptors
from perfmapd.times import SECOND, format_duration

_CHECK_NS = SECOND // 2
_LONGEST_WAIT_NS = 60 * SECOND
_SPACE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, None)

log = structlog.get_logger()


def _cure_for(error: Exception) -> str:
    """Gives the advice for an error of storing. SQLite's errors do not say which call failed."""
    if getattr(error, "sqlite_errorcode", 0) == sqlite3.SQLITE_CANTOPEN:
        return "Check the state directory, its disk, and the limit on file descriptors"
    if is_out_of_descriptors(error):
        return "Raise `ulimit -n`, or LimitNOFILE="
    if isinstance(error, OSError) and error.errno not in _SPACE_ERRORS:
        return "Check the state directory, and its disk"
    return "Free some space, or lower max_size"


class Pause:
    """The state of a pause in storing. For the tracker's thread, but others may read `reason`."""

    def __init__(self) -> None:
        self.error: Exception | None = None
        self.since_ns = 0
        self._checked_ns = self._ended_ns = self._wait_ns = 0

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
            f"storing is paused: {self.reason}. It resumes when it can, and `status` counts "
            f"what is lost until then. {_cure_for(error)}"
        )

    def is_check_due(self) -> bool:
        now_ns = time.monotonic_ns()
        if is_time := now_ns - self._checked_ns >= _CHECK_NS:
            self._checked_ns = now_ns
        return is_time

    def may_end(self) -> bool:
        return time.monotonic_ns() - self.since_ns >= self._wait_ns

    def end(self) -> None:
        if self.error:
            self.error, self._ended_ns = None, time.monotonic_ns()
            log.info(
                f"storing has resumed, after {format_duration(self._ended_ns - self.since_ns)}"
            )
