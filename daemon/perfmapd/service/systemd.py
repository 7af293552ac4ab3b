"""systemd's side: its socket, and what it is told. See sd_listen_fds(3) and sd_notify(3)."""

import os
import socket
import time
from contextlib import suppress

from perfmapd.errors import PerfmapdError

_FIRST_FD = 3
_BEATS_A_TIMEOUT = 3


def _number(text: str | None) -> int:
    return int(text) if text and text.isascii() and text.isdecimal() else 0


class Manager:
    """Tells systemd how the recorder is doing, and holds the socket that systemd has passed.

    It takes its variables out of the environment, so make it before any child. With none of them
    set, it does nothing.
    """

    def __init__(self) -> None:
        names = "NOTIFY_SOCKET WATCHDOG_USEC WATCHDOG_PID LISTEN_PID LISTEN_FDS LISTEN_FDNAMES"
        values = (os.environ.pop(name, None) for name in names.split())
        address, usec, watchdog_pid, listen_pid, count, _ = values
        self._address = "\0" + address[1:] if address and address[0] == "@" else address
        is_watched = self._address and _number(watchdog_pid) in (0, os.getpid())
        self.beat_seconds = _number(usec) / 1e6 / _BEATS_A_TIMEOUT if is_watched else 0.0
        self.socket = _take_socket(_number(count)) if _number(listen_pid) == os.getpid() else None
        self._last_beat, self._status = 0.0, ""
        self._is_ready = False

    def _tell(self, *lines: str) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.settimeout(1)
                channel.sendto("\n".join(lines).encode(errors="replace"), self._address)

    def ready(self) -> None:
        self._tell("READY=1")
        self._is_ready = True

    def reloading(self) -> None:
        self._tell("RELOADING=1", f"MONOTONIC_USEC={time.monotonic_ns() // 1000}")

    def stopping(self) -> None:
        self._tell("STOPPING=1")

    def beat(self, status: str, is_well: bool) -> None:
        """Gives the status and, if all is well, feeds the watchdog. Due every `beat_seconds`."""
        if not self._is_ready:
            return
        if status != self._status:
            self._status = status
            self._tell("STATUS=" + " ".join(status.split()))
        is_due = time.monotonic() - self._last_beat >= self.beat_seconds / 2
        if is_well and self.beat_seconds and is_due:
            self._last_beat = time.monotonic()
            self._tell("WATCHDOG=1")


def _take_socket(count: int) -> socket.socket | None:
    if not count:
        return None
    with suppress(OSError):
        given = socket.socket(fileno=_FIRST_FD)
        given.set_inheritable(False)
        is_listening = given.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
        is_unix_stream = given.family == socket.AF_UNIX and given.type == socket.SOCK_STREAM
        if count == 1 and is_unix_stream and is_listening:
            return given
    raise PerfmapdError(
        "what systemd passed is not one listening Unix socket, and only that tells who is asking.\n"
        "Give perfmapd.socket one ListenStream= with a path, and leave Accept= off."
    )
