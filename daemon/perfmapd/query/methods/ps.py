"""The processes seen, dead ones too."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from perfmapd.model.events import Identity
from perfmapd.model.facts import ProcessFact
from perfmapd.model.mapping import FOREVER
from perfmapd.native.call_tree import TOTAL
from perfmapd.query.cgroups import container_of, unit_of
from perfmapd.query.context import Context, Row
from perfmapd.query.cpu_time import CpuTime, seconds_per_period
from perfmapd.query.processes import Process
from perfmapd.query.selection import Selection
from perfmapd.query.symbolize.stacks import Detail, Stacks
from perfmapd.store.summary import Summary

_TICK_NS = 20_000_000  # /proc gives a start time to the tick, and a fork gives it exactly
_BLANK: Row = dict.fromkeys(("pid", "ppid", "comm", "started_ns", "ended_ns"))
_BLANK |= {"samples": 0, "data_samples": 0}


def ps(context: Context, selection: Selection) -> Iterator[Row]:
    rows: list[Row] = []
    latest: dict[tuple[str, int], tuple[tuple[int, int], Row]] = {}  # by boot and pid
    stacks = Stacks(context, Detail(depth=0))
    times: dict[str, CpuTime] = defaultdict(CpuTime)  # by event
    for part in selection.parts(context):
        summary = part.segment.summary
        counts: Counter[int | None] = Counter()
        data_counts: Counter[int | None] = Counter()
        periods: dict[int | None, Counter[str]] = defaultdict(Counter)  # by holder, then event
        for _ in stacks.rounds(part, with_data=True):
            for number, _, count, period in TOTAL.iter_unpack(stacks.builder.totals()):
                thread = stacks.threads[number]
                kind = data_counts if thread.event in summary.setup.data_events else counts
                kind[thread.holder] += count
                if kind is counts or part.is_of_one_event:
                    periods[thread.holder][thread.event] += period
        for event in part.events:
            if period := sum(own[event] for own in periods.values()):
                times[event].add(period, seconds_per_period(context, summary, event))
        for fact in part.segment.processes():
            if not part.takes_pid(fact.pid):
                continue
            process, end_ns = Process(part.segment, fact), fact.ended_ns or FOREVER
            last_ns = part.access.last_by(fact.id, min(end_ns, part.until_ns))
            if fact.id in counts or fact.id in data_counts:
                last_ns = last_ns or max(part.access.intervals(fact.id, 0, part.until_ns))[1]
            elif not (
                last_ns
                and fact.seen_ns <= last_ns
                and end_ns >= part.since_ns
                and part.takes_thread(process, fact.pid, last_ns)
            ):
                continue
            ended_ns = fact.ended_ns if part.access.allows(fact.id, end_ns) else None
            place, identity = (summary.setup.boot_id, fact.pid), (summary.run, fact.id)
            known, row = latest.get(place, (None, {}))
            if known != identity and not _goes_on_as(row, fact):
                rows.append(row := _BLANK | {"pid": fact.pid, "periods": Counter()})
            latest[place] = (identity, row)
            if row.get("started_ns") is None:
                row["started_ns"], row["started_wall_ns"] = _twice(summary, fact.started_ns)
            row["ended_ns"], row["ended_wall_ns"] = _twice(summary, ended_ns)
            row["samples"] += counts[fact.id]
            row["data_samples"] += data_counts[fact.id]
            row["periods"] += periods[fact.id]
            row["comm"] = fact.comm if part.access.is_whole else process.comm(fact.pid, last_ns)
            row |= {"ppid": fact.ppid, **_page_history(process.identity(last_ns))}
    yield from _with_shares(rows, times)


def _with_shares(rows: list[Row], times: dict[str, CpuTime]) -> Iterator[Row]:
    """Turns each row's periods into its share of one event: the first that is timed, if any."""
    event = min(times, key=lambda event: times[event].seconds is None, default=None)
    for row in rows:
        period = row.pop("periods")[event]
        share = times[event].share_of(period) if event else 0.0
        seconds = times[event].seconds_of(period) if event else None
        yield row | {"event": event, "share": share, "seconds": seconds}


def _twice(summary: Summary, time_ns: int | None) -> tuple[int | None, int | None]:
    return time_ns, None if time_ns is None else summary.wall_ns(time_ns)


def _page_history(identity: Identity | None) -> Row:
    cgroup = identity.cgroup if identity else None
    return {
        "uid": identity.credentials.uids[1] if identity else None,
        "cgroup": cgroup,
        "unit": unit_of(cgroup),
        "container_id": container_of(cgroup),
    }


def _goes_on_as(row: Row, fact: ProcessFact) -> bool:
    """Whether a process that outlived one run of the recorder is this one of the next."""
    if not row or row["ended_ns"] or row["started_ns"] is None or fact.started_ns is None:
        return False
    return bool(abs(row["started_ns"] - fact.started_ns) < _TICK_NS)
