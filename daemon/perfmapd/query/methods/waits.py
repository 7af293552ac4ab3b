"""Answers `waits`: the longest, each with its stack and the thread that ended it."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from perfmapd.errors import UsageError
from perfmapd.model.units import OFF_CPU
from perfmapd.native.samples import WAIT_BEGAN_EARLIER, WAIT_GOES_ON, WAIT_STATE, Sample
from perfmapd.query.access import KernelAccess
from perfmapd.query.context import Context
from perfmapd.query.functions.names import has_function
from perfmapd.query.rows.samples import WaitRow
from perfmapd.query.selection import Selection
from perfmapd.query.symbolize.naming import Namer
from perfmapd.query.waits.parts import WaitPart, state_of, wait_parts
from perfmapd.query.waits.wakers import Wakers

_USUAL_COUNT, _BATCH = 10, 500


class _Wait(NamedTuple):
    """A wait, with its pieces joined."""

    part: WaitPart  # of its last piece
    last: Sample
    since_ns: int
    began_earlier: bool

    @property
    def length_ns(self) -> int:
        return self.last.time_ns - self.since_ns


_Unfinished = dict[tuple[int, ...], _Wait]  # by run, pid, tid, state and the time it has reached


def waits(
    context: Context, selection: Selection, top: int | None = None, lines: bool | None = None
) -> Iterator[WaitRow]:
    count = _USUAL_COUNT if top is None else top
    if count < 1:
        raise UsageError(f"there cannot be {count} longest waits.\nAsk for 1 or more.")
    selection = replace(selection, event=OFF_CPU)
    longest: list[WaitRow] = []

    def rank(part: WaitPart, found: list[_Wait]) -> None:
        longest.extend(_longest_rows(context, selection, part, found, count, bool(lines)))
        longest.sort(key=lambda row: (-row["duration_ns"], row["since_ns"]))
        del longest[count:]

    unfinished: _Unfinished = {}
    for part in wait_parts(context, selection, hides_idle=True):
        min_ns = longest[-1]["duration_ns"] if len(longest) == count else 0
        rank(part, list(_finished(part, unfinished, min_ns)))
    by_segment = sorted(unfinished.values(), key=lambda wait: wait.part.segment.number)
    for part, group in groupby(by_segment, lambda wait: wait.part):
        rank(part, list(group))
        part.segment.close()
    yield from longest


def _finished(part: WaitPart, unfinished: _Unfinished, min_ns: int) -> Iterator[_Wait]:
    """Yields the selected waits that end in a part, and keeps those that go on."""
    run = part.segment.summary.run
    for piece in (found for block in part.wait_blocks() for found in block.long_waits(min_ns)):
        if not part.takes(piece.pid, piece.tid, piece.event, piece.time_ns)[0]:
            continue
        since_ns = piece.time_ns - piece.period
        thread = run, piece.pid, piece.tid, piece.event & WAIT_STATE
        wait = _Wait(part, piece, since_ns, bool(piece.event & WAIT_BEGAN_EARLIER))
        if before := unfinished.pop((*thread, since_ns), None):
            wait = before._replace(part=part, last=piece)
        if piece.event & WAIT_GOES_ON:
            unfinished[*thread, piece.time_ns] = wait
        else:
            yield wait


def _longest_rows(
    context: Context,
    selection: Selection,
    part: WaitPart,
    found: list[_Wait],
    count: int,
    lines: bool,
) -> Iterator[WaitRow]:
    """Names waits, longest first, until enough of them are under the function that is sought."""
    namer = Namer(context, part.segment, lines, with_runtime_lines=True)
    found.sort(key=lambda wait: -wait.length_ns)
    chosen = []
    under = selection.under
    step = _BATCH if under else count
    for at in range(0, len(found), step):
        named = []
        for wait in found[at : at + step]:
            process = part.processes.at(wait.last.pid, wait.last.time_ns)
            named.append((wait, process, namer.stack(wait.last, process)))
        namer.resolve_pending()
        chosen += [(wait, p, stack) for wait, p, stack in named if has_function(stack, under)]
        if len(chosen) >= count:
            break
    del chosen[count:]

    times = {wait.last.time_ns for wait, _, _ in chosen}
    wakers = Wakers(part, namer, KernelAccess(context.viewer), selection.kinds, lines, times)
    for wait, _, _ in chosen:
        wakers.note(wait.last)
    namer.resolve_pending()
    for wait, process, stack in chosen:
        last = wait.last
        yield {
            "pid": last.pid,
            "tid": last.tid,
            "comm": process.comm(last.tid, last.time_ns) if process else None,
            "state": state_of(last.event),
            "since_ns": wait.since_ns,
            "since_wall_ns": part.segment.summary.wall_ns(wait.since_ns),
            "duration_ns": wait.length_ns,
            "began_earlier": wait.began_earlier,
            "goes_on": bool(last.event & WAIT_GOES_ON),
            "stack": wakers.rows_of(last, stack),
            **wakers.ending(last),
        }
