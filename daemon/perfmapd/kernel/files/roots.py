"""Opens an untrusted process's files: only regular ones, in its root, and its own or root's."""

import errno
import os
import stat
from collections.abc import Container
from contextlib import ExitStack, suppress
from itertools import islice
from typing import Self

from perfmapd.errors import is_out_of_descriptors

ANYONE = range(2**32)  # as the owners that a file may have
_MAX_LINKS, _MAX_STEPS, _MAX_NAMES = 16, 256, 4096


class UntrustedFileError(Exception):
    """The file is not fit to be read. The message says why."""


def reopen(handle: int, owners: Container[int]) -> int:
    """Opens for reading the file of an O_PATH descriptor, if it is fit to be read."""
    found = os.fstat(handle)
    if not stat.S_ISREG(found.st_mode):
        raise UntrustedFileError("it is not a regular file")
    check_owner(found, owners)
    return os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK)


def check_owner(found: os.stat_result, owners: Container[int]) -> None:
    if found.st_uid in owners:
        return
    if found.st_uid:
        raise UntrustedFileError(f"it belongs to uid {found.st_uid}, and the process does not")
    if found.st_nlink > 1 and not found.st_mode & stat.S_IROTH:
        raise UntrustedFileError("it may be a link to a file that only root can read")


class Root:
    """A process's root directory, which stays within reach after the process has gone."""

    def __init__(self, link: str = "/proc/self/root") -> None:
        self._fd = os.open(link, os.O_PATH | os.O_DIRECTORY)

    @property
    def link(self) -> str:
        """A path by which a helper process can reach this root."""
        return f"/proc/{os.readlink('/proc/self')}/fd/{self._fd}"

    @classmethod
    def of(cls, pid: int, tid: int) -> Self | None:
        try:
            return cls(f"/proc/{pid}/task/{tid}/root")
        except OSError:
            return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        os.close(self._fd)

    def find(self, path: bytes) -> int:
        """Returns an O_PATH descriptor. Follows links and `..` by this root, as open would not."""
        trail = [os.dup(self._fd)]
        ahead, links = path.split(b"/")[::-1], 0
        try:
            while ahead:
                if links > _MAX_LINKS or len(ahead) + len(trail) > _MAX_STEPS or 0 in ahead[-1]:
                    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
                if (name := ahead.pop()) == b".." and len(trail) > 1:
                    os.close(trail.pop())
                elif name not in (b"", b".", b".."):
                    trail.append(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=trail[-1]))
                    if stat.S_ISLNK(os.fstat(trail[-1]).st_mode):
                        target = os.readlink(b"", dir_fd=trail[-1])
                        for _ in range(len(trail) - 1 if target.startswith(b"/") else 1):
                            os.close(trail.pop())
                        ahead += target.split(b"/")[::-1]
                        links += 1
            return trail.pop()
        finally:
            for fd in trail:
                os.close(fd)

    def names_in(self, folder: bytes) -> list[bytes]:
        with suppress(OSError), ExitStack() as stack:
            stack.callback(os.close, handle := self.find(folder))
            entries = stack.enter_context(os.scandir(b"/proc/self/fd/%d" % handle))
            return [entry.name for entry in islice(entries, _MAX_NAMES)]
        return []

    def open(self, path: bytes, owners: Container[int]) -> int | None:
        """Returns a descriptor for reading, or None unless the file is there and fit to be read."""
        try:
            with ExitStack() as stack:
                stack.callback(os.close, handle := self.find(path))
                # The files of /proc and /sys have no blocks, and some act when they are read.
                return reopen(handle, owners) if os.fstat(handle).st_blocks else None
        except (OSError, UntrustedFileError) as error:
            if is_out_of_descriptors(error):
                raise
            return None


def open_in_root(link: str, path: bytes, owners: Container[int]) -> int:
    """Does `Root.open` for the root at `link`, in any process. Raises FileNotFoundError."""
    with Root(link) as root:
        if (fd := root.open(path, owners)) is None:
            raise FileNotFoundError
        return fd
