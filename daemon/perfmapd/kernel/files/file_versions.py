"""Tells whether an open file holds what an earlier one held, without reading all of it."""

import os
import zlib
from typing import NamedTuple, Self

from perfmapd.kernel.files.mounts import Mount
from perfmapd.times import SECOND

_SAMPLED_BYTES = 4096  # at the start of an ELF file, these hold its build id


class FileVersion(NamedTuple):
    """Equal for two files of one inode number only if their contents are."""

    size: int
    mtime_ns: int
    ctime_ns: int
    crc: int
    # Of a file whose ctime is a whole second. An image's builder may have set that, and another
    # image may have the same.
    mount: Mount | None

    @classmethod
    def of(cls, fd: int, found: os.stat_result) -> Self:
        """Reads the version of an open file. Raises OSError."""
        crc, mount = zlib.crc32(os.pread(fd, _SAMPLED_BYTES, 0)), None
        if not found.st_ctime_ns % SECOND:
            tail = os.pread(fd, _SAMPLED_BYTES, max(found.st_size - _SAMPLED_BYTES, 0))
            crc, mount = zlib.crc32(tail, crc), Mount.of(fd, found.st_dev)
        return cls(found.st_size, found.st_mtime_ns, found.st_ctime_ns, crc, mount)
