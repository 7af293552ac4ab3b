"""Answers `report`: shares of the samples, by code or by owner. Events are never added up."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from operator import add
from typing import Any, NamedTuple

from perfmapd.errors import UsageError
from perfmapd.model.units import BYTE_EVENTS, RUNNING, WAIT_EVENTS
from perfmapd.native.query.shares import NO_ROW, NodeSums
from perfmapd.numbered import Numbered
from perfmapd.query.cgroups import unit_of
from perfmapd.query.context import Context
from perfmapd.query.cpu_time import Coverage, CpuTime, seconds_per_period
from perfmapd.query.emptiness import why_empty
from perfmapd.query.functions.calls import Calls
from perfmapd.query.functions.names import choose_function, is_called
from perfmapd.query.methods.status import lost_share, stack_advice
from perfmapd.query.rows import EventTotals, ReportKey, ReportRow, ShareFields
from perfmapd.query.sampled_parts import sampled_parts
from perfmapd.query.selection import Part, Selection, Thread
from perfmapd.query.symbolize.frame_filter import shows_truncation
from perfmapd.query.symbolize.stacks import UNSAMPLED, Detail, Frame, Stacks, wants_data
from perfmapd.store.binary_store import content_of

_Key = tuple[Any, ...]
_NOTABLE_UNSAMPLED_SHARE = 0.01


def _innermost(frame: Frame) -> _Key:
    symbol, file, line = frame.places[0] if frame.places else (None, None, None)
    return symbol or frame.symbol, frame.path, file, line, frame.label, frame.copy


def _function(symbol: str | None, path: str | None, label: str | None, copy: str) -> ReportKey:
    if label:
        return {"symbol": None, "path": path, "label": label, "build": content_of(copy)}
    return {"symbol": symbol, "path": path}


_KeyFields = Callable[..., ReportKey]
_NO_CODE: ReportKey = {"symbol": None, "path": None}

# For each `by`: the key that tells rows apart, and the fields that it becomes.
_BY_FRAME: dict[str, tuple[Callable[[Frame], _Key], _KeyFields]] = {
    "function": (lambda frame: (frame.symbol, frame.path, frame.label, frame.copy), _function),
    "binary": (
        lambda frame: (frame.path,),
        lambda path: {"symbol": None, "path": path},
    ),
    "file": (
        lambda frame: _innermost(frame)[1:3],
        lambda path, file: {"symbol": None, "path": path, "file": file},
    ),
    "line": (
        _innermost,
        lambda symbol, path, file, line, label, copy: {
            **_function(symbol, path, label, copy),
            "file": file,
            "line": line,
        },
    ),
}
_BY_THREAD: dict[str, tuple[Callable[[Thread], _Key], _KeyFields]] = {
    "process": (
        lambda thread: (thread.pid, thread.process, thread.cmdline),
        lambda pid, comm, cmdline: {**_NO_CODE, "pid": pid, "comm": comm, "cmdline": cmdline},
    ),
    "comm": (
        lambda thread: (thread.comm,),
        lambda comm: {**_NO_CODE, "comm": comm},
    ),
    "thread": (
        lambda thread: (thread.pid, thread.tid, thread.comm),
        lambda pid, tid, comm: {**_NO_CODE, "pid": pid, "tid": tid, "comm": comm},
    ),
    "cgroup": (
        lambda thread: (thread.cgroup,),
        lambda cgroup: {**_NO_CODE, "cgroup": cgroup},
    ),
    "state": (
        lambda thread: (thread.state or RUNNING,),
        lambda state: {**_NO_CODE, "state": state},
    ),
    "unit": (
        lambda thread: (unit_of(thread.cgroup),),
        lambda unit: {**_NO_CODE, "unit": unit},
    ),
}


class _Share(NamedTuple):
    self_count: int = 0
    self_period: int = 0
    total_count: int = 0
    total_period: int = 0
    backdated: int = 0


class _View(NamedTuple):
    """What the rows are."""

    by: str
    sought: str | None  # the function whose calls they are
    is_of_callers: bool
    is_tree: bool


class _Sums:
    """The sums of one event. The counters are by thread."""

    def __init__(self) -> None:
        self.counts: Counter[int] = Counter()
        self.periods: Counter[int] = Counter()
        self.backdated: Counter[int] = Counter()
        self.unnamed_period = self.unsampled_period = 0
        self.time = CpuTime()
        self.by_node = NodeSums()


def report(
    context: Context,
    selection: Selection,
    by: str | None = None,
    callers: str | None = None,
    callees: str | None = None,
    inline: bool | None = None,
    unsplit: list[str] | None = None,
    tree: bool | None = None,
    partial: bool | None = None,
) -> Iterator[ReportRow]:
    by = by or "function"
    _check(by, callers, callees, bool(tree))
    detail = Detail(
        lines=by in ("file", "line"),
        backdating=True,
        kinds=selection.kinds,
        under=selection.under,
        inline=bool(inline),
        unsplit=frozenset(unsplit or ()),
    )
    stacks = Stacks(context, detail._replace(depth=1) if by in _BY_THREAD else detail)
    events: dict[str, _Sums] = defaultdict(_Sums)
    coverage = Coverage()
    for part in sampled_parts(context, selection):
        coverage.add(part)
        for _ in stacks.rounds(part, wants_data(context, part)):
            _add_round(context, part, stacks, events)
    context.notes += stacks.notes()
    if by in _BY_FRAME and shows_truncation(selection.kinds) and selection.event not in BYTE_EVENTS:
        context.notes += stack_advice(context)
    if not events:
        context.notes += why_empty(context, selection, is_of_samples=True)
        return
    sought = callers or callees
    if sought and not (sought := _choose(context, stacks, events, sought, bool(partial))):
        return
    view = _View(by, sought, callers is not None, bool(tree))
    for event, sums in sorted(events.items()):
        common = _of_event(context, event, sums, coverage)
        if common["unsampled_share"] >= _NOTABLE_UNSAMPLED_SHARE:
            context.notes.append(_unsampled_note(common["unsampled_share"]))
        for key, share in _ranked(context, stacks, sums, view, event):
            row: ReportRow = {**key, **_figures(share, sums.time, coverage), **common}
            if event in BYTE_EVENTS:
                row["self_bytes"], row["total_bytes"] = share.self_period, share.total_period
            yield row


def _choose(
    context: Context, stacks: Stacks, events: dict[str, _Sums], name: str, takes_part: bool
) -> str | None:
    names: Numbered[str] = Numbered()
    row_of = [names[frame.name] if frame.name else NO_ROW for frame in stacks.frames]
    weights: Counter[str] = Counter()
    for sums in events.values():
        calls = Calls(stacks.builder.nodes(), sums.by_node)
        for own, share in zip(names, calls.shares(calls.rows(row_of), len(names)), strict=True):
            weights[own] += share.total_count or bool(share.total_period)
    return choose_function(name, +weights, takes_part, context.notes)


def _ranked(
    context: Context, stacks: Stacks, sums: _Sums, view: _View, event: str
) -> list[tuple[ReportKey, _Share]]:
    """Gives one event's rows, in order."""
    if view.is_tree:
        return list(_tree(stacks, sums, view))
    if view.by in _BY_THREAD:
        key_of_thread, fields_of = _BY_THREAD[view.by]
        shares = _by_thread(stacks, sums, key_of_thread)
    else:
        fields_of, shares = _BY_FRAME[view.by][1], _by_frame(stacks, sums, view)
    if view.sought and not shares:
        context.notes.append(_note_on_no_calls(view, event))
    rank = _rank_by_total if view.sought and event in WAIT_EVENTS else _rank
    return [(fields_of(*key), share) for key, share in sorted(shares.items(), key=rank)]


