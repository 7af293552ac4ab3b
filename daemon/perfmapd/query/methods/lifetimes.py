"""Answers `Lifetimes`: each selected mapping, with when it began and ended, by segment."""

from collections.abc import Iterator

from perfmapd.model.facts import MmBinding
from perfmapd.query.context import Context
from perfmapd.query.gaps import notes_on_thinning
from perfmapd.query.methods.maps import mapping_fields
from perfmapd.query.methods.profile import segment_fields
from perfmapd.query.processes import Process
from perfmapd.query.rows import LifetimeRow
from perfmapd.query.selection import Part, Selection


def lifetimes(
    context: Context, selection: Selection, code: bool | None = None
) -> Iterator[LifetimeRow]:
    for part in selection.parts(context):
        context.notes += notes_on_thinning(part.segment.summary, context.viewer.user)
        summary = part.segment.summary
        for fact in part.segment.processes():
            if not part.takes_pid(fact.pid):
                continue
            process = Process(part.segment, fact)
            for mm_binding in process.mm_bindings:
                for low, high in part.access.parts_of(mm_binding):
                    low, high = max(low, summary.started_ns), min(high, summary.tracked_ns)
                    yield from _between(part, process, mm_binding, low, high, bool(code))


def _between(
    part: Part, process: Process, mm_binding: MmBinding, low: int, high: int, code_only: bool
) -> Iterator[LifetimeRow]:
    """Yields a binding's rows.

    The window chooses mappings but does not cut them, so answers that overlap agree.
    """
    first_ns, last_ns = max(low, part.since_ns), min(high, part.until_ns, mm_binding.until_ns - 1)
    pid, summary = process.fact.pid, part.segment.summary
    if first_ns > last_ns or not any(
        part.takes_thread(process, pid, time_ns) for time_ns in (last_ns, first_ns)
    ):
        return
    timeline = process.timeline(mm_binding, code_only, first_ns, last_ns)
    origin = segment_fields(part)
    for mapping, died_ns in timeline.lifetimes:
        since_ns, until_ns = max(mapping.born_ns, low), min(died_ns, high)
        if since_ns < until_ns and since_ns <= last_ns and until_ns > first_ns:
            yield {
                **origin,
                "pid": pid,
                "comm": process.comm(pid, until_ns - 1),
                **mapping_fields(mapping),
                "since_ns": since_ns,
                "until_ns": until_ns,
                "since_wall_ns": summary.wall_ns(since_ns),
                "until_wall_ns": summary.wall_ns(until_ns),
                "ended": until_ns in (died_ns, mm_binding.until_ns),
                "exact": summary.setup.unmap_source == "bcc"
                and timeline.is_exact(since_ns)
                and timeline.is_exact(until_ns - 1),
            }
