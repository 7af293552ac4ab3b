"""Reads one perf map as it grows or is rewritten, and gives each line the interval it came in."""

import os
import time
import zlib
from bisect import bisect_left
from typing import NamedTuple, Self

from perfmapd.native.perf_map_watcher import SizeObservation
from perfmapd.symbols.perf_map import LONGEST_LINE, Line, parse_lines

_STRIDE = 1 << 20
_COMPARED = 8192  # at each end of what has been read

Place = tuple[int, int]  # a folder, and the number in the file's name


class Bookmark(NamedTuple):
    """A place in a file, and enough of what precedes it to tell if that has been rewritten."""

    offset: int = 0
    crc: int = 0

    @classmethod
    def at(cls, fd: int, offset: int) -> Self:
        size = min(offset, _COMPARED)
        crc = zlib.crc32(os.pread(fd, size, 0))
        return cls(offset, zlib.crc32(os.pread(fd, size, offset - size), crc))

    def holds_in(self, fd: int) -> bool:
        return self == self.at(fd, self.offset)


class Lines(NamedTuple):
    """A batch of a perf map's lines, and when they were written."""

    since_ns: int  # 0 if the lines were there before the file was watched
    seen_ns: int
    lines: list[Line]
    damaged: int


class MapFile:
    """One perf map, with the sizes that it has been seen to have."""

    def __init__(self, first: SizeObservation) -> None:
        self.first = first
        self.observations = [first]  # that have yet to be read up to
        self.fd: int | None = None  # for reading
        self.bookmark = Bookmark()
        self.is_rewritten = False
        self._torn = b""  # the line that is being written
        self._torn_ns = 0

    @property
    def place(self) -> Place:
        return self.first.folder, self.first.number

    def read_on(self, fd: int) -> list[Lines]:
        """Reads some more of what the size observations tell of."""
        self._notice_rewriting(fd)
        offset = self.bookmark.offset
        data = os.pread(fd, min(self.observations[-1].size - offset, _STRIDE), offset)
        is_cut_short = offset + len(data) < min(self.observations[-1].size, offset + _STRIDE)
        if is_cut_short or not self.bookmark.holds_in(fd):
            # It is being rewritten this moment, and later observations will say when.
            self.observations.clear()
            return []
        batches, end = [], offset + len(data)
        for observation in self.observations:
            if part := data[max(self.bookmark.offset - offset, 0) : observation.size - offset]:
                batches += self._take(part, observation)
                self.bookmark = Bookmark(self.bookmark.offset + len(part))
        self.bookmark = Bookmark.at(fd, end)
        read_count = bisect_left(self.observations, end + 1, key=lambda each: each.size)
        del self.observations[:read_count]
        return batches

    def _notice_rewriting(self, fd: int) -> None:
        observations = self.observations
        sizes = [self.bookmark.offset, *(observation.size for observation in observations)]
        if sizes == sorted(sizes) and self.bookmark.holds_in(fd):
            return
        # Truncating and writing are often seen as one, so any of the observations may be of it.
        found, last = os.fstat(fd), observations[-1]
        is_current = (found.st_size, found.st_mtime_ns) == (last.size, last.mtime_ns)
        seen_ns = last.seen_ns if is_current else time.monotonic_ns()
        self.observations = [
            last._replace(size=found.st_size, since_ns=observations[0].since_ns, seen_ns=seen_ns)
        ]
        self.is_rewritten |= self.bookmark.offset > 0
        self.bookmark, self._torn = Bookmark(), b""

    def _take(self, part: bytes, observation: SizeObservation) -> list[Lines]:
        batches = []
        if self._torn:
            rest, ending, part = part.partition(b"\n")
            self._torn = (self._torn + rest)[: LONGEST_LINE + 1]
            if not ending:
                return []
            batches.append(Lines(self._torn_ns, observation.seen_ns, *parse_lines(self._torn)))
        whole, _, torn = part.rpartition(b"\n")
        self._torn, self._torn_ns = torn.lstrip(b"\0")[: LONGEST_LINE + 1], observation.since_ns
        return [*batches, Lines(observation.since_ns, observation.seen_ns, *parse_lines(whole))]

    def take_torn(self, until_ns: int) -> Lines:
        """Takes the unfinished last line of a writer that has gone. Its name may be cut short."""
        lines, damaged = parse_lines(self._torn)
        self._torn = b""
        nameless: list[Line] = [(start, size, None) for start, size, _ in lines]
        return Lines(self._torn_ns, until_ns, nameless, max(damaged, len(lines)))

    def close(self) -> None:
        if self.fd is not None:
            os.close(self.fd)
            self.fd = None
