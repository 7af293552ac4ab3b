"""Keeps a recording within its size and age, by dropping data from its old end.

When it is full, the history of data mappings that is beyond its user's share goes first, and then
whole segments. A binary or a JIT name goes with the last segment that needs it.
"""

import math
import os
import shutil
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from perfmapd.store import database, layout
from perfmapd.store.binary_store import BinaryStore
from perfmapd.store.extent import write_oldest
from perfmapd.store.retention.expiry import Expiry
from perfmapd.store.retention.shares import JOURNALS, Forecast, forecast, over_their_share
from perfmapd.store.retention.thinning import thin
from perfmapd.store.segment import Segment
from perfmapd.store.summary import LaterFormatError, Summary, read_summary, write_summary
from perfmapd.times import SECOND
from perfmapd.workers import heartbeat

# Shares of the largest size. What is left above the first is for growth between two prunings.
_USUAL_SHARE = 7 / 8
_BINARIES_SHARE, _WITH_DEBUG_SHARE = 1 / 2, 1 / 4  # for those in use
_JIT_SYMBOLS_SHARE, _MAX_JIT_SYMBOLS_SHARE = 1 / 4, 3 / 8
_JIT_CODE_SHARE = 1 / 16  # JIT symbols keep their bytes only up to here, so that names come first
_MIN_AUTO, _MAX_AUTO = 1 << 30, 10 << 30
_FORECAST_SEGMENTS = 8


def _ask(path: Path, query: str) -> list[Any]:
    """Runs a query. A missing or damaged file gives no rows, and any other failure is raised."""
    try:
        with closing(database.read(path)) as db:
            return db.execute(query).fetchall()
    except sqlite3.Error as error:
        if path.exists() and not database.is_damage(error):
            raise
        return []


