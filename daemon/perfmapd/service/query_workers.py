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
MAX_USERS = 8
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
class _QueryWorker:
    pid: int
    control: socket.socket
    queries: int = 0
    idle_since: float = 0.0


class QueryWorkers:
    """For any thread. An idle one is ended, which gives its memory back."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._lock = threading.Lock()
        self._running: dict[int | None, _QueryWorker] = {}  # by uid

    @contextmanager
    def channel(self, uid: int | None) -> Iterator[socket.socket]:
        """For one question. Raises RefusedError."""
        ours, theirs = socket.socketpair()
        with ours:
            with theirs, self._lock:
                worker = self._hand_over(uid, theirs)
                worker.queries += 1
            try:
                yield ours
            finally:
                with self._lock:
                    worker.queries -= 1
                    worker.idle_since = time.monotonic()

    def _hand_over(self, uid: int | None, theirs: socket.socket) -> _QueryWorker:
        if worker := self._running.get(uid):
            try:
                socket.send_fds(worker.control, [b"?"], [theirs.fileno()])
                return worker
            except (BrokenPipeError, ConnectionResetError):  # it has died
                self._end(uid)
        if uid is not None and len(self._running.keys() - {None}) >= MAX_USERS:
            idle = (u for u, other in self._running.items() if u and not other.queries)
            if not (spare := next(idle, None)):
                text = f"{MAX_USERS} other users are being answered.\nTry again in a moment."
                raise RefusedError("connections", text)
            self._end(spare)
        arguments = [str(self._directory), "trusted" if uid is None else "ordinary"]
        started = children.start("perfmapd.service.query_worker", arguments, os.environ)
        worker = self._running[uid] = _QueryWorker(*started)
        socket.send_fds(worker.control, [b"?"], [theirs.fileno()])
        return worker

    def _end(self, uid: int | None) -> None:
        worker = self._running.pop(uid)
        worker.control.close()
        with suppress(OSError):
            os.kill(worker.pid, signal.SIGKILL)
            os.waitpid(worker.pid, 0)

    def end_idle(self) -> None:
        with self._lock:
            for uid, worker in list(self._running.items()):
                if not worker.queries and time.monotonic() > worker.idle_since + _IDLE_SECONDS:
                    self._end(uid)

    def close(self) -> None:
        with self._lock:
            for uid in list(self._running):
                self._end(uid)
