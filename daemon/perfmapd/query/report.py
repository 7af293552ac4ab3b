"""Shares of the samples, by where they fell or by whose they were. Events are never added up."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from operator import add
from typing import Any, NamedTuple

from perfmapd.errors import UsageError
from perfmapd.native.shares import NO_ROW, NodeSums
from perfmapd.numbered import Numbered
from perfmapd.query.cgroups import unit_of
from perfmapd.query.context import Context, Row
from perfmapd.query.selection import Selection
from perfmapd.query.stacks import Detail, Frame, Stacks, Thread, wants_data
from perfmapd.query.status import lost_share, stack_advice

_Key = tuple[Any, ...]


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


class _Share(NamedTuple):
    self_count: int = 0
    self_period: int = 0
    total_count: int = 0
    total_period: int = 0
    backdated: int = 0


class _Sums:
    """Of one event. The counters are by thread."""

    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()
        self.periods: Counter[int] = Counter()
        self.backdated: Counter[int] = Counter()
        self.unnamed_period = 0
        self.by_node = NodeSums()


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
            _add_round(stacks, events)
    context.notes += stacks.adviser.advice()
    context.notes += stack_advice(context) if by in _BY_FRAME else ()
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


def _add_round(stacks: Stacks, events: dict[str, _Sums]) -> None:
    met = set()
    for thread, label, count, period in stacks.stacker.leaves():
        met.add(event := stacks.threads[thread].event)
        sums, leaf = events[event], stacks.frames[label]
        sums.counts[thread] += count
        sums.periods[thread] += period
        sums.backdated[thread] += count * leaf.is_backdated
        sums.unnamed_period += 0 if leaf.symbol else period
    nodes, totals = stacks.stacker.nodes(), stacks.stacker.totals()
    for event in met:
        events[event].by_node.add(nodes, totals, (t.event == event for t in stacks.threads))


def _by_thread(stacks: Stacks, sums: _Sums, key_of: Callable[[Thread], _Key]) -> dict[_Key, _Share]:
    shares: dict[_Key, _Share] = defaultdict(_Share)
    for thread, count in sums.counts.items():
        key, own = key_of(stacks.threads[thread]), (count, sums.periods[thread])
        shares[key] = _Share(*map(add, shares[key], (*own, *own, sums.backdated[thread])))
    return shares


def _by_frame(
    stacks: Stacks,
    sums: _Sums,
    key_of: Callable[[Frame], _Key],
    callers: str | None,
    callees: str | None,
) -> dict[_Key, _Share]:
    fields = array("I", nodes := stacks.stacker.nodes())
    parents, labels = fields[::2], fields[1::2]
    keys: Numbered[_Key] = Numbered()
    row_of = [keys[key_of(frame)] for frame in stacks.frames]
    is_sought = [frame.symbol == (callers or callees) for frame in stacks.frames]
    calls = ((labels[up - 1] if up else -1, own) for up, own in zip(parents, labels, strict=True))
    if callers:
        rows = [row_of[up] if up >= 0 and is_sought[own] else NO_ROW for up, own in calls]
    elif callees:
        rows = [row_of[own] if up >= 0 and is_sought[up] else NO_ROW for up, own in calls]
    else:
        rows = [row_of[label] for label in labels]
    figures = sums.by_node.shares(nodes, rows, len(keys))
    backdated: Counter[int] = Counter()
    for index, label in enumerate(labels if sums.backdated.total() else ()):
        if stacks.frames[label].is_backdated:
            backdated[rows[index]] += sums.by_node.count_at(index + 1)
    shares = {key: _Share._make((*figures[row], backdated[row])) for key, row in keys.items()}
    return {key: share for key, share in shares.items() if share.total_count}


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
