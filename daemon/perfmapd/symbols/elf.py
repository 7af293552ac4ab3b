"""Names from ELF files, asked of the worker."""

import json
import os
import signal
import socket
import sys
import threading
from pathlib import Path

_WORKER_FD = 3
_PATIENCE_SECONDS = 20.0
_LONGEST_ANSWER = 1 << 28


class UnreadableError(Exception):
    """Says why a file gives no names."""


class ElfNamer:
    """Starts the worker when it is needed, and again when it has died. Any thread may ask."""

    def __init__(self, patience_seconds: float = _PATIENCE_SECONDS) -> None:
        self._patience_seconds = patience_seconds
        self._lock = threading.Lock()
        self._worker: tuple[int, socket.socket] | None = None
        self._deadly: set[Path] = set()

    def names(self, path: Path, offsets: list[int]) -> list[str | None]:
        try:
            fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
        except OSError as error:
            raise UnreadableError(f"its copy in the recording is lost: {error.strerror}") from None
        request = json.dumps([path.name, offsets]).encode() + b"\n"
        try:
            with self._lock:
                answer = None if path in self._deadly else self._ask_twice(fd, request)
                if isinstance(answer, list) and len(answer) == len(offsets):
                    return [name if isinstance(name, str) else None for name in answer]
                if isinstance(answer, str):
                    raise UnreadableError(answer)
                self._deadly.add(path)
                raise UnreadableError("reading its symbols failed or took too long")
        finally:
            os.close(fd)

    def _ask_twice(self, fd: int, request: bytes) -> object:
        for _ in range(2):  # the first worker may have left because it was idle
            _, channel = self._worker = self._worker or self._start()
            try:
                socket.send_fds(channel, [request[:1]], [fd])
                channel.sendall(request[1:])
                with channel.makefile("rb") as answers:
                    return json.loads(answers.readline(_LONGEST_ANSWER))
            except (OSError, ValueError) as error:
                self._stop()
                if isinstance(error, TimeoutError):
                    break
        return None

    def _start(self) -> tuple[int, socket.socket]:
        ours, theirs = socket.socketpair()
        with theirs:
            pid = os.posix_spawn(
                sys.executable,
                [sys.executable, "-P", "-m", "perfmapd.symbols.elf_worker", str(_WORKER_FD)],
                {
                    key: value
                    for key, value in os.environ.items()
                    if key.startswith(("PYTHON", "LD_"))
                },
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, theirs.fileno(), _WORKER_FD),
                    (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                    (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                    (os.POSIX_SPAWN_DUP2, 1, 2),
                ],
                setsid=True,  # away from the terminal and its signals
                setsigmask=[],
            )
        ours.settimeout(self._patience_seconds)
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
