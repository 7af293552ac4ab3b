"""Answers /debug/pprof/profile, as a Go program would."""

import io
import time
from collections.abc import Callable
from contextlib import closing

from perfmapd.errors import UsageError
from perfmapd.sources import Backend
from perfmapd.times import SECOND
from perfmapd.viewer.answers import Question, stamp

_USUAL_SECONDS, _MAX_SECONDS = 30, 86_400
_CATCH_UP_SECONDS = 10  # for a recorder that is behind


def profile(open_source: Callable[[], Backend], seconds: str | None) -> bytes:
    """Profiles a recorder's next so many seconds, or else a finished recording's last, or all."""
    from perfmapd.export.pprof import write_to  # slow to import

    is_number = seconds and seconds.isascii() and seconds.isdecimal() and len(seconds) < 9
    if seconds is not None and not (is_number and 0 < int(seconds) <= _MAX_SECONDS):
        raise UsageError(f"seconds is {seconds!r}.\nGive a number from 1 to {_MAX_SECONDS}.")
    with closing(open_source()) as source:
        status, window = source.status(), {}
    if status["recording"]:
        since_ns, length = time.time_ns(), int(seconds or _USUAL_SECONDS)
        window = {"since": stamp(since_ns), "until": stamp(since_ns + length * SECOND)}
        time.sleep(length)
        _wait_for(open_source, since_ns + length * SECOND)
    elif seconds:
        window = {"since": stamp(status["tracked_wall_ns"] - int(seconds) * SECOND)}
    with closing(open_source()) as source:
        write_to(file := io.BytesIO(), Question(source, window, lambda: None).request())
    return file.getvalue()


def _wait_for(open_source: Callable[[], Backend], wall_ns: int) -> None:
    """Waits until the recording has come as far as a time, or has ended."""
    deadline = time.monotonic() + _CATCH_UP_SECONDS
    while time.monotonic() < deadline:
        with closing(open_source()) as source:
            status = source.status()
        if not status["recording"] or status["tracked_wall_ns"] >= wall_ns:
            return
        time.sleep(0.2)
