"""Reads a jitdump as it grows. The format is in Linux's tools/perf/Documentation."""

import json
import re
import struct
from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

from perfmapd.model.recent import Recent
from perfmapd.model.symbols.jit_symbols import LIMIT

HEADER_SIZE = 40
LOAD, MOVE, DEBUG, CLOSE, UNWIND = range(5)
_KINDS = 16  # some more may be defined one day, but not thousands
_PREFIX, _LOAD_SIZE, _MOVE_SIZE, _UNWIND_SIZE = 16, 56, 64, 40
_LONGEST_NAME = 1 << 16
_LARGEST_RECORD = 1 << 26  # but for a load, which states its size twice
_STRIDE = 1 << 20
_MAX_PENDING_LINES = 64
_MAX_MOVABLE = 1_000_000
# perf puts a function this far into the file that it makes of it, and runtimes allow for that.
_PERFS_OFFSET = 0x40
_SAME_FILE = b"\xff"
_V8 = 0xDEADBEEF  # what V8 puts in the header's padding

Read = Callable[[int, int], bytes]  # given a size and an offset
# The writer's pid, its stamp, start, size, name, and source lines. With no name, code has left.
Function = tuple[int, int, int, int, bytes | None, str | None]


class DumpHeader(NamedTuple):
    """What a jitdump's header says of its writer and its clock."""

    order: str
    size: int
    pid: int
    has_counter_stamps: bool
    is_v8s: bool


def parse_header(data: bytes) -> DumpHeader:
    """Parses a jitdump's header. Raises ValueError."""
    order = {b"DTiJ": "<", b"JiTD": ">"}.get(data[:4])
    if not order or len(data) < HEADER_SIZE:
        raise ValueError("it is not a jitdump")
    _, version, size, _, padding, pid, _, flags = struct.unpack_from(order + "6I2Q", data)
    if version not in (1, 2) or size < HEADER_SIZE:  # the text once said 2 of the same layout
        raise ValueError(f"it is of version {version}, or its header is damaged")
    return DumpHeader(order, size, pid, bool(flags & 1), padding == _V8)


