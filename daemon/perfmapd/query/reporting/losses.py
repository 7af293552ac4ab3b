"""What a report says of the samples that were lost, and of the stacks that are incomplete."""

from collections.abc import Iterable, Iterator

from perfmapd.model.units import OFF_CPU, WAIT_EVENTS
from perfmapd.native.query.shares import NO_ROW
from perfmapd.query.context import Context
from perfmapd.query.functions.calls import Calls
from perfmapd.query.reporting.shares import EventSums
from perfmapd.query.symbolize.stacks import Stacks
from perfmapd.query.symbolize.tree_frames import TRUNCATED
from perfmapd.store.summary import TargetKind

_NOTABLE_SHARE, _NOTABLE_COUNT = 0.05, 10


def lost_share(context: Context, event: str) -> float:
    """Gives the share of the whole recording's samples that was lost.

    It cannot be narrowed to a selection: the process and the time of a lost sample are not known.
    """
    totals = context.latest_summary.totals
    lost = stored = 0
    if event != OFF_CPU:
        lost, stored = totals.lost_samples, totals.samples
    if event in WAIT_EVENTS:
        lost, stored = lost + totals.lost.get("waits", 0), stored + totals.waits
    return lost / ((stored + lost) or 1)


def _truncated_share(stacks: Stacks, events: Iterable[EventSums]) -> float:
    """Gives the share of a report's own samples whose stacks are incomplete."""
    row_of = [0 if frame is TRUNCATED else NO_ROW for frame in stacks.frames]
    truncated = whole = 0
    for sums in events:
        calls = Calls(stacks.builder.nodes(), sums.by_node)
        (share,) = calls.shares(calls.rows(row_of), 1)
        truncated, whole = truncated + share.total_count, whole + sums.counts.total()
    return truncated / (whole or 1)


def stack_advice(context: Context, stacks: Stacks, events: Iterable[EventSums]) -> Iterator[str]:
    """Yields a note for each way in which many of the recording's stacks are incomplete.

    The counters include data samples, which come in floods and so fall back far more often than
    the rest. Where there are any, the notes are only for a report whose own stacks have suffered.
    """
    totals = context.latest_summary.totals
    if totals.data_samples and _truncated_share(stacks, events) < _NOTABLE_SHARE:
        return
    whole = totals.complete_stacks + totals.truncated_stacks + totals.fallback_stacks
    is_import = context.latest.summary.setup.target_kind is TargetKind.IMPORT
    cure = "Record with --call-graph dwarf,65528" if is_import else "Raise --stack-size"
    for count, fate in (
        (totals.too_deep_stacks, f"were too deep, and are truncated. {cure}"),
        (totals.truncated_stacks - totals.too_deep_stacks, "could be unwound only in part"),
        (
            totals.fallback_stacks,
            "fell back to frame pointers, and end where those cannot be trusted",
        ),
    ):
        if count >= max(_NOTABLE_SHARE * whole, _NOTABLE_COUNT):
            yield f"{count / whole:.0%} of the recording's stacks {fate}."
