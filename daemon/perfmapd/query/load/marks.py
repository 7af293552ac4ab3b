"""Finds the crashes and the losses of one segment, for a timeline."""

from collections import Counter
from collections.abc import Iterator
from signal import Signals

from perfmapd.model.signals import Trait
from perfmapd.query.processes import Process
from perfmapd.query.rows.profiles import MarkRow
from perfmapd.query.selection import Part
from perfmapd.store.summary import Loss, Summary
from perfmapd.store.totals import LOSSES, Totals


def marks_in(part: Part, before: Totals | None) -> Iterator[MarkRow]:
    """Yields a mark for each loss and each crash in a part.

    `before` has the totals of the segment before, if those are known.
    """
    summary = part.segment.summary
    for since_ns, until_ns, counts in _losses(summary, before):
        if since_ns <= part.until_ns and until_ns >= part.since_ns:
            yield {
                "kind": "loss",
                "since_wall_ns": summary.wall_ns(since_ns),
                "until_wall_ns": summary.wall_ns(until_ns),
                "text": "; ".join(_describe(cause, count) for cause, count in counts.items()),
                "pid": None,
            }
    if summary.totals.crashes != (before.crashes if before else 0):  # or no index need be opened
        yield from _crashes(part)


def _losses(summary: Summary, before: Totals | None) -> Iterator[Loss]:
    """Yields the losses that have times, and any others as one that spans the segment."""
    yield from summary.losses
    if before:
        untimed = Counter(summary.totals.lost) - Counter(before.lost)
        for loss in summary.losses:
            untimed -= Counter(loss.counts)
        if untimed:
            yield Loss(summary.started_ns, summary.tracked_ns, untimed)


def _describe(cause: str, count: int) -> str:
    about = LOSSES.get(cause)
    return f"{count:,} {about.unit} ({cause}): {about.meaning}" if about else f"{count:,} {cause}"


def _crashes(part: Part) -> Iterator[MarkRow]:
    for fact, signal in part.segment.crashes():
        process, time_ns = Process(part.segment, fact), signal.time_ns
        is_selected = part.takes_pid(fact.pid) and part.since_ns <= time_ns <= part.until_ns
        is_fatal = Trait.HANDLED not in signal.traits
        if is_fatal and is_selected and part.takes_thread(process, signal.tid, time_ns):
            is_oom = Trait.BY_OOM in signal.traits
            cause = "the OOM killer" if is_oom else Signals(signal.number).name
            wall_ns = part.segment.summary.wall_ns(time_ns)
            yield {
                "kind": "crash",
                "since_wall_ns": wall_ns,
                "until_wall_ns": wall_ns,
                "text": f"{process.program(time_ns) or '?'} ({fact.pid}) was ended by {cause}",
                "pid": fact.pid,
            }
