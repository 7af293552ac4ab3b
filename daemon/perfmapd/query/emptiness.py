"""Says why a selection has nothing."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from perfmapd.query.cgroups import container_of, unit_of
from perfmapd.query.context import Context
from perfmapd.query.functions.names import near_ones
from perfmapd.query.processes import Process
from perfmapd.query.selection import Part, Selection
from perfmapd.times import format_stamp

_SEE_PS = "`perfmapctl ps` lists those that were"


def why_empty(context: Context, selection: Selection, is_of_samples: bool) -> Iterator[str]:
    """Yields the first cause that holds: the window, then the processes, then their samples."""
    selection = replace(selection, event=None)
    if not any(True for _ in selection.parts(context)):
        yield _outside(context)
    elif absence := _absence(context, selection):
        yield absence
    elif is_of_samples and not (selection.under or selection.frames):  # which have their own notes
        yield "no sample was taken then: what was selected did too little of what is sampled"


def _outside(context: Context) -> str:
    first, last = context.segments[0].summary, context.latest_summary
    since, until = first.wall_ns(first.started_ns), last.wall_ns(last.tracked_ns)
    return (
        "nothing was recorded in that window: it is outside the recording, or in a gap. "
        f"The recording runs from {format_stamp(since)} to {format_stamp(until)}"
    )


def _moments(part: Part) -> Iterator[tuple[Process, int, int]]:
    """Yields each selected pid's process, with each of its threads and a time when it had it."""
    for process, _, first_ns, last_ns in part.bindings():
        first_ns, last_ns = max(first_ns, part.since_ns), min(last_ns, part.until_ns)
        if first_ns <= last_ns:
            yield process, process.fact.pid, max(last_ns - 1, first_ns)
            for name in process.thread_names():
                if name.since_ns <= last_ns:
                    yield process, name.tid, max(name.since_ns, first_ns)


def _absence(context: Context, selection: Selection) -> str | None:
    """Says so if no process that may be seen passes the filters."""
    if not (selection.pids or selection.is_by_thread):
        return None
    comms: set[str | None] = set()
    cgroups: set[str | None] = set()
    for part in selection.parts(context):
        for process, tid, time_ns in _moments(part):
            if part.takes_thread(process, tid, time_ns):
                return None
            comms.add(process.comm(tid, time_ns))
            cgroups.add(process.cgroup(time_ns))
    near = [
        *_near(selection.comm, comms),
        *_near(selection.unit, map(unit_of, cgroups)),
        *_near(selection.container, map(container_of, cgroups)),
    ]
    when = " in that window" if selection.since or selection.until else ""
    cure = f"Did you mean {' or '.join(near)}?" if near else _SEE_PS
    return f"no such process was recorded{when}: none has {_describe(selection)}. {cure}"


def _near(sought: str | None, names: Iterable[str | None]) -> list[str]:
    return near_ones(sought, {name for name in names if name} - {sought}) if sought else []


def _describe(selection: Selection) -> str:
    filters = {
        "pid": " or ".join(map(str, selection.pids or ())),
        "thread": " or ".join(map(str, selection.tids or ())),
        "the name": selection.comm or selection.program,
        "the cgroup": selection.cgroup,
        "the unit": selection.unit,
        "the container": selection.container,
    }
    described = (f"{title} {value}" for title, value in filters.items() if value)
    return " and ".join(described) or "an empty name"