def _shares_of_stacks(folder: Path, history_bytes: Counter[int]) -> dict[int, int]:
    """Shares out a segment's map stacks among users, in proportion to their history."""
    size = 0
    with suppress(FileNotFoundError):
        size = (folder / layout.MAP_STACKS).stat().st_size
    whole = history_bytes.total() or 1
    return {uid: size * own // whole for uid, own in history_bytes.items()}


class Retention:
    """Measures a recording, and drops what is beyond its limits. For any thread."""

    def __init__(
        self, binary_store: BinaryStore, run: int, boot_id: str, on_expiry: Callable[[], None]
    ) -> None:
        self.max_size = _MAX_AUTO
        self.max_age_ns: int | None = None
        self.size = 0  # as of the last pruning
        self.forecast: Forecast | None = None  # likewise, once a segment of this run has ended
        self.deadline = math.inf  # thinning is given up at this time
        self._directory, self._binary_store = binary_store.directory, binary_store
        self._run, self._boot_id, self._on_expiry = run, boot_id, on_expiry
        self._lock = threading.Lock()
        self._sizes: dict[int, int] = {}  # of the segments, oldest first
        # By segment, of those that have ended: what can go before its samples, by whose it is.
        self._held: dict[int, Counter[int]] = {}
        self._recent: dict[int, tuple[float, int, Counter[int]]] = {}  # seconds, size and that
        self._jit_symbols_size = self._new_code_size = 0
        self._jit_binaries: set[str] = set()  # the binaries that JIT symbols name
        self._knows_earlier_needs = False
        self._is_swept = True  # of what only dropped segments needed
        self._expiry = Expiry()
        self._expired = self._directory / layout.SEGMENTS / "expired"  # while it is being removed
        shutil.rmtree(self._expired, ignore_errors=True)
        with suppress(*database.ERRORS):
            self._read_jit_symbols()
        binary_store.make_room, binary_store.segment = self._make_room, run

    def set_limits(self, max_size: int | None, max_age_ns: int | None) -> None:
        """Sets the limits. The default size is a tenth of the file system, within bounds."""
        tenth = shutil.disk_usage(self._directory).total // 10
        self.max_size = max_size or min(max(tenth, _MIN_AUTO), _MAX_AUTO)
        self.max_age_ns = max_age_ns

    @property
    def log_bytes(self) -> int:
        """How large an SQLite log may grow."""
        return min(self.max_size // 64, database.LARGEST_LOG)

    @property
    def has_room_for_names(self) -> bool:
        return self._jit_symbols_size <= self.max_size * _MAX_JIT_SYMBOLS_SHARE

    def take_room_for_code(self, size: int) -> bool:
        """Tells whether so many bytes of JIT code may be kept, and counts them if so."""
        used = self._jit_symbols_size + self._new_code_size
        if fits := used + size <= self.max_size * _JIT_CODE_SHARE:
            self._new_code_size += size
        return fits

    def has_room_for(self, segment_size: int) -> bool:
        """Tells whether the present segment would fit, if all the others were to go."""
        rest = self._binary_store.size_in_use(self._jit_binaries) + self._jit_symbols_size
        return segment_size + rest <= self.max_size * _USUAL_SHARE

    def _make_room(self, is_debug: bool) -> bool:
        limit = self.max_size * (_WITH_DEBUG_SHARE if is_debug else _BINARIES_SHARE)
        if (
            self._binary_store.size > limit
            and self._binary_store.size_in_use(self._jit_binaries) > limit
        ):
            return False
        if self._sum() > self.max_size * _USUAL_SHARE:
            with suppress(*database.ERRORS):
                self.enforce()
        return True

    def _sum(self) -> int:
        return self._binary_store.size + self._jit_symbols_size + sum(list(self._sizes.values()))

    def _measure(self) -> None:
        numbers = layout.segment_numbers(self._directory)
        final = {number: self._sizes.get(number) for number in numbers[:-3]}
        self._sizes = {n: final.get(n) or layout.size_of(self._folder(n)) for n in numbers}
        self._jit_symbols_size = layout.size_of(self._directory / layout.JIT_SYMBOLS)
        self._new_code_size, self.size = 0, self._sum()

    def _folder(self, number: int) -> Path:
        return layout.segment_folder(self._directory, number)

    def enforce(self) -> None:
        """Drops segments until the limits hold. Raises OSError or sqlite3.Error."""
        with self._lock:
            self._measure()
            self._update_forecast()
            while dropping := list(self._due()):
                if self._is_too_large and (due := self._due_for_thinning()):
                    if self._must_end():
                        return
                    self._thin(*due)
                    continue
                self._is_swept = False
                write_oldest(self._directory, min(n for n in self._sizes if n not in dropping))
                for number in dropping:
                    # A reader must find all of a segment, or none.
                    shutil.rmtree(self._expired, ignore_errors=True)
                    shutil.rmtree(self._folder(number).rename(self._expired))
                self._measure()
                self._on_expiry()
                with suppress(*database.ERRORS):  # which must not keep the segments from going
                    self._sweep()
            if not self._is_swept:
                self._sweep()

    @property
    def _is_too_large(self) -> bool:
        return self.size > self.max_size * _USUAL_SHARE

    def _must_end(self) -> bool:
        heartbeat.beat()
        return time.monotonic() > self.deadline

    def _closed(self) -> list[int]:
        # The newest has the totals, and the one before it is open until the turn is over.
        return [n for n in list(self._sizes)[:-1] if n < self._binary_store.segment]

    def _held_in(self, number: int) -> Counter[int]:
        if number not in self._held:
            held = self._held[number] = Counter()
            summary = self._summary(number)
            if summary and summary.ending and summary.format == layout.FORMAT:
                if not summary.setup.data_events:  # or else its samples need the data mappings
                    held.update(dict(summary.history_bytes))
                    held.update(_shares_of_stacks(self._folder(number), held))
                with suppress(FileNotFoundError):
                    held[JOURNALS] = (self._folder(number) / layout.JOURNAL).stat().st_size
        return self._held[number]

    def _due_for_thinning(self) -> tuple[int, set[int]] | None:
        """Finds the oldest segment in which anybody who is over their share has something."""
        self._held = {number: self._held_in(number) for number in self._closed()}
        total: Counter[int] = Counter()
        for held in self._held.values():
            total.update(held)
        over = over_their_share(total, self.max_size)
        due = ((number, over & held.keys()) for number, held in self._held.items())
        return next(((number, holders) for number, holders in due if holders), None)

    def _thin(self, number: int, holders: set[int]) -> None:
        """Drops what these have in a segment. If that fails, it stays until the segment goes."""
        folder, uids = self._folder(number), holders - {JOURNALS}
        for holder in holders:
            del self._held[number][holder]
        if not (summary := self._summary(number)):
            return
        with suppress(*database.ERRORS):
            if JOURNALS in holders:
                write_summary(folder, summary := summary._replace(is_journal_expired=True))
                (folder / layout.JOURNAL).unlink()
            if uids:
                tables = layout.jit_symbols_path(self._directory, summary.run)
                jit_pids = {pid for (pid,) in _ask(tables, "SELECT DISTINCT pid FROM listings")}
                thin(folder, uids, jit_pids, self._must_end)
                left = [held for held in summary.history_bytes if held[0] not in uids]
                thinned = sorted({*summary.thinned_uids, *uids})
                write_summary(folder, summary._replace(history_bytes=left, thinned_uids=thinned))
        self._sizes[number] = layout.size_of(folder)
        self._measure()
        self._on_expiry()

    def _update_forecast(self) -> None:
        """Works out the forecast from the latest segments, as they were when they ended."""
        closed = [number for number in self._closed()[-1:] if number >= self._run]
        if closed and closed[0] not in self._recent and (summary := self._summary(closed[0])):
            seconds = (summary.ended_ns - summary.started_ns) / SECOND
            self._recent[closed[0]] = (
                seconds,
                self._sizes[closed[0]],
                self._held_in(closed[0]).copy(),
            )
            # The first segment has much that comes only once.
            stale = (self._run, closed[0] - _FORECAST_SEGMENTS) if len(self._recent) > 1 else (0, 0)
            self._recent = {n: v for n, v in self._recent.items() if n > max(stale)}
        if self._recent:
            times, sizes, holdings = zip(*self._recent.values(), strict=True)
            room = self.max_size * _USUAL_SHARE - self._binary_store.size - self._jit_symbols_size
            held: Counter[int] = sum(holdings, Counter())
            reaches = forecast(max(sum(times), 1e-3), sum(sizes), held, room, self.max_size)
            longest = self.max_age_ns / SECOND if self.max_age_ns else math.inf
            self.forecast = Forecast._make(min(reach, longest) for reach in reaches)

    def _due(self) -> Iterator[int]:
        """Yields the segments that are too old or else, if the whole is too large, the oldest."""
        closed = self._closed()
        old = list(takewhile(self._is_too_old, closed)) if self.max_age_ns else []
        has_many_names = self._jit_symbols_size > self.max_size * _JIT_SYMBOLS_SHARE
        yield from old or closed[: int(self._is_too_large or has_many_names)]

    def _is_too_old(self, number: int) -> bool:
        if not (summary := self._summary(number)):
            return True
        end_ns = summary.ended_ns if summary.ending else summary.tracked_ns
        if summary.setup.boot_id == self._boot_id:  # then no setting of the clock can mislead
            now_ns = time.clock_gettime_ns(time.CLOCK_BOOTTIME)
            age_ns = now_ns - end_ns - summary.clock_sync_at(end_ns).slept_ns
        else:
            age_ns = time.time_ns() - summary.wall_ns(end_ns)
        return self.max_age_ns is not None and age_ns > self.max_age_ns

    def _summary(self, number: int) -> Summary | None:
        """Returns None if the segment is damaged, or is of a later format."""
        with suppress(sqlite3.Error, ValueError, LaterFormatError):
            if summary := read_summary(self._folder(number)):
                return summary
            with closing(Segment(self._folder(number), [])) as segment:
                return segment.summary
        return None

    def _sweep(self) -> None:
        oldest = min(self._sizes)
        if summary := self._summary(oldest):
            for path in (self._directory / layout.JIT_SYMBOLS).glob("*.db"):
                if path.stem.isdecimal() and int(path.stem) < summary.run:
                    database.remove(path)
            if (path := layout.jit_symbols_path(self._directory, summary.run)).exists():
                self._expire_names(path, oldest)
        self._read_jit_symbols()
        if not self._knows_earlier_needs:
            for number in (number for number in self._sizes if number < self._run):
                query = "SELECT DISTINCT file FROM images WHERE file NOTNULL"
                rows = _ask(self._folder(number) / layout.INDEX, query)
                self._binary_store.need((file for (file,) in rows), number)
            self._knows_earlier_needs = True
        self._binary_store.remove_unneeded(oldest, self._jit_binaries)
        self._is_swept = True
        self._measure()

    def _expire_names(self, path: Path, oldest: int) -> None:
        # If it fails, there are only more names than are needed, until the next time.
        with suppress(sqlite3.Error, ValueError), closing(Segment(self._folder(oldest), [])) as s:
            self._expiry.apply(path, s)

    def _read_jit_symbols(self) -> None:
        listed: set[str] = set()
        charges: Counter[int] = Counter()
        for name in os.listdir(folder := self._directory / layout.JIT_SYMBOLS):
            if name.endswith(".db"):
                listed.update(file for (file,) in _ask(folder / name, "SELECT file FROM files"))
                query = "SELECT owner, sum(bytes) FROM charges GROUP BY owner"
                charges.update(dict(_ask(folder / name, query)))
        self._jit_binaries = listed
        self._binary_store.set_charges(charges)
