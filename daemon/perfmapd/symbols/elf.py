"""Names and unwind rules from ELF files, asked of the worker."""

import json
import os
import signal
import socket
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from perfmapd import children
from perfmapd.native.elf import Place

_TIMEOUT_SECONDS = 20.0
_IDLE_SECONDS = 20
_LONGEST_ANSWER = 1 << 28


Answer = tuple[str | None, tuple[Place, ...]]


def _answers(rows: Any, count: int) -> list[Answer]:
    """The worker has read a stranger's file, so even its answer is checked."""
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


class ElfNamer:
    """Starts the worker when it is needed, and again when it has died. Any thread may ask."""

    def __init__(
        self, timeout_seconds: float = _TIMEOUT_SECONDS, idle_seconds: int = _IDLE_SECONDS
    ) -> None:
        self._timeout_seconds, self._idle_seconds = timeout_seconds, idle_seconds
        self._lock = threading.Lock()
        self._worker: tuple[int, socket.socket] | None = None
        self._deadly: set[object] = set()

    @staticmethod
    def open(path: Path) -> int:
        """A recording may come from anyone, and hold a FIFO or a link."""
        return os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)

    def prepare(self) -> None:
        """Lets the worker start while the caller does other things."""
        if self._lock.acquire(blocking=False):
            with suppress(OSError):  # the first question tries again
                self._worker = self._worker or self._start()
            self._lock.release()

    def look_up(
        self, path: Path, offsets: list[int], debug_fds: Sequence[int] = (), lines: bool = False
    ) -> list[Answer]:
        """`debug_fds` are of its debug file, and then of the DWARF which that shares."""
        try:
            fd = self.open(path)
        except OSError as error:
            raise UnreadableError(f"its copy in the recording is lost: {error.strerror}") from None
        try:
            # A bad debug file, or bad DWARF, must not cost the names that there are without it.
            for fds, with_lines in dict.fromkeys([((fd, *debug_fds), lines), ((fd,), False)]):
                key = f"{path.parent.name}/{path.name}:{[os.fstat(n).st_ctime_ns for n in fds]}"
                wanted = "lines" if with_lines else "names"
                answer = self._ask((key, wanted), [key, offsets, wanted], fds)
                if isinstance(answer, str):
                    raise UnreadableError(answer)
                with suppress(TypeError, ValueError):
                    return _answers(answer, len(offsets))
        finally:
            os.close(fd)
        raise UnreadableError("reading its symbols failed or took too long")

    def rules(self, key: str, fds: Sequence[int], sites: list[int]) -> bytes:
        """Empty if the file gives none. `key` stands for what the descriptors hold."""
        return self._ask_for_rules("rules", key, fds, sites)

    def generated_rules(self, key: str, fd: int, sites: list[int]) -> bytes:
        """Like `rules`, for a file that holds a process's generated code at its addresses."""
        return self._ask_for_rules("generated", key, [fd], sites)

    def _ask_for_rules(self, wanted: str, key: str, fds: Sequence[int], sites: list[int]) -> bytes:
        with suppress(TypeError, ValueError):
            (text,) = self._ask((key, wanted), [key, sites, wanted], fds)
            return bytes.fromhex(text)
        return b""

    def demangle(self, names: list[str]) -> list[str]:
        answer = self._ask(hash(tuple(names)), names, ())
        is_sound = isinstance(answer, list) and len(answer) == len(names)
        return list(map(str, answer)) if is_sound else names

    def _ask(self, key: object, request: list[Any], fds: Sequence[int]) -> Any:
        """None if it kills the worker, or did before under this key."""
        text = json.dumps(request).encode() + b"\n"
        with self._lock:
            # The first worker may have left because it was idle.
            for _ in () if key in self._deadly else range(2):
                _, channel = self._worker = self._worker or self._start()
                try:
                    socket.send_fds(channel, [text[:1]], fds)
                    channel.sendall(text[1:])
                    with channel.makefile("rb") as answers:
                        return json.loads(answers.readline(_LONGEST_ANSWER))
                except (OSError, ValueError) as error:
                    self._stop()
                    if isinstance(error, TimeoutError):
                        break
            self._deadly.add(key)
            return None

    def _start(self) -> tuple[int, socket.socket]:
        kept = {
            key: value for key, value in os.environ.items() if key.startswith(("PYTHON", "LD_"))
        }
        pid, ours = children.start("perfmapd.symbols.elf_worker", [str(self._idle_seconds)], kept)
        ours.settimeout(self._timeout_seconds)
        return pid, ours

    def _stop(self) -> None:
        if self._worker:
            pid, channel = self._worker
            self._worker = None
            channel.close()
            try:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
            except (PermissionError, ChildProcessError):
                pass  # it leaves by itself, on finding the channel closed

    def close(self) -> None:
        with self._lock:
            self._stop()
