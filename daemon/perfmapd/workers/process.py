"""Helper processes: starting one, finding that it is stuck, and ending it without waiting on it."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress

SOCKET_FD = 3  # the helper's end
STUCK_SECONDS = 5.0  # without an answer to a ping, and asleep
_SPINNING_SECONDS = 120.0  # without one, though it runs or waits for a CPU
_REAP_SECONDS = 1.0
_CHANNEL, _PING = b"?", b"!"

_unreaped: list[int] = []


def _reap(pid: int) -> bool:
    try:
        return os.waitpid(pid, os.WNOHANG)[0] == pid
    except ChildProcessError:
        return True


class HelperProcess:
    """Runs one of this package's modules, with a socket to it. Raises OSError."""

    def __init__(self, module: str, arguments: list[str], env: Mapping[str, str]) -> None:
        for pid in list(_unreaped):
            if _reap(pid):
                with suppress(ValueError):  # another thread has seen to it
                    _unreaped.remove(pid)
        self.socket, theirs = socket.socketpair()
        with theirs:
            self.pid = os.posix_spawn(
                sys.executable,
                [sys.executable, "-P", "-m", module, *arguments],
                env,
                file_actions=[
                    (os.POSIX_SPAWN_DUP2, theirs.fileno(), SOCKET_FD),
                    (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                    (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
                    (os.POSIX_SPAWN_DUP2, 1, 2),
                ],
                setsid=True,  # away from the terminal and its signals
                setsigmask=[],
            )

    def kill(self) -> None:
        """Ends the helper. One that a hung mount holds in the kernel is reaped later."""
        self.socket.close()
        # Without the right to signal it, it leaves by itself on finding the socket closed.
        with suppress(PermissionError, ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)
        deadline = time.monotonic() + _REAP_SECONDS
        while not _reap(self.pid):
            if time.monotonic() > deadline:
                _unreaped.append(self.pid)
                return
            time.sleep(0.001)


class ChannelHelper(HelperProcess):
    """A helper that serves each channel on a thread of its own. It calls `channels` to get them."""

    def __init__(self, module: str, arguments: list[str], env: Mapping[str, str]) -> None:
        super().__init__(module, arguments, env)
        self.socket.setblocking(False)
        self._lock = threading.Lock()
        self._pinged_at: float | None = None

    def open_channel(self) -> socket.socket:
        """Returns a socket that a new thread of the helper serves.

        Raises ConnectionError if the helper has died, and BlockingIOError if it is stuck.
        """
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(self.socket, [_CHANNEL], [theirs.fileno()])
        return ours

    def is_stuck(self) -> bool:
        """Tells whether it has stopped answering pings. Never waits: call it again and again."""
        with self._lock:
            try:
                if self._pinged_at is None or self.socket.recv(1):
                    self.socket.send(_PING)
                    self._pinged_at = time.monotonic()
                return False
            except BlockingIOError:
                self._pinged_at = self._pinged_at or time.monotonic()
            except OSError:  # it has died, which its channels show
                return False
            silence = time.monotonic() - self._pinged_at
        return silence > _SPINNING_SECONDS or (silence > STUCK_SECONDS and not self._is_runnable())

    def _is_runnable(self) -> bool:
        """Tells a helper that is short of CPU time from one that is stopped or deadlocked."""
        import psutil  # slow to import, and perfmapctl never comes here

        with suppress(psutil.Error, OSError):
            threads = (psutil.Process(thread.id) for thread in psutil.Process(self.pid).threads())
            return any(thread.status() == psutil.STATUS_RUNNING for thread in threads)
        return False


def channels() -> Iterator[socket.socket]:
    """In a ChannelHelper's process, yields each new channel until the parent has gone."""
    control = socket.socket(fileno=SOCKET_FD)
    control.set_inheritable(False)
    with suppress(ConnectionError):
        while True:
            message, fds, _, _ = socket.recv_fds(control, 1, 1)
            if not message:
                return
            if message == _PING:
                control.sendall(_PING)
            for fd in fds:
                os.set_inheritable(fd, False)
                yield socket.socket(fileno=fd)
