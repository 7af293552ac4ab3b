"""Answers `Rectangles`: what `Lifetimes` does, but packed, for the exports that take millions."""

import struct
from collections.abc import Iterator

from perfmapd.model.mapping import Backing
from perfmapd.numbered import Numbered
from perfmapd.query.context import Context
from perfmapd.query.methods.memory.lifetimes import MappingLife, mapping_lives
from perfmapd.query.methods.memory.maps import backing_fields
from perfmapd.query.rows.profiles import RectanglesRow
from perfmapd.query.segment_fields import clock_sync_rows, segment_fields
from perfmapd.query.selection import Part, Selection

_RECORD = struct.Struct("<5Q3IB??x")  # as `Packet` in service/io.perfmapd.varlink describes it
_RECORDS_A_ROW = 16_384  # which keeps it near a megabyte, since it passes through the recorder


def rectangles(context: Context, selection: Selection) -> Iterator[RectanglesRow]:
    for part in selection.parts(context):
        packer = _Packer(part)
        for pid, lives in mapping_lives(context, part, code_only=False, with_begun=False):
            for at in range(0, len(lives), _RECORDS_A_ROW):
                packer.add(pid, lives[at : at + _RECORDS_A_ROW])
                if len(packer.records) >= _RECORDS_A_ROW:
                    yield packer.row()
                    packer = _Packer(part)
        if packer.records:
            yield packer.row()


class _Packer:
    """Gathers one row."""

    def __init__(self, part: Part) -> None:
        self.records: list[bytes] = []
        self._part = part
        self._comms: Numbered[str | None] = Numbered()
        self._backings: Numbered[Backing] = Numbered()

    def add(self, pid: int, lives: list[MappingLife]) -> None:
        pack, comms, backings = _RECORD.pack, self._comms, self._backings
        self.records += [
            pack(since, until, start, end, offset, pid, comms[comm], backings[shown], perms, *flags)
            for (start, end, offset, perms, shown, _, _), since, until, comm, _, *flags in lives
        ]

    def row(self) -> RectanglesRow:
        return {
            **segment_fields(self._part),
            "eras": clock_sync_rows(self._part),
            "comms": list(self._comms),
            "backings": list(map(backing_fields, self._backings)),
            "records": b"".join(self.records),
        }
