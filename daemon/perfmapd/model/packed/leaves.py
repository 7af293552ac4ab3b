"""Packs the mappings and extents that have not changed of late into a tenth of the memory."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

from perfmapd.model.mapping import Backing, Mapping, interned, new_mapping
from perfmapd.model.packed.columns import pack_columns, unpack_columns
from perfmapd.numbered import Numbered

_BACKING = Mapping._fields.index("backing")
_SMALL_WINDOW = 12  # bits. Setting up a larger one costs more than a leaf's compression


class PackedRows(NamedTuple):
    """Tuples of whole numbers."""

    size: int
    packed: bytes

    @classmethod
    def of(cls, rows: list[Any]) -> Self:
        return cls(len(rows), _compressed(zip(*rows, strict=True)))

    def items(self) -> list[Any]:
        return list(zip(*unpack_columns(zlib.decompress(self.packed)), strict=True))


class PackedMappings(NamedTuple):
    """Mappings, whose backings stay objects."""

    size: int
    packed: bytes
    backings: tuple[Backing, ...]

    @classmethod
    def of(cls, mappings: list[Mapping]) -> Self:
        columns: list[Sequence[Any]] = list(zip(*mappings, strict=True))
        numbers: Numbered[Backing] = Numbered()
        columns[_BACKING] = list(map(numbers.__getitem__, columns[_BACKING]))
        return cls(len(mappings), _compressed(columns), tuple(map(interned, numbers)))

    def items(self) -> list[Mapping]:
        columns: list[Any] = unpack_columns(zlib.decompress(self.packed))
        columns[_BACKING] = map(self.backings.__getitem__, columns[_BACKING])
        return list(map(new_mapping, zip(*columns, strict=True)))


def _compressed(columns: Iterable[Sequence[int]]) -> bytes:
    return zlib.compress(pack_columns(columns), 1, _SMALL_WINDOW)
