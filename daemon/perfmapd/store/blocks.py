"""Finds the blocks in a file that the drain wrote."""

import errno
import os
from collections.abc import Iterator
from typing import NamedTuple

from perfmapd.native.blocks import HEADER_SIZE, BlockHeader, decompress, parse_header

_MAGIC = b"PMBK"
_STRIDE = 1 << 12


def _read(fd: int, size: int, offset: int) -> bytes:
    try:
        return os.pread(fd, size, offset)
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        return b""  # a bad sector


class Block(NamedTuple):
    """A block's header, and where in its file it lies."""

    header: BlockHeader
    offset: int

    @property
    def end(self) -> int:
        return self.offset + HEADER_SIZE + self.header.stored_size

    def read(self, fd: int) -> bytearray | None:
        """Returns the plain bytes, or None if the block is damaged."""
        stored = _read(fd, self.header.stored_size, self.offset + HEADER_SIZE)
        return decompress(stored, self.header.plain_size)


def scan_blocks(fd: int, start: int, end: int) -> Iterator[Block]:
    """Yields every whole block between two offsets, and steps over damage."""
    while start + HEADER_SIZE <= end:
        if header := parse_header(_read(fd, HEADER_SIZE, start)):
            block = Block(header, start)
            if block.end > end:
                return  # still being written, or cut short by a crash
            yield block
            start = block.end
        else:
            found = _read(fd, _STRIDE + len(_MAGIC), start + 1).find(_MAGIC)
            start += 1 + (found if found >= 0 else _STRIDE)
