"""Hands questions to answerers: one for those who see everything, and one for each other user."""

import json
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from perfmapd import children
from perfmapd.service.varlink import Parameters, RefusedError

# The tags of an answerer's messages: a reply, the last reply, a debug file, and a traceback.
MORE, LAST, KEEP, FAULT = b"+", b".", b"K", b"!"
MOST_USERS = 8
_IDLE_SECONDS = 20


class Job(NamedTuple):
    method: str
    parameters: Parameters
    more: bool
    user: tuple[int, int] | None
    sees_physical: bool
    summary: str
    notes: list[str]
    asked_ns: int

    def encode(self) -> bytes:
        return json.dumps(self).encode() + b"\n"


@dataclass
class _Answerer:
    pid: int
    control: socket.socket
    questions: int = 0
    idle_since: float = 0.0


class Answerers:
    """For any thread. An idle one is ended, which gives its memory back."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._lock = threading.Lock()
        self._running: dict[int | None, _Answerer] = {}  # by uid

    @contextmanager
    def channel(self, uid: int | None) -> Iterator[socket.socket]:
        """For one question. Raises RefusedError."""
        ours, theirs = socket.socketpair()
        with ours:
            with theirs, self._lock:
                answerer = self._hand_over(uid, theirs)
                answerer.questions += 1
            try:
                yield ours
            finally:
                with self._lock:
                    answerer.questions -= 1
                    answerer.idle_since = time.monotonic()

    def _hand_over(self, uid: int | None, theirs: socket.socket) -> _Answerer:
        if answerer := self._running.get(uid):
            try:
                socket.send_fds(answerer.control, [b"?"], [theirs.fileno()])
                return answerer
            except (BrokenPipeError, ConnectionResetError):  # it has died
                self._end(uid)
        if uid is not None and len(self._running.keys() - {None}) >= MOST_USERS:
            idle = (u for u, other in self._running.items() if u and not other.questions)
            if not (spare := next(idle, None)):
                text = f"{MOST_USERS} other users are being answered.\nTry again in a moment."
                raise RefusedError("connections", text)
            self._end(spare)
        arguments = [str(self._directory), "trusted" if uid is None else "ordinary"]
        started = children.start("perfmapd.service.answerer", arguments, os.environ)
        answerer = self._running[uid] = _Answerer(*started)
        socket.send_fds(answerer.control, [b"?"], [theirs.fileno()])
        return answerer

    def _end(self, uid: int | None) -> None:
        answerer = self._running.pop(uid)
        answerer.control.close()
        with suppress(OSError):
            os.kill(answerer.pid, signal.SIGKILL)
            os.waitpid(answerer.pid, 0)

    def end_idle(self) -> None:
        with self._lock:
            for uid, answerer in list(self._running.items()):
                if (
                    not answerer.questions
                    and time.monotonic() > answerer.idle_since + _IDLE_SECONDS
                ):
                    self._end(uid)

    def close(self) -> None:
        with self._lock:
            for uid in list(self._running):
                self._end(uid)
