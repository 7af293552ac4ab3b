"""Answers `status`: whether it is recording, with what, and what was lost."""

from collections.abc import Iterator
from typing import NamedTuple

from perfmapd.query.context import Context
from perfmapd.query.gaps import gaps, missing_samples
from perfmapd.query.rows import GapRow, StatusRow
from perfmapd.store.summary import TargetKind, Totals

_NOTABLE_SHARE, _NOTABLE_COUNT = 0.05, 10


class Vitals(NamedTuple):
    """What only a running recorder knows."""

    paused: str | None = None  # why nothing is being stored
    lag_ns: int | None = None  # of the tracker
    disk_bytes: int | None = None
    max_size: int | None = None
    max_age_ns: int | None = None


def _lost_samples(totals: Totals) -> int:
    in_kernel = totals.lost.get("sample_ring", 0) + totals.lost.get("dropped", 0)
    return in_kernel + totals.unstored_samples


def lost_share(context: Context) -> float:
    """Gives the share of the whole recording's samples that was lost.

    It cannot be narrowed to a selection: the process and the time of a lost sample are not known.
    """
    totals = (context.live or context.latest.summary).totals
    lost = _lost_samples(totals)
    return lost / ((totals.samples + lost) or 1)


def stack_advice(context: Context) -> Iterator[str]:
    """Yields a note for each way in which many of the recording's stacks are incomplete."""
    totals = (context.live or context.latest.summary).totals
    whole = totals.complete_stacks + totals.truncated_stacks + totals.fallback_stacks
    for count, fate in (
        (totals.too_deep_stacks, "were too deep, and are truncated. Raise --stack-size"),
        (totals.truncated_stacks - totals.too_deep_stacks, "could be unwound only in part"),
        (
            totals.fallback_stacks,
            "fell back to frame pointers, and end where those cannot be trusted",
        ),
    ):
        if count >= max(_NOTABLE_SHARE * whole, _NOTABLE_COUNT):
            yield f"{count / whole:.0%} of the recording's stacks {fate}."


def status(context: Context, vitals: Vitals | None = None) -> StatusRow:
    summary = context.live or context.latest.whole_summary()
    recording, segments = context.recording, context.segments
    totals, first = summary.totals, segments[0].summary
    setup = summary.setup
    events = [event for event in setup.events if event not in setup.data_events]
    is_private = context.viewer.user and setup.target_kind is TargetKind.COMMAND
    units: dict[str, str] = {}
    for run in (*(segment.summary.setup for segment in segments), setup):
        units.update(run.event_units)
    has_lost_start = recording.lacks_segments_before(segments[0])
    vitals = vitals or Vitals()
    return {
        "recording": context.is_recording,
        "event": ",".join(events),
        "unmap_source": setup.unmap_source,
        "samples": totals.samples,
        "map_events": totals.map_events,
        "lost": sum(totals.lost.values()),
        "processes": totals.processes,
        "lost_by_cause": totals.lost,
        "lost_samples": _lost_samples(totals),
        "unsecured_binaries": totals.unsecured_binaries,
        "unexplained_changes": totals.unexplained_changes,
        "skipped_samples": totals.skipped_samples,
        "jit_functions": totals.jit_functions,
        "skipped_jit_records": totals.skipped_jit_records,
        "refused_jit_files": totals.refused_jit_files,
        "events": events,
        "event_units": units,
        "frequency": setup.frequency,
        "period": setup.period,
        "call_graph": setup.call_graph,
        "stack_size": setup.stack_size,
        "complete_stacks": totals.complete_stacks,
        "truncated_stacks": totals.truncated_stacks,
        "too_deep_stacks": totals.too_deep_stacks,
        "fallback_stacks": totals.fallback_stacks,
        "samples_kernel": setup.samples_kernel,
        "data_samples": totals.data_samples,
        "data_events": list(setup.data_events),
        "data_method": setup.data_method,
        "data_period": setup.data_period,
        "records_physical": setup.has_physical,
        "unmap_hook": setup.unmap_hook,
        "unmap_reason": setup.unmap_reason,
        "target": "a command" if is_private else setup.target,
        "state_dir": str(recording.directory.absolute()),
        "host": setup.host,
        "architecture": setup.architecture,
        "kernel": setup.kernel,
        "started_ns": first.started_ns,
        "tracked_ns": summary.tracked_ns,
        "wall_offset_ns": summary.clock_syncs[-1].wall_offset_ns,
        "started_wall_ns": first.wall_ns(first.started_ns),
        "tracked_wall_ns": summary.wall_ns(summary.tracked_ns),
        "expired_samples": 0 if has_lost_start else first.earlier_samples,
        "missing_samples": missing_samples(recording, segments),
        "gaps": [
            GapRow(cause=cause, since_wall_ns=since_ns, until_wall_ns=until_ns)
            for cause, since_ns, until_ns in gaps(recording, segments)
        ],
        "sees_everything": not context.viewer.user,
        "paused": vitals.paused,
        "lag_ns": vitals.lag_ns,
        "disk_bytes": vitals.disk_bytes,
        "max_size": vitals.max_size,
        "max_age_ns": vitals.max_age_ns,
    }
