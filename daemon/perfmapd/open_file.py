"""A file that is open for reading, here or in a helper process."""

import os
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Self, TypeVar

from perfmapd.workers import heartbeat

P = ParamSpec("P")
T = TypeVar("T")


class OpenFile:
    """A descriptor of this process. `kernel.files.remote_files` has the other kind."""

    is_remote = False

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def link(self) -> str:
        """A path in /proc that leads to the file."""
        return f"/proc/self/fd/{self.fd}"

    def apply(
        self, function: Callable[Concatenate[int, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Calls a module's function with the descriptor, in the process that has it."""
        return function(self.fd, *args, **kwargs)

    def read(self, size: int, offset: int) -> bytes:
        heartbeat.beat()
        return self.apply(os.pread, size, offset)

    def stat(self) -> os.stat_result:
        return self.apply(os.fstat)

    def duplicate(self) -> "OpenFile":
        return OpenFile(os.dup(self.fd))

    def close(self) -> None:
        os.close(self.fd)
