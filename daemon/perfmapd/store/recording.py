"""Opens a recording for reading, whether or not a recorder is adding to it."""

import sqlite3
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Self

from perfmapd.errors import PerfmapdError, is_out_of_descriptors
from perfmapd.store import layout
from perfmapd.store.extent import read_extent
from perfmapd.store.jit_symbol_db import JitSymbolReader
from perfmapd.store.segment import Segment
from perfmapd.store.summary import Ending, LaterFormatError, Summary
from perfmapd.store.totals import Totals


class Recording:
    """The segments and JIT symbol tables of a state directory.

    It is for one thread. Each segment is read as it stood when it was first asked for.
    """

    def __init__(self, directory: Path, holds_lock: bool = False, remembers: bool = False) -> None:
        """See `read_summary` for `remembers`."""
        self.directory, self._remembers = directory, remembers
        self.damage: list[str] = []  # what could not be read, for the user's eyes
        self.later_formats: dict[int, int] = {}  # by number, of the segments that were left out
        self._segments: dict[int, Segment | None] = {}
        self._symbol_tables: dict[int, JitSymbolReader] = {}
        try:
            layout.check_format(directory)
            self._was_being_written = not holds_lock and self.is_being_written()
            extent = read_extent(directory)  # first, since a recorder may be starting
            self._newest = extent.newest if extent else 0
            self._numbers = layout.segment_numbers(directory)
        except (FileNotFoundError, NotADirectoryError):
            raise PerfmapdError(
                f"there is no recording in {directory}.\n"
                "Name the directory that perfmapd was given as --state-dir, or that it printed."
            ) from None
        except PermissionError:
            raise PerfmapdError(
                f"cannot read the recording in {directory}: permission denied.\n"
                "Run as the user who recorded it, or with sudo."
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for segment in filter(None, self._segments.values()):
            segment.close()
        for symbol_tables in self._symbol_tables.values():
            symbol_tables.close()

    def symbol_tables(self, run: int) -> JitSymbolReader:
        if run not in self._symbol_tables:
            path = layout.jit_symbols_path(self.directory, run)
            if not self._was_being_written and not path.exists() and self._has_jit_names(run):
                self.damage.append(f"{path} is missing, so JIT code has no names")
            self._symbol_tables[run] = JitSymbolReader(path, self.damage)
        return self._symbol_tables[run]

    def _has_jit_names(self, run: int) -> bool:
        """Says whether the run is known to have stored any JIT symbols.

        Totals count from the recording's start.
        """
        own: list[int] = []
        for summary in (segment.summary for segment in self.newest_first()):
            count = summary.totals.jit_functions
            if summary.run < run or not count:
                return bool(own) and own[0] > count
            if summary.run == run:
                own.append(count)
        return bool(own) and (run == 1 or own[0] > own[-1])

    def is_being_written(self) -> bool:
        return layout.is_locked(self.directory)

    def newest_first(self) -> Iterator[Segment]:
        return filter(None, map(self.segment, reversed(self._numbers)))

    def oldest_first(self) -> Iterator[Segment]:
        return filter(None, map(self.segment, self._numbers))

    def following(self, segment: Segment) -> Segment | None:
        """Gives the next segment of the same run."""
        later = self.segment(segment.number + 1) if segment.number < self._numbers[-1] else None
        return later if later and later.summary.run == segment.summary.run else None

    def lacks_segments_before(self, first: Segment) -> bool:
        """Says whether segments before the first readable one are absent, yet did not expire."""
        if any(number < first.number for number in self.later_formats):
            return True
        extent = read_extent(self.directory)  # now, since more may have expired meanwhile
        if not extent or extent.oldest >= first.number:
            return False
        return bool(first.summary.earlier_samples) or extent.oldest not in self._numbers

    def lacks_segments_after(self, last: Segment) -> bool:
        """Says whether segments after the last readable one are absent."""
        if any(number > last.number for number in self.later_formats):
            return True
        if self._was_being_written:
            return False
        return last.summary.ending is Ending.CONTINUED or self._newest > self._numbers[-1]

    def preceding(self, segment: Segment) -> Segment | None:
        """Gives the previous segment of the same run."""
        earlier = self.segment(segment.number - 1) if segment.number - 1 in self._numbers else None
        return earlier if earlier and earlier.summary.run == segment.summary.run else None

    def give_up_damaged_indexes(self) -> bool:
        """Checks the open indexes after a query has failed, and says whether any was damaged."""
        return sum(s.give_up_index_if_damaged() for s in self._segments.values() if s) > 0

    def segment(self, number: int) -> Segment | None:
        """Gives the segment of that number, if it can be read."""
        if number not in self._segments:
            self._segments[number] = self._open(number)
        return self._segments[number]

    def _open(self, number: int) -> Segment | None:
        folder = layout.segment_folder(self.directory, number)
        may_be_starting = number == self._numbers[-1] and self._was_being_written
        try:
            segment = Segment(folder, self.damage, may_be_starting, self._remembers)
        except LaterFormatError as error:
            self.later_formats[number] = error.format
            self.damage.append(
                f"{folder} is left out: it is of format {error.format}, and this release knows "
                f"those up to {layout.FORMAT}. Upgrade perfmapd to read it"
            )
            return None
        except (OSError, sqlite3.Error, ValueError) as error:
            if is_out_of_descriptors(error):  # which says nothing of the segment
                raise
            with suppress(OSError):
                if not may_be_starting and (folder / layout.SAMPLES).stat().st_size:
                    self.damage.append(f"{folder} cannot be read, and is left out: {error}")
            return None
        if not segment.summary.ending and not self._was_being_written:
            segment.summary = self._after_crash(segment)
        return segment

    def _after_crash(self, segment: Segment) -> Summary:
        """Completes the summary of a segment that was never ended."""
        summary = segment.whole_summary()._replace(ending=Ending.CRASHED)
        # A segment is made a moment before the drain leaves the last, which may store more by then.
        earlier = self.segment(segment.number - 1) if segment.number - 1 in self._numbers else None
        if earlier and (count := earlier.summary.totals.samples) > summary.earlier_samples:
            more = Totals(samples=count - summary.earlier_samples)
            return summary._replace(totals=summary.totals.plus(more), earlier_samples=count)
        return summary
