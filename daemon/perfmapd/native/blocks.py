"""Block headers, compression, and the kinds of journal entry."""

from typing import NamedTuple

from perfmapd.native._c import checked, ffi, lib

HEADER_SIZE: int = lib.PM_BLOCK_HEADER_SIZE

MMAP: int = lib.PM_MMAP
FORK: int = lib.PM_FORK
EXIT: int = lib.PM_EXIT
COMM: int = lib.PM_COMM
EXEC: int = lib.PM_EXEC
SEEN: int = lib.PM_SEEN
OVERFLOW: int = lib.PM_OVERFLOW
PROCFS: int = lib.PM_PROCFS
UNMAPPED: int = lib.PM_UNMAPPED
MOVED: int = lib.PM_MOVED
DETACHED: int = lib.PM_DETACHED
IMPLICIT_UNMAP: int = lib.PM_IMPLICIT_UNMAP
MAP_FIXED_BEGIN: int = lib.PM_MAP_FIXED_BEGIN
ADVISED: int = lib.PM_ADVISED
DUP_MMAP: int = lib.PM_DUP_MMAP
FORKED: int = lib.PM_FORKED
EXEC_DONE: int = lib.PM_EXEC_DONE
SYSCALL_BEGIN: int = lib.PM_SYSCALL_BEGIN
ATTACHING: int = lib.PM_ATTACHING
OBSERVED: int = lib.PM_OBSERVED
CLOCK: int = lib.PM_CLOCK


class BlockHeader(NamedTuple):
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
    """None if the bytes are damaged."""
    plain = bytearray(plain_size)
    size = lib.pm_decompress(stored, len(stored), ffi.from_buffer("uint8_t[]", plain), plain_size)
    return plain if size == plain_size else None
