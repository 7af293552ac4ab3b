"""Each mapping of the selected processes, with when it began and ended, a segment at a time."""

from collections.abc import Iterator

from perfmapd.maps.facts import Tenancy
from perfmapd.query.context import Context, Row
from perfmapd.query.maps import mapping_fields
from perfmapd.query.processes import Process
from perfmapd.query.profile import origin_fields
from perfmapd.query.selection import Part, Selection


def lifetimes(context: Context, selection: Selection, code: bool | None = None) -> Iterator[Row]:
    for part in selection.parts(context):
        summary = part.segment.summary
        for fact in part.segment.processes():
            process = Process(part.segment, fact)
            for tenancy in process.tenancies if part.takes_pid(fact.pid) else ():
                for low, high in part.access.parts_of(tenancy):
                    low, high = max(low, summary.started_ns), min(high, summary.tracked_ns)
                    yield from _between(part, process, tenancy, low, high, bool(code))


def _between(
    part: Part, process: Process, tenancy: Tenancy, low: int, high: int, code_only: bool
) -> Iterator[Row]:
    """The window chooses mappings but does not cut them, so answers that overlap agree."""
    first_ns, last_ns = max(low, part.since_ns), min(high, part.until_ns, tenancy.until_ns - 1)
    pid, summary = process.fact.pid, part.segment.summary
    if first_ns > last_ns or not any(
        part.takes_thread(process, pid, time_ns) for time_ns in (last_ns, first_ns)
    ):
        return
    timeline = process.timeline(tenancy, code_only, first_ns, last_ns)
    common = origin_fields(part) | {"pid": pid}
    for mapping, died_ns in timeline.lifetimes:
        since_ns, until_ns = max(mapping.born_ns, low), min(died_ns, high)
        if since_ns < until_ns and since_ns <= last_ns and until_ns > first_ns:
            yield {
                **common,
                "comm": process.comm(pid, until_ns - 1),
                **mapping_fields(mapping),
                "since_ns": since_ns,
                "until_ns": until_ns,
                "since_wall_ns": summary.wall_ns(since_ns),
                "until_wall_ns": summary.wall_ns(until_ns),
                "ended": until_ns in (died_ns, tenancy.until_ns),
                "exact": summary.setup.unmap_source == "bcc"
                and timeline.is_exact(since_ns)
                and timeline.is_exact(until_ns - 1),
            }