def _note_on_no_calls(view: _View, event: str) -> str:
    if view.is_of_callers:
        return f"no stack of {event} has a caller of {view.sought}: it is their outermost frame"
    return f"no stack of {event} has a callee of {view.sought}: all its time is in its own code"


def _unsampled_note(share: float) -> str:
    return (
        f"{share:.1%} of the CPU time is [unsampled]. Without the probe each thread has an event "
        "of its own, which misses a thread that ends within one period, and an ordinary user's "
        "misses the kernel too. Record with sudo and the probe (see `perfmapctl doctor`), or "
        "raise --freq"
    )


def _of_event(context: Context, event: str, sums: _Sums, coverage: Coverage) -> EventTotals:
    time = sums.time
    return {
        "event": event,
        "event_samples": sums.counts.total(),
        "event_period": time.period,
        "event_seconds": time.seconds,
        "event_cores": coverage.cores(time.seconds),
        "elapsed_seconds": coverage.seconds,
        "whole_job": coverage.is_whole_job,
        "unsampled_share": time.share_of(sums.unsampled_period),
        "unsampled_seconds": time.seconds_of(sums.unsampled_period),
        "unnamed_share": time.share_of(sums.unnamed_period),
        "lost_share": lost_share(context, event),
    }


def _check(by: str, callers: str | None, callees: str | None, is_tree: bool) -> None:
    if by not in _BY_FRAME | _BY_THREAD:
        choices = ", ".join([*_BY_FRAME, *_BY_THREAD])
        raise UsageError(f"a report cannot be by {by}.\nChoose from: {choices}.")
    if callers is not None and callees is not None:
        raise UsageError("--callers and --callees exclude each other.\nKeep one.")
    if "" in (callers, callees):
        raise UsageError("the function's name is empty.\nGive it as `report` prints it.")
    if (callers or callees or is_tree) and by in _BY_THREAD:
        raise UsageError(f"a {by} has no callers or callees.\nLeave out --by.")