class Reader:
    """Reads the records of a jitdump that may still be growing."""

    def __init__(self, header: DumpHeader, read: Read) -> None:
        self.header, self.offset = header, header.size
        self.counts: Counter[int] = Counter()  # of sound records, by kind
        self.damaged = 0
        self.eh_frames: dict[Function, bytes] = {}  # of those that `read_on` last returned
        self.codes: dict[Function, bytes] = {}  # likewise, with `keeps_code`
        self.keeps_code = False
        self.is_torn = False  # it has ended in the middle of a record
        self._read = read
        self._prefix = struct.Struct(header.order + "IIQ").unpack_from
        self._load = struct.Struct(header.order + "IIQI12xQQQ").unpack_from
        self._move = struct.Struct(header.order + "I12xQQQQ").unpack_from
        self._entry = struct.Struct(header.order + "QI4x").unpack_from
        self._unwind = struct.Struct(header.order + "QQ").unpack_from
        pid = re.escape(struct.pack(header.order + "I", header.pid))
        self._next_load = re.compile(b"\0\0\0\0.{12}" + pid, re.DOTALL)
        self._is_lost = False
        self._eh_frame: bytes | None = None  # for the next load
        # By the address of their code.
        self._lines: Recent[int, list[tuple[int, int, bytes]]] = Recent(_MAX_PENDING_LINES)
        # Where each load is, by writer and code index. Few runtimes move code, so it is made then.
        self._loads: dict[tuple[int, int], int] | None = None

    def read_on(self, size: int, is_whole: bool = False) -> list[Function]:
        """Reads some more of a file of this size. It is all read when `offset` stops moving."""
        base = self.offset
        data = self._read(max(min(size - base, _STRIDE + _LONGEST_NAME), 0), base)
        functions: list[Function] = []
        self.eh_frames, self.codes = {}, {}
        at = 0
        while at < _STRIDE and at + _PREFIX <= len(data):
            if self._is_lost:
                if not (found := self._next_load.search(data, at)):
                    at = max(len(data) - _PREFIX - 4, at)
                    break
                if (at := found.start()) >= _STRIDE:
                    break
            count = len(functions)
            if (end := self._take_loads(data, at, size - base, functions)) > at:
                # A load of no code adds no function, but has used the record up.
                if self._eh_frame and self._load(data, at)[5]:
                    self.eh_frames[functions[count]] = self._eh_frame
                self._eh_frame = None
                at, self._is_lost = end, False
                continue
            kind, length, stamp = self._prefix(data, at)
            is_sound = _PREFIX <= length <= (_LARGEST_RECORD if kind else length) and kind < _KINDS
            if is_sound and base + at + length > size:
                if not is_whole and (kind or self._may_be_load(data, at, length)):
                    break
                self.is_torn |= not self._is_lost
            elif is_sound and kind and self._take(kind, data, at, length, stamp, functions):
                self.counts[kind] += 1
                self._is_lost = False
                at += length
                continue
            elif not (kind or length or stamp or self._is_lost or data[at:].strip(b"\0")):
                return self._stop(at, functions)  # room that has been set aside, and not yet used
            self.damaged += not self._is_lost
            self._is_lost, self._eh_frame = True, None
            at += 1
        if is_whole and not self._is_lost and 0 < size - base - at < _PREFIX:
            self.damaged += 1
            self._is_lost = self.is_torn = True
        return self._stop(at, functions)

    def read_all(self, size: int) -> Iterator[list[Function]]:
        """Reads the rest of a file that will grow no more."""
        reached = 0
        while reached < self.offset:
            reached = self.offset
            yield self.read_on(size, is_whole=True)

    def _stop(self, at: int, functions: list[Function]) -> list[Function]:
        self.offset += at
        return functions

    def _may_be_load(self, data: bytes, at: int, length: int) -> bool:
        """Tells whether a partial record is plausible, so that a damaged size is not waited on."""
        if len(data) < at + _LOAD_SIZE:
            return True
        return bool(length <= _LOAD_SIZE + _LONGEST_NAME + self._load(data, at)[5])

    def _take_loads(self, data: bytes, at: int, size: int, to: list[Function]) -> int:
        """Returns where a run of sound loads ends. Nearly all of a large file is read here."""
        unpack, find, count = self._load, data.find, 0
        last = min(_STRIDE - 1, len(data) - _LOAD_SIZE)
        while at <= last:
            kind, length, stamp, pid, start, code_size, index = unpack(data, at)
            name_at, next_at = at + _LOAD_SIZE, at + length
            if kind != LOAD or next_at > size or start + code_size >= LIMIT:
                break
            end = find(0, name_at, next_at if length < _LONGEST_NAME else at + _LONGEST_NAME)
            if end < 0 or next_at > end + code_size + 64:  # more than padding
                break
            if self._loads is not None:
                self._remember(self._loads, pid, index, self.offset + at)
            lines = self._pack_lines(start, code_size) if self._lines else None
            if code_size:
                to.append((pid, stamp, start, code_size, data[name_at:end] or None, lines))
                if self.keeps_code and code_size <= min(_STRIDE, next_at - end - 1):
                    self.codes[to[-1]] = self._bytes_at(data, end + 1, code_size)
            at, count = next_at, count + 1
        if count:
            self.counts[LOAD] += count
        return at

    def _bytes_at(self, data: bytes, at: int, size: int) -> bytes:
        return (
            data[at : at + size] if at + size <= len(data) else self._read(size, self.offset + at)
        )

    def _take(
        self, kind: int, data: bytes, at: int, length: int, stamp: int, to: list[Function]
    ) -> bool:
        if kind == MOVE:
            if not _MOVE_SIZE <= length <= 2 * _MOVE_SIZE or len(data) < at + _MOVE_SIZE:
                return False
            pid, old, new, size, index = self._move(data, at + _PREFIX)
            if max(old, new) + size >= LIMIT:
                return False
            name = self._name_of(pid, index, self.offset + at)
            self.damaged += name is None
            if size:
                to += [(pid, stamp, old, size, None, None), (pid, stamp, new, size, name, None)]
        elif kind == DEBUG and length <= _STRIDE:
            is_here = at + length <= len(data)
            record = data[at : at + length] if is_here else self._read(length, self.offset + at)
            self.damaged += not self._take_lines(record)
        elif kind == UNWIND:
            self._eh_frame = self._eh_frame_in(data, at, length)
        return True

    def _eh_frame_in(self, data: bytes, at: int, length: int) -> bytes | None:
        """Returns the .eh_frame of an unwinding record, without its .eh_frame_hdr."""
        if not _UNWIND_SIZE < length <= _STRIDE or len(data) < at + _UNWIND_SIZE:
            return None
        size, header_size = self._unwind(data, at + _PREFIX)
        if not header_size < size <= length - _UNWIND_SIZE:
            return None
        both = self._bytes_at(data, at + _UNWIND_SIZE, size)
        # perf and the runtimes put the header last, though the specification has it first.
        for eh_frame in (both[: size - header_size], both[header_size:]):
            if any(eh_frame[:4]) and eh_frame[4:8] == bytes(4):  # a CIE's length and id
                return eh_frame
        return None

    def _take_lines(self, record: bytes) -> bool:
        """Keeps a debug record's lines for the next function, if they are sound.

        node 20 writes freed memory for file names, whose NULs put the entries out of step.
        """
        if len(record) < 32:
            return False
        start, count = struct.unpack_from(self.header.order + "QQ", record, _PREFIX)
        entries, at, file = [], 32, b""
        for _ in range(count):
            if (end := record.find(0, at + 16)) < 0:
                return False
            if (name := record[at + 16 : end]) != file and name != _SAME_FILE:
                file = name
                if not file.decode(errors="surrogateescape").isprintable():
                    return False
            address, line = self._entry(record, at)
            entries.append((address, line, file))
            at = end + 1
        if record[at:].strip(b"\0"):
            return False
        self._lines.put(start, entries)
        return True

    def _pack_lines(self, start: int, size: int) -> str | None:
        if not (entries := self._lines.pop(start, None)):
            return None
        entries.sort(key=lambda entry: entry[0])
        first, last = entries[0][0] - start, entries[-1][0] - start
        if first >= _PERFS_OFFSET and (self.header.is_v8s or first == _PERFS_OFFSET or last > size):
            start += _PERFS_OFFSET
        files: dict[bytes, int] = {}
        rows = [
            (at - start, line, files.setdefault(file, len(files))) for at, line, file in entries
        ]
        names = [file.decode() for file in files]
        return json.dumps([names, rows], separators=(",", ":"))

    @staticmethod
    def _remember(loads: dict[tuple[int, int], int], pid: int, index: int, offset: int) -> None:
        if len(loads) < _MAX_MOVABLE or (pid, index) in loads:
            loads[pid, index] = offset

    def _name_of(self, pid: int, index: int, before: int) -> bytes | None:
        if self._loads is None:
            again = Reader(self.header, self._read)
            self._loads = again._loads = {}
            deque(again.read_all(before), maxlen=0)
        if (offset := self._loads.get((pid, index))) is None:
            return None
        name = self._read(256, offset + _LOAD_SIZE)
        name = name if 0 in name else self._read(_LONGEST_NAME, offset + _LOAD_SIZE)
        return name.partition(b"\0")[0] or None


_decoded = lru_cache(1)(json.loads)  # for the instructions of one function


def line_at(lines: str, offset: int) -> tuple[str | None, int | None]:
    """Returns the file and line at an offset into a function."""
    files, rows = _decoded(lines)
    if not (count := bisect_right(rows, offset, key=lambda row: row[0])):
        return None, None
    _, line, file = rows[count - 1]
    return files[file] or None, line or None
