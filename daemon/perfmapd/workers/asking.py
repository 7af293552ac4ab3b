"""Asks a helper process that reads untrusted data, and that may crash or hang on it.

A request and its answer are each a line of JSON. Descriptors may come with a request.
"""

import array  # noqa: F401 - recv_fds imports it when called, and by then a helper may not read it
import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from perfmapd.workers import heartbeat
from perfmapd.workers.process import SOCKET_FD, HelperProcess

_CLOSE_SECONDS = 1.0
_LONGEST_ANSWER = 1 << 28
_MAX_DESCRIPTORS = 4
_FIRST_BAN_SHARE, _BAN_GROWTH = 0.2, 10  # of the timeout, and from one failure to the next


class WorkerFailedError(Exception):
    """The request crashed the worker or timed out, now or lately. It may be tried again later."""


class _Ban(NamedTuple):
    """Keeps a request that failed from the worker for a while."""

    until: float
    seconds: float


class Asker:
    """Starts a worker when it is needed, and again when it has died. Any thread may ask.

    A request that fails is refused for a while, and ten times as long after each further failure:
    the cause may have been its data, or only a slow machine.
    """

    def __init__(
        self,
        module: str,
        timeout_seconds: float,
        idle_seconds: int,
        on_failure: Callable[[str], None],
    ) -> None:
        self._module, self._on_failure = module, on_failure
        self._timeout_seconds, self._idle_seconds = timeout_seconds, idle_seconds
        self._lock = threading.Lock()
        self._worker: HelperProcess | None = None
        self._bans: dict[object, _Ban] = {}

    @property
    def has_worker(self) -> bool:
        return self._worker is not None

    def prepare(self) -> None:
        """Lets the worker start while the caller does other things."""
        if self._lock.acquire(blocking=False):
            with suppress(OSError):  # the first request tries again
                self._worker = self._worker or self._start()
            self._lock.release()

    def ask(self, key: object, request: object, fds: Sequence[int]) -> Any:
        """Returns the worker's answer, or raises WorkerFailedError. A ban goes by the key."""
        text = json.dumps(request).encode() + b"\n"
        with self._lock:
            ban = self._bans.get(key)
            if ban and time.monotonic() < ban.until:
                raise WorkerFailedError
            cause = "it crashed"
            for _ in range(2):  # the first worker may have left because it was idle
                self._worker = self._worker or self._start()
                try:
                    return _exchange(self._worker.socket, text, fds)
                except TimeoutError:
                    self._stop()
                    cause = f"it gave no answer in {self._timeout_seconds:g} s"
                    break
                except (OSError, ValueError):
                    self._stop()
            seconds = ban.seconds * _BAN_GROWTH if ban else self._timeout_seconds * _FIRST_BAN_SHARE
            self._bans[key] = _Ban(time.monotonic() + seconds, seconds)
        self._on_failure(cause)
        raise WorkerFailedError

    def _start(self) -> HelperProcess:
        kept = {k: value for k, value in os.environ.items() if k.startswith(("PYTHON", "LD_"))}
        worker = HelperProcess(self._module, [str(self._idle_seconds)], kept)
        worker.socket.settimeout(self._timeout_seconds)
        return worker

    def _stop(self) -> None:
        worker, self._worker = self._worker, None
        if worker:
            worker.kill()

    def close(self) -> None:
        """Ends the worker. One that is busy ends by itself, when this process does."""
        if self._lock.acquire(timeout=_CLOSE_SECONDS):
            self._stop()
            self._lock.release()


def _exchange(channel: socket.socket, request: bytes, fds: Sequence[int]) -> Any:
    with heartbeat.waiting(), channel.makefile("rb") as answers:
        socket.send_fds(channel, [request[:1]], fds)
        channel.sendall(request[1:])
        return json.loads(answers.readline(_LONGEST_ANSWER))


def serve(answer: Callable[[Any, list[int]], object]) -> None:
    """In the worker, answers requests until it has long been idle, or the asker has gone."""
    channel = socket.socket(fileno=SOCKET_FD)
    channel.settimeout(int(sys.argv[1]))
    with suppress(OSError):
        while True:
            request, fds, _, _ = socket.recv_fds(channel, 1 << 16, _MAX_DESCRIPTORS)
            while request and not request.endswith(b"\n") and (more := channel.recv(1 << 16)):
                request += more
            if not request.endswith(b"\n"):
                return
            text = json.dumps(answer(json.loads(request), fds))
            for fd in fds:
                os.close(fd)
            channel.sendall(text.encode() + b"\n")
