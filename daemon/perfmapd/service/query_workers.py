"""Hands queries to query workers: one for those who see everything, and one for each other user."""

import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from perfmapd.service.varlink import RefusedError
from perfmapd.workers.process import ChannelHelper
from perfmapd.workers.supervisor import Supervisor

NAME = "query worker"
MAX_USERS = 8
_IDLE_SECONDS = 20


class QueryChannel(NamedTuple):
    """The way to the worker that has one query."""

    socket: socket.socket
    end_if_stuck: Callable[[], bool]  # to be called while it is silent. Returns whether it did.


@dataclass(eq=False)
class _QueryWorker:
    process: ChannelHelper
    queries: int = 0
    idle_since: float = 0.0


class QueryWorkers:
    """Starts query workers, replaces the dead and the stuck, and ends the idle. Thread-safe."""

    def __init__(self, supervisor: Supervisor, directory: Path) -> None:
        self._supervisor, self._directory = supervisor, directory
        self._lock = threading.Lock()
        self._running: dict[int | None, _QueryWorker] = {}  # by uid

    @contextmanager
    def channel(self, uid: int | None) -> Iterator[QueryChannel]:
        """Opens a channel for one query. Raises RefusedError, and OSError if none can start."""
        with self._lock:
            worker, channel = self._connect(uid)
            worker.queries += 1
        try:
            with channel:
                yield QueryChannel(channel, partial(self._end_if_stuck, uid, worker))
        finally:
            with self._lock:
                worker.queries -= 1
                worker.idle_since = time.monotonic()

    def end_idle(self) -> None:
        """Ends the workers that have long been idle, which gives their memory back."""
        if self._lock.acquire(blocking=False):  # a stalled disk may hold up a worker's start
            try:
                for uid, worker in list(self._running.items()):
                    if not worker.queries and time.monotonic() > worker.idle_since + _IDLE_SECONDS:
                        self._end(uid)
            finally:
                self._lock.release()

    def close(self) -> None:
        with self._lock:
            for uid in list(self._running):
                self._end(uid)

    def _connect(self, uid: int | None) -> tuple[_QueryWorker, socket.socket]:
        if worker := self._running.get(uid):
            try:
                return worker, worker.process.open_channel()
            except (ConnectionError, BlockingIOError):
                self._supervisor.note_failure(NAME, "it died or was stuck, and has been replaced")
                self._end(uid)
        if uid is not None and len(self._running.keys() - {None}) >= MAX_USERS:
            idle = (u for u, other in self._running.items() if u and not other.queries)
            if not (spare := next(idle, None)):
                text = f"{MAX_USERS} other users are being answered.\nTry again in a moment."
                raise RefusedError("connections", text)
            self._end(spare)
        arguments = [str(self._directory), "trusted" if uid is None else "ordinary"]
        process = ChannelHelper("perfmapd.service.query_worker", arguments, os.environ)
        worker = self._running[uid] = _QueryWorker(process)
        return worker, process.open_channel()

    def _end_if_stuck(self, uid: int | None, worker: _QueryWorker) -> bool:
        with self._lock:
            if self._running.get(uid) is not worker:
                return True
            if is_stuck := worker.process.is_stuck():
                self._supervisor.note_failure(NAME, "it was stuck, and has been replaced")
                self._end(uid)
            return is_stuck

    def _end(self, uid: int | None) -> None:
        self._running.pop(uid).process.kill()
