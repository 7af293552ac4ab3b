"""Packs changes, mappings, extents and PFNs into the index's blobs: a row each costs too much."""

import re
import sqlite3
import struct
from array import array
from collections.abc import Callable, Iterator
from collections.abc import Mapping as Table
from typing import Any

from perfmapd.model.bursts import Trail
from perfmapd.model.changes import Change, Kind, RawChange
from perfmapd.model.mapping import EXECUTE, SMALLEST_PAGE_BITS, Backing, Lifetime, Mapping
from perfmapd.model.memory import Extent
from perfmapd.native.blocks import compress, decompress
from perfmapd.native.burst import MAPPING

_CHANGE = struct.Struct("<QHhiQQQ")
_EXTENT = struct.Struct("<QQQQq?QQ")
_PFN = struct.Struct("<QQ")
_KINDS = {int(kind): kind for kind in Kind}
_KIND_OFFSET = 8
_PROTECTION_OR_MOVE = re.compile(b"[%c%c]" % (Kind.MPROTECT, Kind.MOVED_IN))

Columns = tuple[int | bytes, ...]  # of the index, after its space


def pack_changes(changes: list[RawChange], numbers: Table[Backing, int]) -> Columns:
    pack = _CHANGE.pack
    records = [
        pack(time_ns, kind, mapping.perms, numbers[mapping.backing], start, end, other)
        if mapping
        else pack(time_ns, kind, -1, -1, start, end, other)
        for time_ns, kind, start, end, other, mapping in changes
    ]
    return _batch(memoryview(b"".join(records)))


def _batch(records: memoryview) -> Columns:
    times, starts, ends = (records.cast("Q")[at :: _CHANGE.size // 8].tolist() for at in (0, 2, 3))
    pages = min(starts) >> SMALLEST_PAGE_BITS, max(ends) - 1 >> SMALLEST_PAGE_BITS
    return min(times), max(times), *pages, len(times), compress(records)


def sift_changes(
    packed: bytes, count: int, is_wanted: Callable[[int, int], bool]
) -> tuple[Columns | None, bool]:
    """Makes a batch of the changes to some ranges. It also says whether any of them is a move."""
    wanted = [fields for fields in _unpack(_CHANGE, packed, count) if is_wanted(*fields[4:6])]
    has_moved = any(fields[1] in (Kind.MOVED_IN, Kind.MOVED_OUT) for fields in wanted)
    records = b"".join(_CHANGE.pack(*fields) for fields in wanted)
    return _batch(memoryview(records)) if wanted else None, has_moved


def _renumbered(records: bytes, stride: int, place: int, numbers: list[int]) -> memoryview:
    """Replaces the backing's number in each record, which is `place` bytes into it."""
    words = memoryview(bytearray(records)).cast("i")
    column, numbers = words[place // 4 :: stride // 4], [*numbers, -1]
    column[:] = array("i", map(numbers.__getitem__, column.tolist()))
    return words.cast("B")


def pack_trail(trail: Trail, numbers: Table[Backing, int]) -> Columns:
    return _batch(
        _renumbered(trail.changes, _CHANGE.size, 12, [numbers[b] for b in trail.backings])
    )


def pack_fleeting(trail: Trail, numbers: Table[Backing, int]) -> Columns:
    records = _renumbered(trail.fleeting, MAPPING.size, 48, [numbers[b] for b in trail.backings])
    births, deaths = (records.cast("Q")[at :: MAPPING.size // 8] for at in (3, 5))
    has_code = any(perms & EXECUTE for perms in set(records[52 :: MAPPING.size].tobytes()))
    return has_code, min(births.tolist()), deaths[-1], len(births), compress(records)


def unpack_fleeting(
    packed: bytes, count: int, backing: Callable[[int], Backing], since_ns: int, until_ns: int
) -> Iterator[Lifetime]:
    """Yields the mappings that were alive at some time between the two."""
    for start, end, offset, born, reported, died, number, perms, _ in _unpack(
        MAPPING, packed, count
    ):
        if born <= until_ns and died > since_ns:
            yield Lifetime(
                Mapping(start, end, offset, perms, backing(number), born, reported), died
            )


def unpack_changes(
    packed: bytes, count: int, backing: Callable[[int], Backing], address: int | None = None
) -> list[Change]:
    """Unpacks the changes or, given an `address`, only those that cover it."""
    return [
        Change(
            time_ns,
            _KINDS[kind],
            start,
            end,
            other,
            None if number < 0 else perms,
            None if number < 0 else backing(number).path,
        )
        for time_ns, kind, perms, number, start, end, other in _unpack(_CHANGE, packed, count)
        if address is None or start <= address < end
    ]


def unpack_protections_and_moves(packed: bytes, count: int) -> list[Change]:
    """Unpacks only these, without their paths. It is quick to pass over the rest."""
    plain = decompressed(packed, count * _CHANGE.size)
    places = _PROTECTION_OR_MOVE.finditer(plain[_KIND_OFFSET :: _CHANGE.size])
    records = (_CHANGE.unpack_from(plain, place.start() * _CHANGE.size) for place in places)
    return [
        Change(time_ns, _KINDS[kind], start, end, other, perms, None)
        for time_ns, kind, perms, _, start, end, other in records
    ]


def unpack_memory(packed: bytes, count: int) -> Iterator[Extent]:
    """Unpacks a row of format 1's table `memory`."""
    return _unpack(_EXTENT, packed, count)


def pack_pfns(pfns: list[tuple[int, int]]) -> bytes:
    return compress(b"".join([_PFN.pack(*pair) for pair in pfns]))


def unpack_pfns(packed: bytes, count: int) -> Iterator[tuple[int, int]]:
    return _unpack(_PFN, packed, count)


def decompressed(packed: bytes, size: int) -> bytearray:
    if (plain := decompress(packed, size)) is None:
        raise sqlite3.DatabaseError("a blob is damaged")
    return plain


def _unpack(layout: struct.Struct, packed: bytes, count: int) -> Iterator[Any]:
    return layout.iter_unpack(decompressed(packed, count * layout.size))
