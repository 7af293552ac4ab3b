"""Parses the headers of blocks, and compresses with zstd."""

import errno
from typing import NamedTuple

from perfmapd.native._c import checked, ffi, lib

HEADER_SIZE: int = lib.PM_BLOCK_HEADER_SIZE
_SIZE_BYTES, _LARGEST_SIZED = 4, 1 << 28


class BlockHeader(NamedTuple):
    """What precedes a block's compressed bytes: struct pm_block."""

    items: int
    plain_size: int
    stored_size: int
    first_ns: int
    last_ns: int


def parse_header(data: bytes) -> BlockHeader | None:
    block = ffi.new("struct pm_block *")
    if len(data) < HEADER_SIZE or not lib.pm_block_parse(data, block):
        return None
    return BlockHeader(
        block.count, block.plain_size, block.stored_size, block.first_ns, block.last_ns
    )


def compress(plain: bytes | memoryview) -> bytes:
    stored = bytearray(len(plain) + len(plain) // 128 + 1024)
    source, to = ffi.from_buffer("uint8_t[]", plain), ffi.from_buffer("uint8_t[]", stored)
    size = checked(lib.pm_compress(source, len(plain), to, len(stored)))
    return bytes(memoryview(stored)[:size])


def decompress(stored: bytes, plain_size: int) -> bytearray | None:
    """Returns the plain bytes, or None if the stored ones are damaged."""
    plain = bytearray(plain_size)
    size = lib.pm_decompress(stored, len(stored), ffi.from_buffer("uint8_t[]", plain), plain_size)
    if size == -errno.ENOMEM:
        raise MemoryError
    return plain if size == plain_size else None


def compress_sized(plain: bytes | memoryview) -> bytes:
    """Compresses the content of a whole file, and puts its plain size first."""
    return len(plain).to_bytes(_SIZE_BYTES, "little") + compress(plain)


def decompress_sized(stored: bytes) -> bytearray | None:
    """Undoes `compress_sized`. Returns None if the bytes are damaged."""
    plain_size = int.from_bytes(stored[:_SIZE_BYTES], "little")
    return decompress(stored[_SIZE_BYTES:], min(plain_size, _LARGEST_SIZED))
