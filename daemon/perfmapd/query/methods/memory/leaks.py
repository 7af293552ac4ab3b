"""Answers `leaks PID`: the memory that is still mapped, by the stack that mapped it."""

from collections.abc import Iterator

from perfmapd.errors import UsageError
from perfmapd.model.frames import KINDS_OF_CODE, kinds_named
from perfmapd.query.context import Context
from perfmapd.query.instant import find_instant
from perfmapd.query.makers.leak_rows import Leaks
from perfmapd.query.makers.map_stacks import why_not_recorded
from perfmapd.query.rows.maps import LeakRow

_SCOPE_NOTE = (
    "this sees what malloc and the like take from the kernel, and not each allocation. A heap "
    "counts for the stack that made it grow, whoever is using it now"
)
_INEXACT = (
    "some changes to this map were not seen, so rows that are not exact may count memory that "
    "another stack has mapped since"
)


def leaks(
    context: Context,
    pid: int,
    at: str | None = None,
    since: str | None = None,
    lines: bool | None = None,
    frames: list[str] | None = None,
) -> Iterator[LeakRow]:
    kinds = kinds_named(frames) if frames else KINDS_OF_CODE
    instant = find_instant(context, pid, at)
    summary = instant.segment.summary
    since_ns = context.moment(since).within(summary) if since else 0
    if at and since_ns > instant.time_ns:
        raise UsageError(f"--since {since} is later than --at {at}.\nSwap them.")
    rows = Leaks(context, instant, since_ns, bool(lines), kinds).rows()
    context.notes.append(_SCOPE_NOTE)
    if not summary.setup.has_map_stacks:
        context.notes.append(why_not_recorded(summary.setup))
    elif not all(row["exact"] for row in rows):
        context.notes.append(_INEXACT)
    if (summary.setup.data_period or 1) > 1:
        context.notes.append(
            "only some page faults were sampled, so more was touched than is shown"
        )
    yield from rows
