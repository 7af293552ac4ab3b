"""Follows a recording, and has each window sent."""

import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from typing import cast

from perfmapd.errors import PerfmapdError, UsageError
from perfmapd.model.units import BYTE_EVENTS, LIVE_BYTES, OFF_CPU
from perfmapd.push.batch import Batch
from perfmapd.push.outbox import Outbox
from perfmapd.push.plan import Plan, PushRow
from perfmapd.push.reading import CPU, Reader
from perfmapd.push.sender import Sender, pause_after
from perfmapd.push.windows import SETTLING_NS, Cursor, Window, windows
from perfmapd.query.rows.profiles import SEGMENTS, SegmentRow
from perfmapd.sources import Backend
from perfmapd.times import SECOND

_MAX_NOTES = 200


def _kind_of(event: str) -> str:
    return "memory" if event in BYTE_EVENTS else "waiting" if event == OFF_CPU else "cpu"


def _cause_of(error: PerfmapdError) -> str:
    return str(error).partition("\n")[0]


def _has_reached(cursor: Cursor, goal: Cursor) -> bool:
    if cursor.number != goal.number or cursor.is_finished:
        return cursor.number >= goal.number
    return not goal.is_finished and (cursor.read_ns or 0) >= (goal.read_ns or 0)


class Pusher:
    """Runs rounds, each of which sends all that has settled."""

    def __init__(
        self,
        plan: Plan,
        open_source: Callable[[], Backend],
        reader: Reader,
        outbox: Outbox,
        sender: Sender,
        say: Callable[[str], None],
    ) -> None:
        self._plan, self._open_source, self._reader = plan, open_source, reader
        self._outbox, self._sender, self._say = outbox, sender, say
        self._goal: Cursor | None = None  # for `is_once`: the end of the recording as it began
        self._said: set[str] = set()
        self._tally: Counter[str] = Counter()
        self._until_wall_ns: int | None = None

    def run(self) -> Iterator[PushRow]:
        """Yields a row for each round that has sent something or, if it runs once, for them all."""
        while True:
            is_done, seconds = self._round_with_retries()
            if is_done or (self._tally and not self._plan.is_once):
                counts = {name: self._tally[name] for name in PushRow.__annotations__}
                yield cast(PushRow, counts | {"until_wall_ns": self._until_wall_ns})
                self._tally.clear()
            if is_done:
                return
            time.sleep(seconds)

    def _round_with_retries(self) -> tuple[bool, float]:
        tries = 0
        while True:
            try:
                return self._round()
            except PerfmapdError as error:
                if self._plan.is_once or isinstance(error, UsageError):
                    raise
                seconds = pause_after(tries := tries + 1)
                self._say(f"{_cause_of(error)} Trying again in {seconds:.0f} s")
                time.sleep(seconds)

    def _round(self) -> tuple[bool, float]:
        """Sends all that has settled. Gives whether it is done, and the seconds until the next."""
        self._sender.empty(self._outbox, self._tally)
        self._reader.pods.look()
        segments = self._segments()
        latest, cursor = segments[-1], self._cursor(segments)
        if self._plan.is_once and not self._goal:
            self._goal = Cursor.after(latest)
        for window in windows(segments, cursor, self._plan.interval_ns, self._goal):
            if self._goal and _has_reached(cursor, self._goal):
                break
            self._push(window, cursor)
            cursor = window.end
        if self._goal:
            return _has_reached(cursor, self._goal), 1.0
        is_within = cursor.number == latest["number"] and cursor.read_ns is not None
        read_ns = (cursor.read_ns or 0) if is_within else latest["segment_ns"]
        due_ns = read_ns + self._plan.interval_ns + SETTLING_NS - latest["until_ns"]
        return False, max((self._plan.interval_ns if latest["ended"] else due_ns) / SECOND, 0.2)

    def _segments(self, since: str | None = None) -> list[SegmentRow]:
        with closing(self._open_source()) as source:
            return list(source.rows(SEGMENTS, {"since": since}))

    def _cursor(self, segments: list[SegmentRow]) -> Cursor:
        if not (cursor := self._outbox.cursor()):
            chosen = self._segments(self._plan.since)
            cursor = Cursor.before(chosen[0]) if chosen else Cursor.after(segments[-1])
            self._outbox.advance(cursor, [])
        elif not cursor.is_of(segments):
            self._say("the cursor is of another recording, so this one is pushed from its start")
            self._outbox.advance(cursor := Cursor.before(segments[0]), [])
        return cursor

    def _push(self, window: Window, cursor: Cursor) -> None:
        batches = [part for b in self._read(window) for part in self._sender.format.divide(b)]
        self._outbox.advance(window.end, batches)
        if missed := max(window.segment["number"] - cursor.number - cursor.is_finished, 0):
            self._tally["expired_segments"] += missed
            self._say(f"segments that had gone before they could be pushed: {missed}")
        self._sender.empty(self._outbox, self._tally)
        self._until_wall_ns = window.wall_span_ns[1]

    def _read(self, window: Window) -> Iterator[Batch]:
        """Yields a batch for each of a window's events that is wanted.

        Only one event counts as CPU time, or a backend would add the same time up twice.
        """
        has_cpu = False
        for event in window.segment["events"]:
            # What is still mapped takes every process's map to work out, so it is read seldom.
            is_due = event != LIVE_BYTES or window.end.is_finished or window.end == self._goal
            if is_due and (kind := _kind_of(event)) in self._plan.kinds:
                batch = self._read_event(window, event, is_cpu=kind == "cpu" and not has_cpu)
                if batch:
                    has_cpu |= batch.measure == CPU
                    yield batch

    def _read_event(self, window: Window, event: str, is_cpu: bool) -> Batch | None:
        """Reads one event of a window.

        It gives None if that fails twice though the recorder is there, so that the rest go on.
        """
        for _ in range(2):
            try:
                with closing(self._open_source()) as source:
                    batch = self._reader.read(source, window, event, is_cpu)
                    self._pass_on(source.notes() if batch.stacks else [], batch.measure.type)
                    return batch
            except PerfmapdError as error:
                cause = _cause_of(error)
                self._segments()  # which raises if the recorder has gone
        self._tally["unread_profiles"] += 1
        self._say(f"one window of {event} is left out: {cause}")
        return None

    def _pass_on(self, notes: list[str], profile_type: str) -> None:
        """Says each note once, whatever its figures are the next time."""
        for note in notes:
            gist = re.sub(r"\d+", "", note)
            if gist not in self._said and len(self._said) < _MAX_NOTES:
                self._said.add(gist)
                self._say(f"{profile_type}: {note}")
