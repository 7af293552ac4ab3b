"""Changes to address spaces, as the recorder stores them."""

import time
from collections.abc import Callable, Iterator
from itertools import takewhile
from pathlib import Path

from perfmapd.query.context import Context, Row
from perfmapd.query.history import concerns, row_of
from perfmapd.query.instant import not_recorded
from perfmapd.store.recording import Recording
from perfmapd.store.segment import Batch, Segment

_POLL_SECONDS = 0.1
_MOST_ROWS = 10_000  # are put in order at a time


def watch(
    context: Context, is_over: Callable[[], bool], pids: list[int] | None = None
) -> Iterator[list[Row]]:
    """From now until the recording, or each of the processes, has ended. Empty when it waits."""
    for pid in pids or ():
        if not context.latest.processes(pid):
            raise not_recorded(pid)
    place = (context.latest.number, context.latest.latest_batch())
    context.latest.close()  # an open reader keeps the index's log from being emptied
    return _follow(context.recording.directory, place, is_over, set(pids or ()))


def _follow(
    directory: Path, place: tuple[int, int], is_over: Callable[[], bool], pids: set[int]
) -> Iterator[list[Row]]:
    while True:
        is_last = is_over()
        with Recording(directory) as recording:
            rows, new_place, have_ended = _read(recording, place, pids)
        yield rows
        if new_place == place:
            if is_last or have_ended:
                return
            time.sleep(_POLL_SECONDS)
        place = new_place


def _read(
    recording: Recording, place: tuple[int, int], pids: set[int]
) -> tuple[list[Row], tuple[int, int], bool]:
    """Also gives the segment and batch that it got to, and whether all the pids have ended."""
    # The newest is opened first, so any other is complete.
    segments = list(takewhile(lambda s: s.number >= place[0], recording.newest_first()))
    if not segments:
        return [], place, False
    segment, rows = segments[-1], []
    last = place[1] if segment.number == place[0] else 0
    batches = segment.batches_after(last)
    if not batches and len(segments) > 1:
        return [], (segments[-2].number, 0), False
    for batch in batches:
        rows += _rows(segment, batch, pids)
        last = batch.id
        if len(rows) >= _MOST_ROWS:
            break
    rows.sort(key=lambda row: row["time_ns"])
    have_ended = bool(pids) and all(p.ended_ns for pid in pids for p in segment.processes(pid))
    return rows, (segment.number, last), have_ended


def _rows(segment: Segment, batch: Batch, pids: set[int]) -> list[Row]:
    tenants = segment.tenants(batch.space, batch.first_ns, batch.last_ns)
    wanted = [(pid, tenancy) for pid, tenancy in tenants if not pids or pid in pids]
    return [
        row_of(change, pid)
        for change in (segment.changes(batch) if wanted else ())
        for pid, tenancy in wanted
        if concerns(change, pid, tenancy)
    ]
