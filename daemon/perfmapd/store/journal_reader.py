"""Reads a journal's blocks back as events, with the shortcuts that spare the tracker most."""

import fcntl
import os
from collections.abc import Callable

from perfmapd.model.events import Event, Overflow, Slices
from perfmapd.model.mapping import VDSO
from perfmapd.native import records, slices
from perfmapd.native.records import ENTRY
from perfmapd.store.blocks import Block, scan_blocks
from perfmapd.store.bursts import with_storms
from perfmapd.store.journal import backing_in, decoding, kinds_of, split_block

SCRATCH_BYTES = 8 << 20


def _slices_of(cut: slices.Cut, texts: list[bytes]) -> Slices:
    backings = [
        backing_in(texts[text], inode, device, bool(is_huge))
        for inode, device, text, is_huge in cut.backings
    ]
    parts, at = [], 0
    for first_ns, last_ns, count in cut.slices:
        parts.append((first_ns, last_ns, cut.sliced[at : (at := at + count * ENTRY.size)]))
    return Slices(parts[-1][1], backings, parts)


def decode_with_shortcuts(plain: bytes) -> list[Event]:
    """Decodes a block. Each storm is one event, and the changes of short programs are cut out."""
    with decoding():
        texts, entries = split_block(plain)
        is_whole = len(entries) % ENTRY.size == 0 and records.OVERFLOW not in kinds_of(entries)
        if is_whole and VDSO.path in texts:
            cut = slices.cut(entries, texts.index(VDSO.path))
            if cut.slices:
                return [*with_storms(texts, memoryview(cut.rest)), _slices_of(cut, texts)]
        return with_storms(texts, entries)


def read_events(
    fd: int, block: Block, decode: Callable[[bytes], list[Event]] = decode_with_shortcuts
) -> list[Event]:
    """Reads a journal block's events. A damaged block reads as an overflow over its times."""
    try:
        return decode(bytes(block.read(fd) or b""))
    except ValueError:
        return [Overflow(block.header.first_ns, block.header.last_ns)]


class Journal:
    """A segment's journal of map events. The drain writes it, and the tracker reads it back."""

    def __init__(self, fd: int) -> None:
        self.fd, self.read_bytes = fd, 0

    @classmethod
    def in_memory(cls) -> "Journal":
        """Makes a journal for when nothing can be stored. Writing fails beyond SCRATCH_BYTES."""
        fd = os.memfd_create("journal", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.ftruncate(fd, SCRATCH_BYTES)
        fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK)
        return cls(fd)

    def unread_blocks(self, size: int) -> list[Block]:
        """Lists the blocks not yet read, up to that size of the file."""
        return list(scan_blocks(self.fd, self.read_bytes, size))

    def read(self, block: Block) -> list[Event]:
        self.skip(block)
        return read_events(self.fd, block)

    def skip(self, block: Block) -> None:
        """Moves on to the end of a block."""
        self.read_bytes = block.end

    def close(self) -> None:
        os.close(self.fd)
