"""Reads a segment's samples. Damage costs the blocks that it is in, and is reported."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from perfmapd.native.samples import UNSAMPLED_IP, SampleBlock
from perfmapd.store.blocks import Block, scan_blocks
from perfmapd.store.summary import Summary
from perfmapd.store.totals import Totals

EXPIRED = "the oldest data expired while it was being read, and some of it is left out"


class SampleFile:
    """A segment's file of samples, or of map stacks.

    It appends to `damage` a sentence for each loss that it finds.
    """

    def __init__(self, path: Path, counted_bytes: int, damage: list[str]) -> None:
        self._path = path
        self._counted_bytes = counted_bytes
        self._damage = damage

    def _open(self) -> BinaryIO | None:
        try:
            return self._path.open("rb")
        except OSError as error:
            is_there = self._path.parent.exists()
            self._damage.append(f"{self._path}: {error.strerror}" if is_there else EXPIRED)
            return None

    def _scan(self, start: int) -> list[Block] | None:
        if not (file := self._open()):
            return None
        with file:
            return list(scan_blocks(file.fileno(), start, os.fstat(file.fileno()).st_size))

    @cached_property
    def _blocks(self) -> list[Block]:
        if (blocks := self._scan(0)) is None:
            return []
        counted = self._counted_bytes
        if missing := counted - sum(b.end - b.offset for b in blocks if b.end <= counted):
            self._damage.append(f"{missing} bytes of {self._path} are damaged, and are left out")
        return blocks

    def add_to(self, summary: Summary) -> Summary:
        """Returns the summary with the blocks that it has not counted added in."""
        later = self._scan(summary.sample_bytes) or []
        with_data = self._read(later) if summary.setup.data_events else ()
        with_unsampled = self._read(later) if summary.setup.measures_unsampled else ()
        unsampled = sum(record.ip == UNSAMPLED_IP for block in with_unsampled for record in block)
        more = Totals(
            samples=sum(block.header.items for block in later) - unsampled,
            data_samples=sum(len(block.data_samples()) for block in with_data),
        )
        return summary._replace(
            totals=summary.totals.plus(more),
            sample_bytes=later[-1].end if later else summary.sample_bytes,
            ended_ns=max([summary.tracked_ns, *(block.header.last_ns for block in later)]),
        )

    def blocks_between(self, since_ns: int, until_ns: int) -> list[Block]:
        blocks = self._blocks
        return [b for b in blocks if b.header.last_ns >= since_ns and b.header.first_ns <= until_ns]

    def between(self, since_ns: int, until_ns: int) -> Iterator[SampleBlock]:
        return self._read(self.blocks_between(since_ns, until_ns))

    def at_any_of(self, times: Sequence[int]) -> Iterator[SampleBlock]:
        """Yields the blocks that span any of these times, which are sorted."""
        return self._read(
            block
            for block in self._blocks
            if bisect_left(times, block.header.first_ns) < bisect_right(times, block.header.last_ns)
        )

    def _read(self, blocks: Iterable[Block]) -> Iterator[SampleBlock]:
        if not (file := self._open()):
            return
        with file:
            for block in blocks:
                try:
                    yield SampleBlock(block.read(file.fileno()) or bytearray())
                except ValueError:
                    self._damage.append(
                        f"{block.header.items} samples at byte {block.offset} of {self._path} "
                        "are damaged, and are left out"
                    )
