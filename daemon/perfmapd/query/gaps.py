"""The stretches of time of which a recording has nothing, and why."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from perfmapd.model.mapping import FOREVER
from perfmapd.store.recording import Recording
from perfmapd.store.segment import Segment
from perfmapd.store.summary import Ending, Summary
from perfmapd.times import SECOND, format_stamp

HISTORY_EXPIRED = "history of data mappings has expired there, so only code is shown"

_MIN_SLEEP_NS = SECOND // 100
_MAX_NOTES = 3
_MISSING, _LATER_FORMAT = "missing", "later_format"
_RESTORE = "Copy the whole state directory again, or restore it"
CAUSES = {
    "stopped": "perfmapd was not running",
    "crashed": "perfmapd had been killed",
    "rebooted": "the machine restarted",
    "paused": "nothing could be stored",
    "suspended": "the machine was asleep",
    _MISSING: f"its segments are missing. {_RESTORE}",
    _LATER_FORMAT: "a later release of perfmapd recorded it. Upgrade perfmapd",
}


class Gap(NamedTuple):
    """A stretch with nothing recorded.

    One before the first segment or after the last has no length, since that is not known.
    """

    cause: str
    since_wall_ns: int
    until_wall_ns: int


def _start(summary: Summary) -> int:
    return summary.wall_ns(summary.started_ns)


def _end(summary: Summary) -> int:
    return summary.wall_ns(summary.ended_ns if summary.ending else summary.tracked_ns)


def gaps(recording: Recording, oldest_first: Sequence[Segment]) -> Iterator[Gap]:
    first, last = oldest_first[0], oldest_first[-1]
    if recording.lacks_segments_before(first):
        cause = _why_absent(recording, 0, first.number)
        yield Gap(cause, _start(first.summary), _start(first.summary))
    yield from _inner_gaps(recording, oldest_first)
    if recording.lacks_segments_after(last):
        cause = _why_absent(recording, last.number, FOREVER)
        yield Gap(cause, _end(last.summary), _end(last.summary))


def _why_absent(recording: Recording, after: int, before: int) -> str:
    """Gives the cause of the gap between the segments with these numbers."""
    is_later = any(after < number < before for number in recording.later_formats)
    return _LATER_FORMAT if is_later else _MISSING


def _inner_gaps(recording: Recording, oldest_first: Sequence[Segment]) -> Iterator[Gap]:
    for segment, following in pairwise(oldest_first):
        yield from _sleeps(segment.summary)
        if cause := _cause(recording, segment, following):
            yield Gap(cause, _end(segment.summary), _start(following.summary))
    yield from _sleeps(oldest_first[-1].summary)


def _sleeps(summary: Summary) -> Iterator[Gap]:
    for clock_sync, later in pairwise(summary.clock_syncs):
        if later.slept_ns - clock_sync.slept_ns >= _MIN_SLEEP_NS:
            ns = later.time_ns
            yield Gap("suspended", ns + clock_sync.wall_offset_ns, ns + later.wall_offset_ns)


def _cause(recording: Recording, segment: Segment, following: Segment) -> str | None:
    summary, next_summary = segment.summary, following.summary
    if _are_missing_between(segment, following):
        return _why_absent(recording, segment.number, following.number)
    if summary.ending is Ending.PAUSED:
        return "paused"
    if summary.setup.boot_id != next_summary.setup.boot_id:
        return "rebooted"
    if summary.run == next_summary.run:
        return None
    return "stopped" if summary.ending is Ending.STOPPED else "crashed"


def _are_missing_between(segment: Segment, following: Segment) -> bool:
    """Says whether segments with samples are absent between two.

    A run that is killed as it starts may skip a number, and has nothing that could be missed.
    """
    is_same_run = segment.summary.run == following.summary.run
    if following.number == segment.number + 1:
        return segment.summary.ending is Ending.CONTINUED and not is_same_run
    return (
        following.number != following.summary.run
        or segment.summary.ending is Ending.CONTINUED
        or following.summary.earlier_samples != segment.summary.totals.samples
    )


def missing_samples(recording: Recording, oldest_first: Sequence[Segment]) -> int:
    """Counts the samples that `status` includes, though their segments are absent."""
    first = oldest_first[0]
    count = first.summary.earlier_samples if recording.lacks_segments_before(first) else 0
    for segment, following in pairwise(oldest_first):
        if _are_missing_between(segment, following):
            count += max(following.summary.earlier_samples - segment.summary.totals.samples, 0)
    return count


def notes_on_end(recording: Recording, last: Segment) -> Iterator[str]:
    """Says so if the newest segments are missing. Those of a later format have their own note."""
    if recording.lacks_segments_after(last) and not recording.later_formats:
        yield f"the segments after {format_stamp(_end(last.summary))} are missing. {_RESTORE}"


def notes_on_gaps(
    recording: Recording, oldest_first: Sequence[Segment], since_ns: int, until_ns: int
) -> Iterator[str]:
    """Yields notes on what is absent between two times by the wall clock."""
    first = oldest_first[0]
    if since_ns < (start_ns := _start(first.summary)):
        if recording.lacks_segments_before(first):
            if not recording.later_formats:
                yield f"the segments before {format_stamp(start_ns)} are missing. {_RESTORE}"
        elif first.summary.earlier_samples:
            yield f"what was recorded before {format_stamp(start_ns)} has expired"
    for summary in (segment.summary for segment in oldest_first):
        is_cut_short = summary.ending and summary.ended_ns - summary.tracked_ns > 2 * SECOND
        walls = (summary.wall_ns(summary.tracked_ns), summary.wall_ns(summary.ended_ns))
        if is_cut_short and walls[1] > since_ns and walls[0] < until_ns:
            span = " to ".join(map(format_stamp, walls))
            yield f"from {span} there are samples, but no maps to name them by"
    met = [
        gap
        for gap in _inner_gaps(recording, oldest_first)
        if gap.until_wall_ns > since_ns and gap.since_wall_ns < until_ns
    ]
    # Missing segments come last, so that the routine gaps cannot crowd them out.
    for cause, from_ns, to_ns in sorted(met, key=lambda gap: gap.cause == _MISSING)[-_MAX_NOTES:]:
        since, until = format_stamp(from_ns), format_stamp(to_ns)
        yield f"there is a gap from {since} to {until}: {CAUSES[cause]}"
    if len(met) > _MAX_NOTES:
        yield f"there are {len(met)} gaps in all. `perfmapctl status` lists them"


def notes_on_thinning(summary: Summary, user: tuple[int, int] | None) -> list[str]:
    """Says whether a segment lacks some of what a viewer could see, other than samples."""
    if summary.thinned_uids and (not user or user[0] in summary.thinned_uids):
        return [f"some {HISTORY_EXPIRED}. Short processes with no samples have gone too"]
    return []
