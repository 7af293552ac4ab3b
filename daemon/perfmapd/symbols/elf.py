"""Names and unwind rules from ELF files, asked of the ELF worker."""

import json
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from perfmapd.native.elf import Place
from perfmapd.workers import heartbeat
from perfmapd.workers.process import HelperProcess

_TIMEOUT_SECONDS = 20.0
_IDLE_SECONDS = 20
_CLOSE_SECONDS = 1.0
_LONGEST_ANSWER = 1 << 28
_FIRST_BAN_SHARE, _BAN_GROWTH = 0.2, 10  # of the timeout, and from one failure to the next


Answer = tuple[str | None, tuple[Place, ...]]


def _answers(rows: Any, count: int) -> list[Answer]:
    """Checks the worker's answer, since the worker has read an untrusted file."""
    if len(rows) != count:
        raise ValueError
    return [
        (
            str(symbol) if symbol else None,
            tuple((f and str(f), file and str(file), n and int(n)) for f, file, n in places),
        )
        for symbol, places in rows
    ]


class UnreadableError(Exception):
    """Says why a file gives no names."""


class WorkerFailedError(Exception):
    """The request crashed the worker or timed out, now or lately. It may be tried again later."""


class _Ban(NamedTuple):
    """Keeps a request that failed from the worker for a while."""

    until: float
    seconds: float


class ElfNamer:
    """Starts the worker when it is needed, and again when it has died. Any thread may ask.

    A request that fails is refused for a while, and ten times as long after each further failure:
    the cause may have been the file, or only a slow machine.
    """

    def __init__(
        self,
        timeout_seconds: float = _TIMEOUT_SECONDS,
        idle_seconds: int = _IDLE_SECONDS,
        on_failure: Callable[[str], None] = lambda cause: None,
    ) -> None:
        self._timeout_seconds, self._idle_seconds = timeout_seconds, idle_seconds
        self._on_failure = on_failure
        self._lock = threading.Lock()
        self._worker: HelperProcess | None = None
        self._bans: dict[object, _Ban] = {}

    @staticmethod
    def open(path: Path) -> int:
        """Opens a copy without blocking or following a link: a recording may come from anyone."""
        return os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)

    def prepare(self) -> None:
        """Lets the worker start while the caller does other things."""
        if self._lock.acquire(blocking=False):
            with suppress(OSError):  # the first request tries again
                self._worker = self._worker or self._start()
            self._lock.release()

    def look_up(
        self, path: Path, offsets: list[int], debug_fds: Sequence[int] = (), lines: bool = False
    ) -> list[Answer]:
        """Names offsets in a file. `debug_fds` are its debug file, then its shared DWARF."""
        try:
            fd = self.open(path)
        except OSError as error:
            raise UnreadableError(f"its copy in the recording is lost: {error.strerror}") from None
        try:
            # A bad debug file, or bad DWARF, must not cost the names that there are without it.
            for fds, with_lines in dict.fromkeys([((fd, *debug_fds), lines), ((fd,), False)]):
                key = f"{path.parent.name}/{path.name}:{[os.fstat(n).st_ctime_ns for n in fds]}"
                wanted = "lines" if with_lines else "names"
                with suppress(WorkerFailedError, TypeError, ValueError):
                    answer = self._ask((key, wanted), [key, offsets, wanted], fds)
                    if isinstance(answer, str):
                        raise UnreadableError(answer)
                    return _answers(answer, len(offsets))
        finally:
            os.close(fd)
        raise UnreadableError("reading its symbols failed or took too long")

    def rules(self, key: str, fds: Sequence[int], sites: list[int]) -> bytes:
        """Returns the unwind rules at these sites, or none. Raises WorkerFailedError.

        `key` stands for what the descriptors hold.
        """
        return self._ask_for_rules("rules", key, fds, sites)

    def generated_rules(self, key: str, fd: int, sites: list[int]) -> bytes:
        """Does what `rules` does, for a file that has a process's JIT code at its addresses."""
        return self._ask_for_rules("generated", key, [fd], sites)

    def _ask_for_rules(self, wanted: str, key: str, fds: Sequence[int], sites: list[int]) -> bytes:
        with suppress(TypeError, ValueError):
            (text,) = self._ask((key, wanted), [key, sites, wanted], fds)
            return bytes.fromhex(text)
        return b""

    def forget(self, key: str) -> None:
        """Has the worker unmap the file that `rules` gave it. A worker that fails is ended."""
        if self._worker:
            with suppress(WorkerFailedError, OSError):
                self._ask(key, key, ())

    def demangle(self, names: list[str]) -> list[str]:
        """Returns the names demangled or, if the worker fails, as they are."""
        try:
            answer = self._ask(hash(tuple(names)), names, ())
        except WorkerFailedError:
            return names
        is_sound = isinstance(answer, list) and len(answer) == len(names)
        return list(map(str, answer)) if is_sound else names

    def _ask(self, key: object, request: list[Any] | str, fds: Sequence[int]) -> Any:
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
        worker = HelperProcess("perfmapd.symbols.elf_worker", [str(self._idle_seconds)], kept)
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
