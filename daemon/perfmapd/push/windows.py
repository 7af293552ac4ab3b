"""Cuts a recording into windows that hold each sample once."""

from collections.abc import Iterator
from typing import NamedTuple

from perfmapd.query.rows.profiles import SegmentRow
from perfmapd.times import SECOND

SETTLING_NS = 5 * SECOND  # after which a running recorder has stored and named a sample


class Cursor(NamedTuple):
    """How far a recording has been read."""

    number: int  # of a segment
    boot_id: str  # this and the next tell it from that number in another recording
    segment_ns: int
    read_ns: int | None  # by the segment's clock. None is before its start
    is_finished: bool

    @classmethod
    def before(cls, segment: SegmentRow) -> "Cursor":
        """Gives the place just before what was selected of a segment."""
        read_ns = segment["since_ns"] - 1 if segment["since_ns"] > segment["segment_ns"] else None
        return cls(segment["number"], segment["boot_id"], segment["segment_ns"], read_ns, False)

    @classmethod
    def after(cls, segment: SegmentRow) -> "Cursor":
        """Gives the place that a segment has reached."""
        return Window(segment, None, None if segment["ended"] else segment["until_ns"]).end

    def is_of(self, segments: list[SegmentRow]) -> bool:
        """Says whether these may be of its recording, and not of one that has taken its place."""
        for segment in segments:
            if segment["number"] == self.number:
                is_same_boot = segment["boot_id"] == self.boot_id
                return is_same_boot and segment["segment_ns"] == self.segment_ns
        return self.number < segments[-1]["number"]


class Window(NamedTuple):
    """A stretch of one segment, with both its ends.

    A segment's first window has no start and its last no end, since a sample may lie a little
    outside its segment.
    """

    segment: SegmentRow
    since_ns: int | None
    until_ns: int | None

    @property
    def end(self) -> Cursor:
        return Cursor.before(self.segment)._replace(
            read_ns=self.until_ns, is_finished=self.until_ns is None
        )

    @property
    def wall_span_ns(self) -> tuple[int, int]:
        since_ns = self.segment["segment_ns"] if self.since_ns is None else self.since_ns
        until_ns = self.segment["until_ns"] if self.until_ns is None else self.until_ns
        first, *later = self.segment["eras"]
        begun = [first, *(sync for sync in later if sync["since_ns"] <= since_ns)]
        offset_ns = begun[-1]["wall_offset_ns"]
        return since_ns + offset_ns, max(until_ns, since_ns) + offset_ns


def windows(
    segments: list[SegmentRow], cursor: Cursor, length_ns: int, goal: Cursor | None
) -> Iterator[Window]:
    """Yields the windows after a cursor, as far as they have settled.

    In a segment that is still growing each has the full length, unless it ends at the `goal`.
    """
    latest = segments[-1]
    for segment in (own for own in segments if own["number"] >= cursor.number + cursor.is_finished):
        is_live = not latest["ended"] and segment["run"] == latest["run"]
        settled_ns = latest["until_ns"] - SETTLING_NS if is_live else segment["until_ns"]
        read_ns = cursor.read_ns if segment["number"] == cursor.number else None
        goal_ns = goal.read_ns if goal and goal.number == segment["number"] else None
        while True:
            since_ns = None if read_ns is None else read_ns + 1
            until_ns = (segment["segment_ns"] if read_ns is None else read_ns) + length_ns
            if goal_ns is not None and (read_ns or 0) < goal_ns < until_ns:
                until_ns = goal_ns
            is_last = segment["ended"] and until_ns >= segment["until_ns"]
            if (segment["until_ns"] if is_last else until_ns) > settled_ns:
                return
            yield Window(segment, since_ns, None if is_last else until_ns)
            if is_last:
                break
            read_ns = until_ns
