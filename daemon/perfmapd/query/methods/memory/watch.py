"""Answers `watch`: changes to address spaces, as the recorder stores them."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from perfmapd.model.mapping import FOREVER
from perfmapd.query.access import Access, not_recorded
from perfmapd.query.context import Context
from perfmapd.query.methods.memory.history import concerns, row_of, visible_mm_bindings
from perfmapd.query.rows.maps import ChangeRow
from perfmapd.store.maps.history import ChangeBatch
from perfmapd.store.recording import Recording
from perfmapd.store.segment import Segment

_POLL_SECONDS = 0.1
_MAX_ROWS = 10_000  # are put in order at a time


class _Position(NamedTuple):
    segment: int
    batch: int


def watch(
    context: Context, visible_until_ns: Callable[[], int | None], pids: list[int] | None = None
) -> Iterator[list[ChangeRow]]:
    """Yields batches of changes from now until the recording, or each of the processes, has ended.

    A batch is empty while it waits. `visible_until_ns` gives the time up to which it is known what
    the viewer may see, or None once the recording has ended.
    """
    for pid in pids or ():
        if not any(visible_mm_bindings(context, context.latest, pid)):
            raise not_recorded(context, pid)
    position = _Position(context.latest.number, context.latest.history.latest_batch())
    context.latest.close()  # an open reader keeps the index's log from being emptied
    return _follow(context, position, visible_until_ns, set(pids or ()))


def _follow(
    context: Context,
    position: _Position,
    visible_until_ns: Callable[[], int | None],
    pids: set[int],
) -> Iterator[list[ChangeRow]]:
    while True:
        until_ns = visible_until_ns()
        with Recording(context.recording.directory) as recording:
            present = replace(context, recording=recording)
            rows, new_position, have_ended = _read(present, position, until_ns or FOREVER, pids)
        yield rows
        if new_position == position:
            if until_ns is None or have_ended:
                return
            time.sleep(_POLL_SECONDS)
        position = new_position


def _read(
    context: Context, position: _Position, until_ns: int, pids: set[int]
) -> tuple[list[ChangeRow], _Position, bool]:
    """Reads new changes.

    It also gives the position that it got to, and whether all the pids have ended.
    """
    # The newest is opened first, so any other is complete.
    newest_first = context.recording.newest_first()
    if not (segments := list(takewhile(lambda s: s.number >= position.segment, newest_first))):
        return [], position, False
    segment = segments[-1]
    rows: list[ChangeRow] = []
    last = position.batch if segment.number == position.segment else 0
    batches = segment.history.batches_after(last)
    if not batches and len(segments) > 1:
        return [], _Position(segments[-2].number, 0), False
    access = Access(context, segment)
    for batch in batches:
        if len(rows) >= _MAX_ROWS or batch.last_ns > until_ns:
            have_ended = False
            break
        rows += _rows(segment, access, batch, pids)
        last = batch.id
    else:
        have_ended = bool(pids) and all(p.ended_ns for pid in pids for p in segment.processes(pid))
    rows.sort(key=lambda row: row["time_ns"])
    return rows, _Position(segment.number, last), have_ended


def _rows(segment: Segment, access: Access, batch: ChangeBatch, pids: set[int]) -> list[ChangeRow]:
    wanted = [
        (pid, mm_binding, first_ns, last_ns)
        for pid, mm_binding in segment.mm_users(batch.space, batch.first_ns, batch.last_ns)
        if not pids or pid in pids
        for first_ns, last_ns in access.parts_of(mm_binding)
    ]
    if not wanted:
        return []
    return [
        row_of(change, pid, segment.summary)
        for change in segment.history.changes(batch)
        for pid, mm_binding, first_ns, last_ns in wanted
        if first_ns <= change.time_ns <= last_ns and concerns(change, pid, mm_binding)
    ]
