"""Opens files that have a server behind them in a helper process, with a deadline on each call.

Once a FUSE server has read a request, the thread that made it waits for the answer and not even
SIGKILL ends it. In the recorder, such a thread would keep the process from exiting.
"""

import errno
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any, Concatenate

from perfmapd.model.mapping import major_of, minor_of
from perfmapd.open_file import OpenFile, P, T
from perfmapd.workers import heartbeat
from perfmapd.workers.process import ChannelHelper

TIMEOUT_SECONDS = 10.0
_POLL_SECONDS = 1.0
_IDLE_SECONDS = 120
OPEN, CALL, CLOSE = "open", "call", "close"  # what a request asks. The last has no reply.


def is_remote(device: int) -> bool:
    """Tells whether a mapping's device is a FUSE or NFS mount, without touching the mount."""
    major, minor = major_of(device), minor_of(device)
    suffix = "-fuseblk" if major else ""
    return os.access(f"/sys/class/bdi/{major}:{minor}{suffix}", os.F_OK)


def _not_answering() -> TimeoutError:
    return TimeoutError(errno.ETIMEDOUT, "its file system is not answering")


class _Mount:
    """One device's channel. After a timeout, calls fail at once until the late reply comes."""

    def __init__(self, helper: ChannelHelper, on_timeout: Callable[[], None]) -> None:
        from multiprocessing.connection import Connection  # most hosts never need it

        self.helper, self.used_at = helper, time.monotonic()
        self._channel: Connection = Connection(helper.open_channel().detach())
        self._on_timeout = on_timeout
        self._lock = threading.Lock()
        self._handles: set[int] = set()
        self._unused_handles = count()
        self._is_overdue = False

    @property
    def is_closed(self) -> bool:
        return self._channel.closed

    def open(self, function: Callable[..., int], *arguments: object) -> "_RemoteFile":
        self._handles.add(handle := next(self._unused_handles))
        try:
            return _RemoteFile(self, handle, self._request(OPEN, handle, function, arguments))
        except BaseException:
            self.close_file(handle)
            raise

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        return self._request(CALL, 0, function, arguments)

    def close_file(self, handle: int) -> None:
        """Has the helper close the file, once it is done with any call that is overdue."""
        with heartbeat.waiting(), self._lock, suppress(OSError):
            if handle in self._handles:
                self._handles.remove(handle)
                self._channel.send((CLOSE, handle, None, ()))

    def close_if_idle(self) -> None:
        if self._lock.acquire(blocking=False):
            is_idle = not self._handles and time.monotonic() > self.used_at + _IDLE_SECONDS
            if is_idle and (not self._is_overdue or self._channel.poll()):
                self._channel.close()
            self._lock.release()

    def _request(self, action: str, handle: int, function: object, arguments: object) -> Any:
        with heartbeat.waiting(), self._lock:
            self.used_at = time.monotonic()
            try:
                if self._is_overdue and self._channel.poll():
                    self._channel.recv()
                    self._is_overdue = False
                if self._is_overdue:
                    if action == OPEN:  # closing each would in the end fill the channel
                        self._handles.remove(handle)
                    raise _not_answering()
                self._channel.send((action, handle, function, arguments))
                result, error = self._reply()
            except TimeoutError:
                raise
            except (EOFError, OSError):
                self._channel.close()
                raise OSError(errno.EAGAIN, "the helper that reads it has ended") from None
        if error:
            raise error
        return result

    def _reply(self) -> tuple[Any, Exception | None]:
        for _ in range(max(round(TIMEOUT_SECONDS / _POLL_SECONDS), 1)):
            if self._channel.poll(_POLL_SECONDS):
                result, error = self._channel.recv()
                return result, error
            if self.helper.is_stuck():
                raise EOFError
        self._is_overdue = True
        self._on_timeout()
        raise _not_answering()


class _RemoteFile(OpenFile):
    """A descriptor of the helper process."""

    is_remote = True

    def __init__(self, mount: _Mount, handle: int, fd: int) -> None:
        super().__init__(fd)
        self._mount, self._handle = mount, handle

    @property
    def link(self) -> str:
        return f"/proc/{self._mount.helper.pid}/fd/{self.fd}"

    def apply(
        self, function: Callable[Concatenate[int, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        result: T = self._mount.call(partial(function, self.fd, *args, **kwargs))
        return result

    def duplicate(self) -> OpenFile:
        return self._mount.open(os.dup, self.fd)

    def close(self) -> None:
        self._mount.close_file(self._handle)


class Files:
    """Opens files here or in the helper, as their device calls for. Any thread may use it."""

    def __init__(self, on_failure: Callable[[str], None] = lambda cause: None) -> None:
        self._on_failure = on_failure
        self._lock = threading.Lock()
        self._helper: ChannelHelper | None = None
        self._mounts: dict[int, _Mount] = {}  # by device

    def open(self, device: int, function: Callable[..., int], *arguments: object) -> OpenFile:
        """Opens a file by a module's function, which returns a descriptor or raises OSError."""
        if is_remote(device):
            return self._mount(device).open(function, *arguments)
        return OpenFile(function(*arguments))

    def end_idle(self) -> None:
        """Closes the channels that have long been unused, and with the last the helper."""
        with self._lock:
            for device, mount in list(self._mounts.items()):
                if not mount.is_closed:
                    mount.close_if_idle()
                    if mount.is_closed:
                        del self._mounts[device]
            if not self._mounts:
                self._end_helper()

    def close(self) -> None:
        with self._lock:
            self._end_helper()

    def _mount(self, device: int) -> _Mount:
        with self._lock:
            mount = self._mounts.get(device)
            if mount and not mount.is_closed:
                mount.used_at = time.monotonic()
                return mount
            if mount:
                self._replace_helper()
            try:
                return self._connect(device)
            except (ConnectionError, BlockingIOError):
                self._replace_helper()
                return self._connect(device)

    def _connect(self, device: int) -> _Mount:
        if not self._helper:
            self._helper = ChannelHelper("perfmapd.kernel.files.file_helper", [], os.environ)
        cause = f"the file system on device {major_of(device)}:{minor_of(device)} is not answering"
        mount = self._mounts[device] = _Mount(self._helper, partial(self._on_failure, cause))
        return mount

    def _replace_helper(self) -> None:
        self._on_failure("it died or was stuck, and has been replaced")
        self._end_helper()

    def _end_helper(self) -> None:
        if self._helper:
            self._helper.kill()
        self._helper, self._mounts = None, {}
