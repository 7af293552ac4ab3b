"""Changes, extents and frames, as the index's blobs hold them: too many for a row each."""

import sqlite3
import struct
from collections.abc import Callable, Iterator
from collections.abc import Mapping as Table
from typing import Any

from perfmapd.maps.changes import Change, Kind, RawChange
from perfmapd.maps.mapping import Backing
from perfmapd.maps.memory import Extent
from perfmapd.native.blocks import compress, decompress

_CHANGE = struct.Struct("<QHhiQQQ")
_EXTENT = struct.Struct("<QQQQq?QQ")
_FRAME = struct.Struct("<QQ")
_KINDS = {int(kind): kind for kind in Kind}


def pack_changes(changes: list[RawChange], numbers: Table[Backing, int]) -> bytes:
    pack = _CHANGE.pack
    records = [
        pack(time_ns, kind, mapping[3], numbers[mapping[4]], start, end, other)
        if mapping
        else pack(time_ns, kind, -1, -1, start, end, other)
        for time_ns, kind, start, end, other, mapping in changes
    ]
    return compress(b"".join(records))


def unpack_changes(
    packed: bytes, count: int, backing: Callable[[int], Backing], address: int | None = None
) -> list[Change]:
    """With an `address`, only those that cover it."""
    return [
        Change(
            *(time_ns, _KINDS[kind], start, end, other),
            *((None, None) if number < 0 else (perms, backing(number).path)),
        )
        for time_ns, kind, perms, number, start, end, other in _unpack(_CHANGE, packed, count)
        if address is None or start <= address < end
    ]


def pack_memory(extents: list[Extent]) -> bytes:
    return compress(b"".join([_EXTENT.pack(*extent) for extent in extents]))


def unpack_memory(packed: bytes, count: int) -> Iterator[Extent]:
    return _unpack(_EXTENT, packed, count)


def pack_frames(frames: list[tuple[int, int]]) -> bytes:
    return compress(b"".join([_FRAME.pack(*pair) for pair in frames]))


def unpack_frames(packed: bytes, count: int) -> Iterator[tuple[int, int]]:
    return _unpack(_FRAME, packed, count)


def _unpack(layout: struct.Struct, packed: bytes, count: int) -> Iterator[Any]:
    if (plain := decompress(packed, count * layout.size)) is None:
        raise sqlite3.DatabaseError("a blob is damaged")
    return layout.iter_unpack(plain)
