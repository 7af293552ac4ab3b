"""Chooses the processes whose memory a selection is about, each at one instant."""

from collections.abc import Iterator

from perfmapd.model.facts import ProcessFact
from perfmapd.query.context import Context
from perfmapd.query.instant import Instant, seen_instant
from perfmapd.query.processes import Process
from perfmapd.query.selection import Part, Selection


def holders(context: Context, selection: Selection) -> Iterator[Instant]:
    """Yields the space of each selected process that is alive as the window ends.

    A process that has ended is taken at its last moment, if its pid was given or none is alive.
    """
    parts = [
        part
        for part in selection.parts(context)
        if part.segment.summary.started_ns <= part.until_ns
    ]
    missing = set(selection.pids or ())
    spaces: set[tuple[int, int]] = set()  # by run and id. A vfork's child has its parent's

    def distinct(instants: Iterator[Instant]) -> Iterator[Instant]:
        for instant in instants:
            missing.discard(instant.process.fact.pid)
            key = instant.segment.summary.run, instant.timeline.mm_binding.space
            if key not in spaces:
                spaces.add(key)
                yield instant

    if parts:
        yield from distinct(_alive(parts[-1]))
    takes_all = not spaces and not selection.pids
    for part in reversed(parts):
        if not (takes_all or missing):
            return
        for instant in distinct(_ended(part, None if takes_all else missing)):
            context.notes.append("a process that has ended is shown as of its last moment")
            yield instant
        part.segment.close()


def _end_of(part: Part) -> int:
    return min(part.until_ns, part.segment.summary.tracked_ns)


def _alive(part: Part) -> Iterator[Instant]:
    time_ns = _end_of(part)
    for fact in part.segment.processes():
        if not fact.ended_ns or fact.ended_ns > time_ns:
            yield from _instant(part, fact, time_ns)


def _ended(part: Part, pids: set[int] | None) -> Iterator[Instant]:
    for fact in reversed(part.segment.processes()):
        is_wanted = pids is None or fact.pid in pids
        if is_wanted and fact.ended_ns and part.since_ns <= fact.ended_ns <= _end_of(part):
            yield from _instant(part, fact, fact.ended_ns - 1)


def _instant(part: Part, fact: ProcessFact, time_ns: int) -> Iterator[Instant]:
    seen_ns = part.access.last_by(fact.id, time_ns) if part.takes_pid(fact.pid) else None
    if seen_ns is None:
        return
    process = Process(part.segment, fact)
    binding = process.mm_binding_at(seen_ns)
    if binding and part.takes_thread(process, fact.pid, seen_ns):
        yield seen_instant(part.segment, part.access, process, binding, seen_ns)
