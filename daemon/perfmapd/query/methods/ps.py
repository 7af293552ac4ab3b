"""Answers `ps`: the processes seen, dead ones too."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from perfmapd.model.facts import ProcessFact
from perfmapd.model.mapping import FOREVER
from perfmapd.native.query.call_tree import TOTAL
from perfmapd.query.cgroups import container_of, unit_of
from perfmapd.query.context import Context
from perfmapd.query.cpu_time import CpuTime, seconds_per_period
from perfmapd.query.gaps import notes_on_thinning
from perfmapd.query.processes import Process
from perfmapd.query.rows.reports import ProcessRow
from perfmapd.query.selection import Part, Selection
from perfmapd.query.symbolize.stacks import Stacks
from perfmapd.query.symbolize.tree_frames import Detail
from perfmapd.store.summary import Summary

_TICK_NS = 20_000_000  # /proc gives a start time to the tick, and a fork gives it exactly


class _Counts:
    """The samples of one segment, by process id."""

    def __init__(self, stacks: Stacks, part: Part) -> None:
        self.samples: Counter[int | None] = Counter()
        self.data_samples: Counter[int | None] = Counter()
        self.periods: dict[int | None, Counter[str]] = defaultdict(Counter)  # then by event
        for _ in stacks.rounds(part, with_data=True):
            for number, _, count, period in TOTAL.iter_unpack(stacks.builder.totals()):
                thread = stacks.threads[number]
                is_data = thread.event in part.segment.summary.setup.data_events
                (self.data_samples if is_data else self.samples)[thread.holder] += count
                if not is_data or part.is_of_one_event:
                    self.periods[thread.holder][thread.event] += period


class _ProcessEntry:
    """A process's row, as it grows from one segment to the next."""

    def __init__(self, pid: int) -> None:
        self.periods: Counter[str] = Counter()  # by event
        self.last_seen_as = (0, 0)  # a run, and the process's id in it
        self.row: ProcessRow = {
            "pid": pid,
            "ppid": None,
            "comm": None,
            "cmdline": None,
            "started_ns": None,
            "ended_ns": None,
            "samples": 0,
            "data_samples": 0,
            "started_wall_ns": None,
            "ended_wall_ns": None,
            "uid": None,
            "cgroup": None,
            "unit": None,
            "container_id": None,
            "event": None,
            "share": 0.0,
            "seconds": None,
        }

    def is_of(self, run: int, fact: ProcessFact) -> bool:
        """Says whether a process is this one. If it outlived a run, it has a new id in the next."""
        if self.last_seen_as == (run, fact.id):
            return True
        started_ns = self.row["started_ns"]
        if self.row["ended_ns"] or started_ns is None or fact.started_ns is None:
            return False
        return abs(started_ns - fact.started_ns) < _TICK_NS

    def add(self, part: Part, process: Process, last_ns: int, counts: _Counts) -> None:
        row, fact, summary = self.row, process.fact, part.segment.summary
        self.last_seen_as = summary.run, fact.id
        if row["started_ns"] is None:
            row["started_ns"], row["started_wall_ns"] = _with_wall_time(summary, fact.started_ns)
        ended_ns = fact.ended_ns if part.access.allows(fact.id, fact.ended_ns or FOREVER) else None
        row["ended_ns"], row["ended_wall_ns"] = _with_wall_time(summary, ended_ns)
        row["samples"] += counts.samples[fact.id]
        row["data_samples"] += counts.data_samples[fact.id]
        self.periods += counts.periods[fact.id]
        row["comm"] = fact.comm if part.access.is_whole else process.comm(fact.pid, last_ns)
        row["ppid"], row["cmdline"] = fact.ppid, process.command(last_ns)
        identity = process.identity(last_ns)
        row["uid"] = identity.credentials.uids[1] if identity else None
        row["cgroup"] = cgroup = identity.cgroup if identity else None
        row["unit"], row["container_id"] = unit_of(cgroup), container_of(cgroup)


def ps(context: Context, selection: Selection) -> Iterator[ProcessRow]:
    entries: list[_ProcessEntry] = []
    latest: dict[tuple[str, int], _ProcessEntry] = {}  # by boot and pid
    stacks = Stacks(context, Detail(depth=0))
    times: dict[str, CpuTime] = defaultdict(CpuTime)  # by event
    for part in selection.parts(context):
        context.notes += notes_on_thinning(part.segment.summary, context.viewer.user)
        summary, counts = part.segment.summary, _Counts(stacks, part)
        for event in part.events:
            if period := sum(own[event] for own in counts.periods.values()):
                times[event].add(period, seconds_per_period(context, summary, event))
        for fact in part.segment.processes():
            if not part.takes_pid(fact.pid):
                continue
            process = Process(part.segment, fact)
            if (last_ns := _last_selected_ns(part, process, counts)) is None:
                continue
            entry = latest.get((summary.setup.boot_id, fact.pid))
            if not entry or not entry.is_of(summary.run, fact):
                entry = latest[summary.setup.boot_id, fact.pid] = _ProcessEntry(fact.pid)
                entries.append(entry)
            entry.add(part, process, last_ns, counts)
    yield from _with_shares(entries, times)


def _last_selected_ns(part: Part, process: Process, counts: _Counts) -> int | None:
    """Gives the moment at which to describe a process, or None if it is not selected."""
    fact = process.fact
    end_ns = fact.ended_ns or FOREVER
    last_ns = part.access.last_by(fact.id, min(end_ns, part.until_ns))
    if fact.id in counts.samples or fact.id in counts.data_samples:
        return last_ns or max(part.access.intervals(fact.id, 0, part.until_ns))[1]
    if not last_ns or fact.seen_ns > last_ns or end_ns < part.since_ns:
        return None
    return last_ns if part.takes_thread(process, fact.pid, last_ns) else None


def _with_shares(entries: list[_ProcessEntry], times: dict[str, CpuTime]) -> Iterator[ProcessRow]:
    """Turns each row's periods into its share of one event: the first that is timed, if any."""
    event = min(times, key=lambda event: times[event].seconds is None, default=None)
    for entry in entries:
        row = entry.row
        if event:
            row["event"] = event
            row["share"] = times[event].share_of(entry.periods[event])
            row["seconds"] = times[event].seconds_of(entry.periods[event])
        yield row


def _with_wall_time(summary: Summary, time_ns: int | None) -> tuple[int | None, int | None]:
    return time_ns, None if time_ns is None else summary.wall_ns(time_ns)