def _add_round(context: Context, part: Part, stacks: Stacks, events: dict[str, _Sums]) -> None:
    periods: Counter[str] = Counter()
    for thread, label, count, period in stacks.builder.leaves():
        event = stacks.threads[thread].event
        periods[event] += period
        sums, leaf = events[event], stacks.frames[label]
        sums.counts[thread] += count
        sums.periods[thread] += period
        sums.backdated[thread] += count * leaf.is_backdated
        sums.unnamed_period += 0 if leaf.symbol else period
        sums.unsampled_period += period if leaf is UNSAMPLED else 0
    nodes, totals = stacks.builder.nodes(), stacks.builder.totals()
    for event, period in periods.items():
        events[event].time.add(period, seconds_per_period(context, part.segment.summary, event))
        events[event].by_node.add(nodes, totals, (t.event == event for t in stacks.threads))


def _by_thread(stacks: Stacks, sums: _Sums, key_of: Callable[[Thread], _Key]) -> dict[_Key, _Share]:
    shares: dict[_Key, _Share] = defaultdict(_Share)
    for thread, count in sums.counts.items():
        key, own = key_of(stacks.threads[thread]), (count, sums.periods[thread])
        shares[key] = _Share(*map(add, shares[key], (*own, *own, sums.backdated[thread])))
    return shares


def _by_frame(stacks: Stacks, sums: _Sums, view: _View) -> dict[_Key, _Share]:
    calls = Calls(stacks.builder.nodes(), sums.by_node)
    keys, row_of = _rows_of_frames(stacks, view)
    if (is_sought := _sought_frames(stacks, view)) is None:
        rows = calls.rows(row_of)
    elif view.is_of_callers:
        rows = calls.rows_of_callers(row_of, is_sought)
    else:
        rows = calls.rows_of_callees(row_of, is_sought)
    figures = calls.shares(rows, len(keys))
    backdated: Counter[int] = Counter()
    if sums.backdated.total():
        for index, label in enumerate(calls.labels):
            if stacks.frames[label].is_backdated:
                backdated[rows[index]] += sums.by_node.count_at(index + 1)
    shares = {key: _Share(*figures[row], backdated[row]) for row, key in enumerate(keys)}
    return {key: share for key, share in shares.items() if share.total_count or share.total_period}


def _tree(stacks: Stacks, sums: _Sums, view: _View) -> Iterator[tuple[ReportKey, _Share]]:
    calls, fields_of = Calls(stacks.builder.nodes(), sums.by_node), _BY_FRAME[view.by][1]
    keys, row_of = _rows_of_frames(stacks, view)
    for depth, row, share in calls.tree(row_of, _sought_frames(stacks, view), view.is_of_callers):
        yield {**fields_of(*keys[row]), "depth": depth}, _Share(*share)


def _rows_of_frames(stacks: Stacks, view: _View) -> tuple[list[_Key], list[int]]:
    """Gives the key of each row, and the row of each frame."""
    keys: Numbered[_Key] = Numbered()
    key_of = _BY_FRAME[view.by][0]
    return keys.items_in_order, [keys[key_of(frame)] for frame in stacks.frames]


def _sought_frames(stacks: Stacks, view: _View) -> list[bool] | None:
    return [is_called(frame.name, view.sought) for frame in stacks.frames] if view.sought else None


def _rank(item: tuple[_Key, _Share]) -> tuple[int, int, str]:
    key, share = item
    return -share.self_period, -share.total_period, str(key)


def _rank_by_total(item: tuple[_Key, _Share]) -> tuple[int, int, str]:
    """A thread waits deep in the kernel, so no caller's own time says anything."""
    key, share = item
    return -share.total_period, -share.self_period, str(key)


def _figures(share: _Share, time: CpuTime, coverage: Coverage) -> ShareFields:
    self_seconds, total_seconds = map(time.seconds_of, (share.self_period, share.total_period))
    return {
        "self": share.self_count,
        "total": share.total_count,
        "self_share": time.share_of(share.self_period),
        "total_share": time.share_of(share.total_period),
        "self_seconds": self_seconds,
        "total_seconds": total_seconds,
        "self_cores": coverage.cores(self_seconds),
        "total_cores": coverage.cores(total_seconds),
        "backdated": share.backdated,
    }
