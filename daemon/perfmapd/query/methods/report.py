"""Answers `report`: shares of the samples, by code or by owner. Events are never added up."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from perfmapd.errors import UsageError
from perfmapd.model.units import BYTE_EVENTS, WAIT_EVENTS
from perfmapd.native.query.shares import NO_ROW
from perfmapd.numbered import Numbered
from perfmapd.query.context import Context
from perfmapd.query.cpu_time import Coverage, CpuTime
from perfmapd.query.emptiness import why_empty
from perfmapd.query.functions.calls import Calls
from perfmapd.query.functions.names import choose_function, refuse_empty
from perfmapd.query.reporting.keys import BY_FRAME, BY_THREAD, Key
from perfmapd.query.reporting.losses import lost_share, stack_advice
from perfmapd.query.reporting.shares import (
    EventSums,
    RowShare,
    View,
    add_round,
    by_frame,
    by_thread,
    tree_rows,
)
from perfmapd.query.rows.reports import EventTotals, ReportKey, ReportRow, ShareFields
from perfmapd.query.sampled_parts import sampled_parts
from perfmapd.query.selection import Selection
from perfmapd.query.symbolize.frame_filter import shows_truncation
from perfmapd.query.symbolize.stacks import Stacks, wants_data
from perfmapd.query.symbolize.tree_frames import Detail

_NOTABLE_UNSAMPLED_SHARE = 0.01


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
    stacks = Stacks(context, detail._replace(depth=1) if by in BY_THREAD else detail)
    events: dict[str, EventSums] = defaultdict(EventSums)
    coverage = Coverage()
    for part in sampled_parts(context, selection):
        coverage.add(part)
        for _ in stacks.rounds(part, wants_data(context, part)):
            add_round(context, part, stacks, events)
    context.notes += stacks.notes()
    if by in BY_FRAME and shows_truncation(selection.kinds) and selection.event not in BYTE_EVENTS:
        context.notes += stack_advice(context, stacks, events.values())
    if not events:
        context.notes += why_empty(context, selection, is_of_samples=True)
        return
    sought = callers or callees
    if sought and not (sought := _choose(context, stacks, events, sought, bool(partial))):
        return
    view = View(by, sought, callers is not None, bool(tree))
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
    context: Context, stacks: Stacks, events: dict[str, EventSums], name: str, takes_part: bool
) -> str | None:
    """Finds the function that the user means, among those that were sampled."""
    names: Numbered[str] = Numbered()
    row_of = [names[frame.name] if frame.name else NO_ROW for frame in stacks.frames]
    weights: Counter[str] = Counter()
    for sums in events.values():
        calls = Calls(stacks.builder.nodes(), sums.by_node)
        for own, share in zip(names, calls.shares(calls.rows(row_of), len(names)), strict=True):
            weights[own] += share.total_count or bool(share.total_period)
    return choose_function(name, +weights, takes_part, context.notes)


def _ranked(
    context: Context, stacks: Stacks, sums: EventSums, view: View, event: str
) -> list[tuple[ReportKey, RowShare]]:
    """Gives one event's rows, in order."""
    if view.is_tree:
        return list(tree_rows(stacks, sums, view))
    if view.by in BY_THREAD:
        key_of_thread, fields_of = BY_THREAD[view.by]
        shares = by_thread(stacks, sums, key_of_thread)
    else:
        fields_of, shares = BY_FRAME[view.by][1], by_frame(stacks, sums, view)
    if view.sought and not shares:
        context.notes.append(_note_on_no_calls(view, event))
    rank = _rank_by_total if view.sought and event in WAIT_EVENTS else _rank
    return [(fields_of(*key), share) for key, share in sorted(shares.items(), key=rank)]


def _note_on_no_calls(view: View, event: str) -> str:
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


def _of_event(context: Context, event: str, sums: EventSums, coverage: Coverage) -> EventTotals:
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
    if by not in BY_FRAME | BY_THREAD:
        choices = ", ".join([*BY_FRAME, *BY_THREAD])
        raise UsageError(f"a report cannot be by {by}.\nChoose from: {choices}.")
    if callers is not None and callees is not None:
        raise UsageError("--callers and --callees exclude each other.\nKeep one.")
    refuse_empty(callers, callees)
    if (callers or callees or is_tree) and by in BY_THREAD:
        raise UsageError(f"a {by} has no callers or callees.\nLeave out --by.")


def _rank(item: tuple[Key, RowShare]) -> tuple[int, int, str]:
    key, share = item
    return -share.self_period, -share.total_period, str(key)


def _rank_by_total(item: tuple[Key, RowShare]) -> tuple[int, int, str]:
    """Ranks by total time, for waits: they end deep in the kernel, so self time says nothing."""
    key, share = item
    return -share.total_period, -share.self_period, str(key)


def _figures(share: RowShare, time: CpuTime, coverage: Coverage) -> ShareFields:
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
