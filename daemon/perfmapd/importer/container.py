"""The outer layer of a perf.data, in file or pipe form: its sections, and its run of records.

The format is in Linux's tools/perf/Documentation/perf.data-file-format.txt.
"""

import io
import shutil
import struct
import tempfile
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import zstandard

Record = tuple[int, int, bytes]  # its kind, its `misc`, and what follows its header

_ORDERS = {b"PERFILE2": "<", b"2ELIFREP": ">"}
_PIPE_HEADER, _SHORTEST_HEADER, _FULL_HEADER = 16, 72, 104
_HOSTNAME, _DIRECTORY = 3, 24  # features
_TRACING_DATA, _AUXTRACE, _COMPRESSED, _COMPRESSED2 = 66, 71, 81, 83
_SHORTEST_ATTR, _MAX_SECTION = 64, 1 << 26
_CHUNK = 1 << 20
_PACKED_CHUNK = 1 << 10  # which cannot unpack to more than 32 MiB


class NotPerfDataError(Exception):
    """The input cannot be imported. The message says why, and what to do."""


class _Splitter:
    """Cuts records from bytes that come in any pieces."""

    def __init__(self, order: str) -> None:
        self._order = order
        self._rest, self._to_skip = b"", 0
        self.is_lost = False

    @property
    def is_midway(self) -> bool:
        return bool(self._rest or self._to_skip)

    def feed(self, more: bytes) -> Iterator[Record]:
        data, at, unpack = self._rest + more, self._to_skip, struct.Struct(self._order + "IHH")
        while at + 8 <= len(data) and not self.is_lost:
            kind, misc, size = unpack.unpack_from(data, at)
            if size < 8 or not 0 < kind < 256:
                self.is_lost = True
            elif at + size <= len(data):
                body, at = data[at + 8 : at + size], at + size
                if kind in (_TRACING_DATA, _AUXTRACE):  # these are followed by more than they say
                    width = 4 if kind == _TRACING_DATA else 8
                    at += int.from_bytes(body[:width], "little" if self._order == "<" else "big")
                else:
                    yield kind, misc, body
            else:
                break
        self._rest, self._to_skip = data[at:], max(at - len(data), 0)


class Container:
    """Reads a perf.data's header, and then gives its records. Raises NotPerfDataError.

    In pipe form there is no header, and attributes and features come as records.
    """

    def __init__(self, file: BinaryIO) -> None:
        self.attrs: list[tuple[bytes, bytes]] = []  # each with the ids of its events
        self.features: dict[int, bytes] = {}
        self.problem: str | None = None  # why some of it could not be read
        self.size = self.position = 0  # of the records. The first is 0 if it is not known
        self._file = file
        start = file.read(_PIPE_HEADER)
        if not (order := _ORDERS.get(start[:8])) or len(start) < _PIPE_HEADER:
            raise NotPerfDataError(_why_not(start))
        self.order = order
        self.is_piped = struct.unpack(order + "Q", start[8:]) == (_PIPE_HEADER,)
        if self.is_piped:
            return
        if not file.seekable():
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            self._file.write(start)
            shutil.copyfileobj(file, self._file)
        self._length = self._file.seek(0, io.SEEK_END)
        try:
            self._read_header()
        except struct.error:
            raise NotPerfDataError(
                "its header is cut short or damaged.\nCopy it again, or record again."
            ) from None

    def _section(self, offset: int, size: int) -> bytes:
        """Reads a section, or returns nothing unless it is all there."""
        if size > _MAX_SECTION or offset + size > self._length:
            return b""
        self._file.seek(offset)
        return self._file.read(size)

    def _read_header(self) -> None:
        fields = struct.unpack(self.order + "8x6Q16x", self._section(0, _SHORTEST_HEADER))
        header_size, stride, attrs_at, attrs_size, data_at, self.size = fields
        attrs = self._section(attrs_at, attrs_size)
        if stride < _SHORTEST_ATTR + 16 or len(attrs) < stride or data_at > self._length:
            raise struct.error
        for end in range(stride, len(attrs) + 1, stride):
            ids = self._section(*struct.unpack_from(self.order + "QQ", attrs, end - 16))
            self.attrs.append((attrs[end - stride : end - 16], ids))
        if not self.size:
            self.problem = "perf did not finish writing it"
        elif data_at + self.size > self._length:
            self.problem = "it is truncated"
        elif header_size >= _FULL_HEADER:
            self._read_features(data_at + self.size)
        self.size = min(self.size or self._length, self._length - data_at)
        self._file.seek(data_at)

    def _read_features(self, table_at: int) -> None:
        bitmap = self._section(_SHORTEST_HEADER, 32)
        # It is of longs, whose width matters if they are big-endian. perf always sets HOSTNAME.
        for width, code in ((64, "4Q"), (32, "8I")):
            words = struct.unpack(self.order + code, bitmap)
            present = [bit for bit in range(256) if words[bit // width] >> bit % width & 1]
            if _HOSTNAME in present:
                break
        if _DIRECTORY in present:
            raise NotPerfDataError("it is part of a directory.\nRecord again without --threads.")
        for index, feature in enumerate(present):
            entry = self._section(table_at + 16 * index, 16)
            offset, size = struct.unpack(self.order + "QQ", entry) if entry else (self._length, 1)
            if offset + size > self._length:
                self.problem = "it is truncated"
            self.features[feature] = self._section(offset, size)

    def _chunks(self) -> Iterator[bytes]:
        while chunk := self._file.read(
            _CHUNK if self.is_piped else min(_CHUNK, self.size - self.position)
        ):
            self.position += len(chunk)
            yield chunk

    def _split(self, splitter: _Splitter, chunks: Iterable[bytes]) -> Iterator[Record]:
        for chunk in chunks:
            yield from splitter.feed(chunk)
            if splitter.is_lost:
                self.problem = self.problem or "it is damaged part of the way through"
                return

    def records(self) -> Iterator[Record]:
        """Yields the records. The compressed ones are one stream, cut with no regard for them."""
        outer, inner = _Splitter(self.order), _Splitter(self.order)
        unpacker = zstandard.ZstdDecompressor().decompressobj(read_across_frames=True)
        for record in self._split(outer, self._chunks()):
            if record[0] not in (_COMPRESSED, _COMPRESSED2):
                yield record
                continue
            packed = record[2]
            if record[0] == _COMPRESSED2:  # it is padded, and begins with its real size
                size = int.from_bytes(packed[:8], "little" if self.order == "<" else "big")
                packed = packed[8 : 8 + size]
            pieces = (
                packed[at : at + _PACKED_CHUNK] for at in range(0, len(packed), _PACKED_CHUNK)
            )
            try:
                yield from self._split(inner, map(unpacker.decompress, pieces))
            except zstandard.ZstdError:
                inner.is_lost, self.problem = True, "its compressed data is damaged"
            if inner.is_lost:
                return
        if outer.is_midway or inner.is_midway:
            self.problem = self.problem or "it is truncated"


def _why_not(start: bytes) -> str:
    if not start:
        return "it is empty.\nGive a file that `perf record` wrote."
    if start.startswith((b"PERFFILE", b"ELIFFREP")):
        return "it is in the format that perf gave up in 2012.\nRecord again with a later perf."
    if start[:8] in _ORDERS:
        return "its header is cut short.\nCopy it again, or record again."
    if start.startswith((b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh", b"PK\3\4")):
        return "it is not a perf.data file, but a compressed one of some kind.\nUnpack it first."
    return "it is not a perf.data file.\nGive one that `perf record` wrote, not text made from it."
