"""Answers `status`: whether it is recording, with what, and what was lost."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self, cast

from perfmapd.model.units import LOWEST_THRESHOLD_NS
from perfmapd.query.context import Context, Viewer
from perfmapd.query.gaps import gaps, missing_samples
from perfmapd.query.rows.status import CountsRow, GapRow, StatusRow, UserHistoryRow
from perfmapd.store.recording import Recording
from perfmapd.store.segment import Segment
from perfmapd.store.summary import Summary, TargetKind

_DAY = 86_400


class Vitals(NamedTuple):
    """What only a running recorder knows."""

    paused: str | None = None  # why nothing is being stored
    lag_ns: int | None = None  # of the tracker
    disk_bytes: int | None = None
    max_size: int | None = None
    max_age_ns: int | None = None
    stalled_workers: Sequence[str] = ()
    forecast: tuple[float, float] | None = None  # seconds of samples, and of history


class Inventory(NamedTuple):
    """What a recording holds and lacks, which takes reading all its segments."""

    first: Summary
    expired_samples: int
    missing_samples: int
    gaps: list[GapRow]
    event_units: dict[str, str]
    history_since: dict[int, int]  # by uid, of those who have lost some: a time by the wall clock

    @classmethod
    def of(cls, recording: Recording, oldest_first: Sequence[Segment]) -> Self:
        first = oldest_first[0]
        units: dict[str, str] = {}
        history_since: dict[int, int] = {}
        for summary in (segment.summary for segment in oldest_first):
            units.update(summary.setup.event_units)
            history_since |= dict.fromkeys(
                summary.thinned_uids, summary.wall_ns(summary.tracked_ns)
            )
        return cls(
            first.summary,
            0 if recording.lacks_segments_before(first) else first.summary.earlier_samples,
            missing_samples(recording, oldest_first),
            [
                GapRow(cause=cause, since_wall_ns=since_ns, until_wall_ns=until_ns)
                for cause, since_ns, until_ns in gaps(recording, oldest_first)
            ],
            units,
            history_since,
        )

    @classmethod
    def of_run(cls, first: Summary) -> Self:
        """Gives the inventory of a run that has just begun, for until the disk has been read."""
        return cls(first, 0, 0, [], {}, {})


def status(context: Context) -> StatusRow:
    """Gives the status of a recording as it is stored."""
    recording = context.recording
    summary = context.live or context.latest.whole_summary()
    inventory = Inventory.of(recording, context.segments)
    directory, is_recording = recording.directory.absolute(), context.is_recording
    return status_row(directory, summary, inventory, context.viewer, is_recording, Vitals())


def status_row(
    directory: Path,
    summary: Summary,
    inventory: Inventory,
    viewer: Viewer,
    is_recording: bool,
    vitals: Vitals,
) -> StatusRow:
    """Puts the answer together. It reads nothing, so a stalled disk cannot hold it up."""
    totals, setup, first = summary.totals, summary.setup, inventory.first
    events = [event for event in setup.events if event not in setup.data_events]
    threshold_ns = max(summary.wait_threshold_ns, LOWEST_THRESHOLD_NS)
    is_private = viewer.user and setup.target_kind is TargetKind.COMMAND
    started_wall_ns, own_uid = first.wall_ns(first.started_ns), viewer.user and viewer.user[0]
    thinned = [
        UserHistoryRow(uid=uid, since_wall_ns=since_ns)
        for uid, since_ns in sorted(inventory.history_since.items())
        if own_uid in (None, uid)
    ]
    sample_days = history_days = None
    if vitals.forecast:
        sample_days, history_days = (seconds / _DAY for seconds in vitals.forecast)
    return {
        "recording": is_recording,
        "event": ",".join(events),
        "unmap_source": setup.unmap_source,
        **cast(CountsRow, totals.counts()),
        "lost": sum(totals.lost.values()),
        "lost_by_cause": totals.lost,
        "lost_samples": totals.lost_samples,
        "worker_failures": totals.worker_failures,
        "lost_python_stacks": totals.lost_python_stacks,
        "lost_java_stacks": totals.lost_java_stacks,
        "python_problem": setup.python_problem,
        "takes_map_stacks": setup.has_map_stacks,
        "wait_source": setup.wait_source,
        "wait_threshold_ns": threshold_ns if setup.wait_source else None,
        "near_max_map_count": [
            {"pid": pid, "comm": comm, "mappings": mappings, "limit": limit}
            for pid, comm, mappings, limit, owner in summary.crowded
            if viewer.user in (None, tuple(owner or ()))
        ],
        "events": events,
        "event_units": {**inventory.event_units, **setup.event_units},
        "frequency": setup.frequency,
        "period": setup.period,
        "call_graph": setup.call_graph,
        "stack_size": setup.stack_size,
        "samples_kernel": setup.samples_kernel,
        "data_events": list(setup.data_events),
        "data_method": setup.data_method,
        "data_period": setup.data_period,
        "records_physical": setup.has_physical,
        "unmap_hook": setup.unmap_hook,
        "unmap_reason": setup.unmap_reason,
        "target": "a command" if is_private else setup.target,
        "state_dir": str(directory),
        "host": setup.host,
        "architecture": setup.architecture,
        "kernel": setup.kernel,
        "started_ns": first.started_ns,
        "tracked_ns": summary.tracked_ns,
        "wall_offset_ns": summary.clock_syncs[-1].wall_offset_ns,
        "started_wall_ns": started_wall_ns,
        "tracked_wall_ns": summary.wall_ns(summary.tracked_ns),
        "history_wall_ns": max([started_wall_ns, *(row["since_wall_ns"] for row in thinned)]),
        "history_by_user": thinned,
        "expired_samples": inventory.expired_samples,
        "missing_samples": inventory.missing_samples,
        "gaps": inventory.gaps,
        "sees_everything": not viewer.user,
        "paused": vitals.paused,
        "lag_ns": vitals.lag_ns,
        "disk_bytes": vitals.disk_bytes,
        "max_size": vitals.max_size,
        "max_age_ns": vitals.max_age_ns,
        "sample_days": sample_days,
        "history_days": history_days,
        "stalled_workers": list(vitals.stalled_workers),
    }
