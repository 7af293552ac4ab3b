"""Shares of the samples, by where they fell or by whose they were. Events are never added up."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from perfmapd.errors import UsageError
from perfmapd.native.stacker import TOTAL
from perfmapd.numbered import Numbered
from perfmapd.query.cgroups import unit_of
from perfmapd.query.context import Context, Row
from perfmapd.query.selection import Selection
from perfmapd.query.stacks import Detail, Frame, Stacks, Thread, wants_data
from perfmapd.query.status import lost_share

_Key = tuple[Any, ...]
_NONE = -1  # for a node that is in no row


def _innermost(frame: Frame) -> _Key:
    symbol, file, line = frame.places[0] if frame.places else (None, None, None)
    return symbol or frame.symbol, frame.path, file, line


# The fields that tell rows apart, and their values.
_BY_FRAME: dict[str, tuple[tuple[str, ...], Callable[[Frame], _Key]]] = {
    "function": (("symbol", "path"), lambda frame: frame[:2]),
    "binary": (("path",), lambda frame: (frame.path,)),
    "file": (("path", "file"), lambda frame: _innermost(frame)[1:3]),
    "line": (("symbol", "path", "file", "line"), _innermost),
}
_BY_THREAD: dict[str, tuple[tuple[str, ...], Callable[[Thread], _Key]]] = {
    "process": (("pid", "comm"), lambda thread: (thread.pid, thread.process)),
    "thread": (("pid", "tid", "comm"), lambda thread: thread[1:4]),
    "cgroup": (("cgroup",), lambda thread: (thread.cgroup,)),
    "unit": (("unit",), lambda thread: (unit_of(thread.cgroup),)),
}


@dataclass(slots=True)
class _Share:
    self_count: int = 0
    self_period: int = 0
    total_count: int = 0
    total_period: int = 0
    backdated: int = 0


class _Sums:
    """Of one event, by node or by thread."""

    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()
        self.periods: Counter[int] = Counter()
        self.unnamed_period = 0
        self.backdated: Counter[int] = Counter()


def report(
    context: Context,
    selection: Selection,
    by: str | None = None,
    callers: str | None = None,
    callees: str | None = None,
) -> Iterator[Row]:
    _check(by := by or "function", callers, callees)
    detail = Detail(lines=by in ("file", "line"), backdating=True)
    stacks = Stacks(context, detail._replace(depth=1) if by in _BY_THREAD else detail)
    events: dict[str, _Sums] = defaultdict(_Sums)
    for part in selection.parts(context):
        for _ in stacks.rounds(part, wants_data(context, part)):
            _add_round(stacks, events, by in _BY_THREAD)
    context.notes += stacks.adviser.advice()
    sought = callers or callees
    if sought and events and not any(frame.symbol == sought for frame in stacks.frames):
        context.notes.append(f"no stack has {sought}. Give a whole name, as `report` prints it")
    lost = lost_share(context)
    for event, sums in sorted(events.items()):
        if by in _BY_THREAD:
            fields, shares = _BY_THREAD[by][0], _by_thread(stacks, sums, _BY_THREAD[by][1])
        else:
            fields, key_of = _BY_FRAME[by]
            shares = _by_frame(stacks, sums, key_of, callers, callees)
        whole = sums.periods.total() or 1
        common = {"event": event, "event_samples": sums.counts.total()}
        common |= {"unnamed_share": sums.unnamed_period / whole, "lost_share": lost}
        for key, share in sorted(shares.items(), key=_rank):
            names = {"symbol": None, "path": None} | dict(zip(fields, key, strict=True))
            yield names | _figures(share, whole) | common


def _check(by: str, callers: str | None, callees: str | None) -> None:
    if by not in _BY_FRAME | _BY_THREAD:
        choices = ", ".join([*_BY_FRAME, *_BY_THREAD])
        raise UsageError(f"a report cannot be by {by}.\nChoose from: {choices}.")
    if callers is not None and callees is not None:
        raise UsageError("--callers and --callees exclude each other.\nKeep one.")
    if "" in (callers, callees):
        raise UsageError("the function's name is empty.\nGive it as `report` prints it.")
    if (callers or callees) and by in _BY_THREAD:
        raise UsageError(f"a {by} has no callers or callees.\nLeave out --by.")


def _add_round(stacks: Stacks, events: dict[str, _Sums], is_by_thread: bool) -> None:
    labels, frames = memoryview(stacks.stacker.nodes()).cast("I")[1::2], stacks.frames
    sums_of = [events[thread.event] for thread in stacks.threads]
    for thread, node, count, period in TOTAL.iter_unpack(stacks.stacker.totals()):
        sums, key, leaf = (
            sums_of[thread],
            thread if is_by_thread else node,
            frames[labels[node - 1]],
        )
        sums.counts[key] += count
        sums.periods[key] += period
        if not leaf.symbol:
            sums.unnamed_period += period
        elif leaf.is_backdated:
            sums.backdated[key] += count


def _by_thread(stacks: Stacks, sums: _Sums, key_of: Callable[[Thread], _Key]) -> dict[_Key, _Share]:
    shares: dict[_Key, _Share] = defaultdict(_Share)
    for thread, count in sums.counts.items():
        share = shares[key_of(stacks.threads[thread])]
        share.total_count = share.self_count = share.self_count + count
        share.total_period = share.self_period = share.self_period + sums.periods[thread]
        share.backdated += sums.backdated[thread]
    return shares


def _by_frame(
    stacks: Stacks,
    sums: _Sums,
    key_of: Callable[[Frame], _Key],
    callers: str | None,
    callees: str | None,
) -> dict[_Key, _Share]:
    nodes = array("I", bytes(8) + stacks.stacker.nodes())  # with the root
    parents, labels = nodes[::2], nodes[1::2]
    keys: Numbered[_Key] = Numbered()
    row_of = [keys[key_of(frame)] for frame in stacks.frames]
    is_sought = [frame.symbol == (callers or callees) for frame in stacks.frames]
    edges = zip(parents, labels, strict=True)
    if callers:
        rows = [row_of[labels[up]] if up and is_sought[label] else _NONE for up, label in edges]
    elif callees:
        rows = [row_of[label] if up and is_sought[labels[up]] else _NONE for up, label in edges]
    else:
        rows = [row_of[label] for label in labels]
    shares = [_Share() for _ in keys]
    for node, count in sums.counts.items():
        if rows[node] != _NONE:
            share = shares[rows[node]]
            share.self_count += count
            share.self_period += sums.periods[node]
            share.backdated += sums.backdated[node]
    _add_totals(parents, rows, sums, shares)
    return {key: share for key, share in zip(keys, shares, strict=True) if share.total_count}


def _add_totals(parents: Sequence[int], rows: list[int], sums: _Sums, shares: list[_Share]) -> None:
    """Recursion counts once: a row gets what is under its outermost nodes."""
    counts, periods = [0] * len(parents), [0] * len(parents)
    for node, count in sums.counts.items():
        counts[node], periods[node] = count, sums.periods[node]
    first_child, next_sibling = [0] * len(parents), [0] * len(parents)
    for node in range(len(parents) - 1, 0, -1):  # a parent's number is the lower
        counts[parent := parents[node]] += counts[node]
        periods[parent] += periods[node]
        first_child[parent], next_sibling[node] = node, first_child[parent]
    outermost = [0] * len(shares)  # by row, on the way from the root to the present node
    node = first_child[0]
    while node:
        if (row := rows[node]) != _NONE and not outermost[row]:
            outermost[row] = node
            shares[row].total_count += counts[node]
            shares[row].total_period += periods[node]
        following = first_child[node]
        while node and not following:
            if outermost[rows[node]] == node:
                outermost[rows[node]] = 0
            following, node = next_sibling[node], parents[node]
        node = following


def _rank(item: tuple[_Key, _Share]) -> tuple[int, int, str]:
    return -item[1].self_period, -item[1].total_period, str(item[0])


def _figures(share: _Share, whole: int) -> Row:
    return {
        "self": share.self_count,
        "total": share.total_count,
        "self_share": share.self_period / whole,
        "total_share": share.total_period / whole,
        "backdated": share.backdated,
    }
