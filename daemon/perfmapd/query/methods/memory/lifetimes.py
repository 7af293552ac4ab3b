"""Answers `Lifetimes`: each selected mapping, with when it began and ended, by segment."""

from collections.abc import Iterator

from perfmapd.model.facts import MmBinding
from perfmapd.model.mapping import Mapping
from perfmapd.query.context import Context
from perfmapd.query.gaps import notes_on_thinning
from perfmapd.query.makers.map_stacks import Maker, MapStacks, rows_of
from perfmapd.query.methods.memory.maps import mapping_fields
from perfmapd.query.processes import Process
from perfmapd.query.rows.profiles import LifetimeRow
from perfmapd.query.segment_fields import segment_fields
from perfmapd.query.selection import Part, Selection

# A mapping; since and until when it lasted in the segment; its process's name; whether it began
# and ended then; and whether the map was exact. There are millions, so they stay plain tuples.
MappingLife = tuple[Mapping, int, int, str | None, bool, bool, bool]


def lifetimes(
    context: Context, selection: Selection, code: bool | None = None, stacks: bool | None = None
) -> Iterator[LifetimeRow]:
    for part in selection.parts(context):
        summary, origin = part.segment.summary, segment_fields(part)
        map_stacks = MapStacks(context, part.segment)
        for pid, lives in mapping_lives(context, part, bool(code), with_begun=True):
            makers = _makers(part, map_stacks, pid, lives) if stacks else {}
            for mapping, since_ns, until_ns, comm, has_begun, has_ended, is_exact in lives:
                yield {
                    **origin,
                    "pid": pid,
                    "comm": comm,
                    **mapping_fields(mapping),
                    "since_ns": since_ns,
                    "until_ns": until_ns,
                    "since_wall_ns": summary.wall_ns(since_ns),
                    "until_wall_ns": summary.wall_ns(until_ns),
                    "begun": has_begun,
                    "ended": has_ended,
                    "exact": is_exact,
                    "begun_by": rows_of(makers.get(since_ns)),
                    "ended_by": rows_of(makers.get(until_ns)),
                }


def _makers(part: Part, stacks: MapStacks, pid: int, lives: list[MappingLife]) -> dict[int, Maker]:
    times = sorted({ns for _, since_ns, until_ns, *_ in lives for ns in (since_ns, until_ns)})
    process = part.processes.at(pid, times[0]) if times else None
    return stacks.makers(stacks.of_process(process, times)) if process else {}


def mapping_lives(
    context: Context, part: Part, code_only: bool, with_begun: bool
) -> Iterator[tuple[int, list[MappingLife]]]:
    """Yields a pid and its mappings, for each use of a space that is selected and may be seen.

    Without `with_begun` none is marked as begun, which saves a search for each.
    """
    summary = part.segment.summary
    context.notes += notes_on_thinning(summary, context.viewer.user)
    for process, mm_binding, low, high in part.bindings():
        low, high = max(low, summary.started_ns), min(high, summary.tracked_ns)
        yield (
            process.fact.pid,
            _between(part, process, mm_binding, low, high, code_only, with_begun),
        )


def _between(
    part: Part,
    process: Process,
    mm_binding: MmBinding,
    low: int,
    high: int,
    code_only: bool,
    with_begun: bool,
) -> list[MappingLife]:
    """Lists a binding's mappings.

    The window chooses mappings but does not cut them, so answers that overlap agree.
    """
    first_ns, last_ns = max(low, part.since_ns), min(high, part.until_ns, mm_binding.until_ns - 1)
    pid, is_probed = process.fact.pid, part.segment.summary.setup.unmap_source == "bcc"
    if first_ns > last_ns or not any(
        part.takes_thread(process, pid, time_ns) for time_ns in (last_ns, first_ns)
    ):
        return []
    timeline = process.timeline(mm_binding, code_only, first_ns, last_ns)
    is_exact, comm = timeline.is_exact, process.comm(pid, high - 1)
    lives = []
    for mapping, died_ns in timeline.lifetimes:
        since_ns = born_ns if (born_ns := mapping.born_ns) > low else low
        until_ns = died_ns if died_ns < high else high
        if since_ns < until_ns and since_ns <= last_ns and until_ns > first_ns:
            has_begun = with_begun and born_ns > low and is_exact(born_ns - 1)
            has_ended = until_ns in (died_ns, mm_binding.until_ns)
            exact = is_probed and is_exact(since_ns) and is_exact(until_ns - 1)
            then = comm if until_ns == high else process.comm(pid, until_ns - 1)
            lives.append((mapping, since_ns, until_ns, then, has_begun, has_ended, exact))
    return lives
