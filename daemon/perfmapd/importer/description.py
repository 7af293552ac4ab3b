"""What a perf.data says of itself: its events, its machine, and the build ids of its binaries."""

import struct
from collections import defaultdict
from contextlib import suppress

from perfmapd.importer.attrs import ID, IDENTIFIER, Attr
from perfmapd.importer.container import Container, NotPerfDataError

_ATTR, _BUILD_ID_RECORD, _UPDATE, _FEATURE = 64, 67, 78, 80
_BUILD_IDS, _HOSTNAME, _RELEASE, _ARCH, _EVENTS, _CLOCK = 2, 3, 4, 6, 12, 29  # features
_NEW_NAME = 2
_OF_GUEST = (4, 5)
BUILD_ID_BYTES = 20  # perf pads a shorter one, and may not say so


def padded(build_id: bytes) -> bytes:
    return build_id[:BUILD_ID_BYTES].ljust(BUILD_ID_BYTES, b"\0")


def text_of(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="backslashreplace")


class Description:
    """The events, host and build ids of a perf.data, from its header and perf's own records."""

    def __init__(self, container: Container) -> None:
        self.attrs: list[Attr] = []
        self.host = self.release = self.architecture = ""
        self.wall_offset_ns: int | None = None
        self.build_ids: dict[bytes, set[bytes]] = defaultdict(set)  # by path
        self._order = container.order
        self._by_id: dict[int, Attr] = {}
        try:
            for raw, ids in container.attrs:
                self._add_attr(raw, ids)
        except struct.error:
            raise NotPerfDataError("its events are damaged.\nCopy it again.") from None
        for feature, content in container.features.items():
            with suppress(struct.error):
                self._add_feature(feature, content)

    def _unpack(self, fields: str, data: bytes, at: int = 0) -> tuple[int, ...]:
        return struct.unpack_from(self._order + fields, data, at)

    def _ids(self, data: bytes) -> tuple[int, ...]:
        return self._unpack(f"{len(data) // 8}Q", data)

    def _add_attr(self, raw: bytes, ids: bytes) -> None:
        self.attrs.append(attr := Attr(raw, self._order))
        self._by_id |= dict.fromkeys(self._ids(ids), attr)

    def take(self, kind: int, misc: int, body: bytes) -> None:
        """Takes in one of perf's own records. Raises struct.error."""
        if kind == _ATTR:
            size = self._unpack("I", body, 4)[0] or 64
            self._add_attr(body[:size], body[size:])
        elif kind == _FEATURE:
            self._add_feature(self._unpack("Q", body)[0], body[8:])
        elif kind == _BUILD_ID_RECORD and misc & 7 not in _OF_GUEST:
            self.build_ids[body[28:].partition(b"\0")[0]].add(padded(body[4:24]))
        elif kind == _UPDATE:
            what, id = self._unpack("QQ", body)
            if what == _NEW_NAME and id in self._by_id:
                self._by_id[id].name = text_of(body[16:])

    def _add_feature(self, feature: int, content: bytes) -> None:
        if feature == _HOSTNAME:
            self.host = text_of(content[4:])
        elif feature == _RELEASE:
            self.release = text_of(content[4:])
        elif feature == _ARCH:
            self.architecture = text_of(content[4:])
        elif feature == _CLOCK:
            wall_ns, own_ns = self._unpack("8xQQ", content)
            self.wall_offset_ns = wall_ns - own_ns
        elif feature == _EVENTS:
            self._name_events(content)
        elif feature == _BUILD_IDS:
            at = 0
            while at < len(content):
                misc, size = self._unpack("4xHH", content, at)
                self.take(_BUILD_ID_RECORD, misc, content[at + 8 : at + size])
                at += max(size, 8)

    def _name_events(self, content: bytes) -> None:
        count, attr_bytes = self._unpack("II", content)
        at = 8
        for index in range(count):
            id_count, length = self._unpack("II", content, at := at + attr_bytes)
            name, at = text_of(content[at + 8 : at + 8 + length]), at + 8 + length
            ids, at = self._ids(content[at : at + 8 * id_count]), at + 8 * id_count
            by_place = self.attrs[index] if index < len(self.attrs) else None
            if name and (attr := self._by_id.get(ids[0]) if ids else by_place):
                attr.name = name

    def of_sample(self, body: bytes) -> Attr:
        """Finds the event of a sample. Raises struct.error."""
        if len(self.attrs) == 1 or (self.attrs and self.attrs[0].id_at is None):
            return self.attrs[0]
        if self.attrs and (
            attr := self._by_id.get(self._unpack("Q", body, self.attrs[0].id_at or 0)[0])
        ):
            return attr
        raise struct.error

    def named_by(self, body: bytes) -> Attr | None:
        """Finds the event whose id ends a record that is not a sample, if that is known."""
        layout = self.of_other(body)
        return self._by_id.get(layout.trailing(body, IDENTIFIER) or layout.trailing(body, ID) or -1)

    def of_other(self, body: bytes) -> Attr:
        """Finds the event whose layout a record that is not a sample has. Raises struct.error.

        Without IDENTIFIER they all end alike. A record that perf made up has no id.
        """
        if not self.attrs:
            raise struct.error
        if not (self.attrs[0].fields & IDENTIFIER and self.attrs[0].trailer_bytes):
            return self.attrs[0]
        return self._by_id.get(self._unpack("Q", body[-8:])[0], self.attrs[0])

    def cut_after_trailer(self, body: bytes, trailer_at: int) -> bytes:
        """Drops the bytes that follow a record's trailer, given where that begins."""
        for attr in self.attrs:
            if self.of_other(cut := body[: trailer_at + attr.trailer_bytes]) is attr:
                return cut
        return body
