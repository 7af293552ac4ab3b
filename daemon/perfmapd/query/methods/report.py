"""Answers `report`: shares of the samples, by code or by owner. Events are never added up."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from operator import add
from typing import Any, NamedTuple

from perfmapd.errors import UsageError
from perfmapd.model.units import BYTE_EVENTS, RUNNING, WAIT_EVENTS
from perfmapd.native.shares import NO_ROW, NodeSums
from perfmapd.numbered import Numbered
from perfmapd.query.cgroups import unit_of
from perfmapd.query.context import Context
from perfmapd.query.cpu_time import Coverage, CpuTime, seconds_per_period
from perfmapd.query.methods.status import lost_share, stack_advice
from perfmapd.query.rows import EventTotals, ReportKey, ReportRow, ShareFields
from perfmapd.query.sampled_parts import sampled_parts
from perfmapd.query.selection import Part, Selection, Thread
from perfmapd.query.symbolize.frame_filter import shows_truncation
from perfmapd.query.symbolize.function_names import is_called, no_such_function
from perfmapd.query.symbolize.stacks import UNSAMPLED, Detail, Frame, Stacks, wants_data
from perfmapd.store.binary_store import content_of

_Key = tuple[Any, ...]
_NOTABLE_UNSAMPLED_SHARE = 0.01
_MAX_NAMES_SHOWN = 5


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
        lambda thread: (thread.pid, thread.process),
        lambda pid, comm: {**_NO_CODE, "pid": pid, "comm": comm},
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
) -> Iterator[ReportRow]:
    by = by or "function"
    _check(by, callers, callees)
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
    if events and (sought := callers or callees):
        context.notes += _notes_on_name(stacks, sought)
    for event, sums in sorted(events.items()):
        if by in _BY_THREAD:
            key_of_thread, name_of = _BY_THREAD[by]
            shares = _by_thread(stacks, sums, key_of_thread)
        else:
            key_of, name_of = _BY_FRAME[by]
            shares = _by_frame(stacks, sums, key_of, callers, callees)
        common = _of_event(context, event, sums, coverage)
        if common["unsampled_share"] >= _NOTABLE_UNSAMPLED_SHARE:
            context.notes.append(_unsampled_note(common["unsampled_share"]))
        rank = _rank_by_total if (callers or callees) and event in WAIT_EVENTS else _rank
        for key, share in sorted(shares.items(), key=rank):
            row: ReportRow = {**name_of(*key), **_figures(share, sums.time, coverage), **common}
            if event in BYTE_EVENTS:
                row["self_bytes"], row["total_bytes"] = share.self_period, share.total_period
            yield row


def _notes_on_name(stacks: Stacks, name: str) -> Iterator[str]:
    names = {frame.symbol or frame.label or "" for frame in stacks.frames}
    found = sorted(own for own in names if is_called(own, name))
    if not found:
        yield no_such_function(name)
    elif len(found) > 1:
        some = "; ".join(found[:_MAX_NAMES_SHOWN])
        yield f"{name} means {len(found)} functions, which are added together: {some}"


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


def _by_frame(
    stacks: Stacks,
    sums: _Sums,
    key_of: Callable[[Frame], _Key],
    callers: str | None,
    callees: str | None,
) -> dict[_Key, _Share]:
    fields = array("I", nodes := stacks.builder.nodes())
    parents, labels = fields[::2], fields[1::2]
    keys: Numbered[_Key] = Numbered()
    row_of = [keys[key_of(frame)] for frame in stacks.frames]
    name = callers or callees
    is_sought = [is_called(f.symbol or f.label, name) for f in stacks.frames] if name else []
    calls = ((labels[up - 1] if up else -1, own) for up, own in zip(parents, labels, strict=True))
    if callers:
        rows = [row_of[up] if up >= 0 and is_sought[own] else NO_ROW for up, own in calls]
    elif callees:
        rows = [row_of[own] if up >= 0 and is_sought[up] else NO_ROW for up, own in calls]
    else:
        rows = [row_of[label] for label in labels]
    figures = sums.by_node.shares(nodes, rows, len(keys))
    backdated: Counter[int] = Counter()
    if sums.backdated.total():
        for index, label in enumerate(labels):
            if stacks.frames[label].is_backdated:
                backdated[rows[index]] += sums.by_node.count_at(index + 1)
    shares = {key: _Share._make((*figures[row], backdated[row])) for key, row in keys.items()}
    return {key: share for key, share in shares.items() if share.total_count or share.total_period}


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
