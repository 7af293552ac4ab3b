"""Reads a JVM's memory, in which any address, size or text may be rubbish."""

import os

_LARGEST_READ = 8 << 20
_LONGEST_TEXT = 128
_PAGE = 4096  # or a part of one


class CorruptError(Exception):
    """What was read cannot be what it should be."""


class EndedError(Exception):
    """The process has ended, or runs another program."""


class NotUpError(Exception):
    """The JVM has yet to generate its interpreter."""


def check(condition: object) -> None:
    if not condition:
        raise CorruptError


class Memory:
    """A process's /proc/PID/mem. Whoever owns this keeps `fd` open."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def read(self, address: int, size: int) -> bytes:
        check(0 < address < 1 << 62 and 0 <= size <= _LARGEST_READ)
        try:
            data = os.pread(self.fd, size, address)
        except OSError:
            raise CorruptError from None
        if size and not data:
            raise EndedError
        check(len(data) == size)
        return data

    def word(self, address: int) -> int:
        return int.from_bytes(self.read(address, 8), "little")

    def int32(self, address: int) -> int:
        return int.from_bytes(self.read(address, 4), "little", signed=True)

    def c_string(self, address: int) -> str:
        """Reads a short string, and nothing of the page after it."""
        data = self.read(address, min(_LONGEST_TEXT, _PAGE - address % _PAGE))
        if b"\0" not in data:
            data += self.read(address + len(data), _LONGEST_TEXT)
        return data.partition(b"\0")[0].decode("latin-1")
