"""Packs a whole map, so that two processes of one program differ in only a few bytes."""

import zlib
from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import add, sub
from typing import Any, NamedTuple, Self

from perfmapd.model.mapping import Backing, Mapping, interned, new_mapping
from perfmapd.model.memory import Extent
from perfmapd.model.packed.columns import pack_columns
from perfmapd.numbered import Numbered


def _gaps_and_sizes(starts: Sequence[int], ends: Sequence[int]) -> tuple[list[int], list[int]]:
    return list(map(sub, starts, (0, *ends))), list(map(sub, ends, starts))


def _starts_and_ends(gaps: list[int], sizes: list[int]) -> tuple[list[int], list[int]]:
    ends = list(accumulate(map(add, gaps, sizes)))
    return list(map(sub, ends, sizes)), ends


class Sheet(NamedTuple):
    """Some mappings and extents of one space, each sorted by address."""

    backings: tuple[Backing, ...]
    packed: bytes  # columns, compressed for the time that they spend in memory
    latest_ns: int  # no mapping was born later

    @classmethod
    def of(cls, mappings: Sequence[Mapping], extents: Sequence[Extent]) -> Self:
        starts, ends, offsets, perms, backings, births, reports = _columns(mappings, 7)
        lows, highs, origins, firsts, shifts, withheld, moves_ns, moves = _columns(extents, 8)
        times = sorted({*births, *reports, *origins, *moves_ns})
        rank = {time_ns: number for number, time_ns in enumerate(times)}.__getitem__
        numbers: Numbered[Backing] = Numbered()
        gaps, sizes = _gaps_and_sizes(starts, ends)
        extent_gaps, extent_sizes = _gaps_and_sizes(lows, highs)
        columns = (
            *(sizes, offsets, perms, list(map(numbers.__getitem__, backings))),
            *(list(map(rank, column)) for column in (births, reports, origins, moves_ns)),
            *(extent_sizes, list(map(sub, map(sub, lows, shifts), firsts)), withheld, moves),
            # Only these depend on where and when the program was loaded.
            *(shifts, gaps, extent_gaps, list(map(sub, times, (0, *times)))),
        )
        packed = zlib.compress(pack_columns(columns), 1)
        return cls(tuple(map(interned, numbers)), packed, max(births, default=0))

    @property
    def columns(self) -> bytes:
        return zlib.decompress(self.packed)


def _columns(rows: Iterable[tuple[Any, ...]], width: int) -> list[tuple[Any, ...]]:
    return list(zip(*rows, strict=True)) or [()] * width


def mappings_in(columns: list[list[int]], backings: Sequence[Backing]) -> list[Mapping]:
    sizes, offsets, perms, numbers, births, reports, *_, gaps, _, steps = columns
    time_of = list(accumulate(steps)).__getitem__
    shown, times = map(backings.__getitem__, numbers), (map(time_of, births), map(time_of, reports))
    rows = zip(*_starts_and_ends(gaps, sizes), offsets, perms, shown, *times, strict=True)
    return list(map(new_mapping, rows))


def extents_in(columns: list[list[int]]) -> list[Extent]:
    *_, origins, moves_ns, sizes, depths, withheld, moves, shifts, _, gaps, steps = columns
    time_of = list(accumulate(steps)).__getitem__
    lows, highs = _starts_and_ends(gaps, sizes)
    firsts = map(sub, map(sub, lows, shifts), depths)
    born, moved = map(time_of, origins), map(time_of, moves_ns)
    return list(
        zip(lows, highs, born, firsts, shifts, map(bool, withheld), moved, moves, strict=True)
    )
