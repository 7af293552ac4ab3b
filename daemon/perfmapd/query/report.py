"""Functions by their share of the samples. Events are never added together."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from perfmapd.query.advice import Adviser
from perfmapd.query.context import Context, Row
from perfmapd.query.names import NOT_CODE
from perfmapd.query.naming import Namer
from perfmapd.query.selection import Selection

_BATCH = 10_000

Function = tuple[str | None, str | None]  # symbol and path


@dataclass(slots=True)
class _Share:
    self_count: int = 0
    self_period: int = 0
    total_count: int = 0
    total_period: int = 0
    backdated: int = 0


def report(context: Context, selection: Selection) -> Iterator[Row]:
    events: dict[str, dict[Function, _Share]] = defaultdict(lambda: defaultdict(_Share))
    adviser = Adviser()
    for part in selection.parts(context):
        with_data = bool(selection.event and part.data_events)
        if part.data_events and not with_data:
            context.notes.append(
                "data samples are left out. `report --by object` has them, and so has "
                f"`report --event {part.events[min(part.data_events)]}`"
            )
        groups = part.groups(namer := Namer(context, part.segment), with_data)
        while batch := [(s, n, p, namer.stack(s, p)) for s, n, p in islice(groups, _BATCH)]:
            namer.settle()
            for sample, count, process, ((_, leaf), *callers) in batch:
                if process and not with_data:
                    adviser.note(process, sample.time_ns, leaf, count)
                shares = events[part.events[sample.event]]
                share = shares[leaf.symbol, leaf.path]
                share.self_count += count
                share.self_period += sample.period
                share.backdated += count * leaf.is_backdated
                # Recursion counts once. A "caller" outside all code is a missing frame pointer.
                functions = {(n.symbol, n.path) for _, n in callers if n is not NOT_CODE}
                for function in functions | {(leaf.symbol, leaf.path)}:
                    share = shares[function]
                    share.total_count += count
                    share.total_period += sample.period
    context.notes += adviser.advice()
    for event in sorted(events):
        yield from _rows(event, events[event])


def _rows(event: str, shares: dict[Function, _Share]) -> Iterator[Row]:
    whole = sum(share.self_period for share in shares.values()) or 1

    def rank(function: Function) -> tuple[int, int, str]:
        return -shares[function].self_period, -shares[function].total_period, str(function)

    for symbol, path in sorted(shares, key=rank):
        share = shares[symbol, path]
        yield {
            "symbol": symbol,
            "path": path,
            "self": share.self_count,
            "total": share.total_count,
            "self_share": share.self_period / whole,
            "total_share": share.total_period / whole,
            "event": event,
            "backdated": share.backdated,
        }
