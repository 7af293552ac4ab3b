"""The processes seen, dead ones too."""

from collections import Counter
from collections.abc import Iterator

from perfmapd.maps.facts import ProcessFact
from perfmapd.maps.mapping import FOREVER
from perfmapd.query.context import Context, Row
from perfmapd.query.processes import Process
from perfmapd.query.selection import Selection

_TICK_NS = 20_000_000  # /proc gives a start time to the tick, and a fork gives it exactly


def ps(context: Context, selection: Selection) -> Iterator[Row]:
    rows: list[Row] = []
    latest: dict[tuple[str, int], tuple[tuple[int, int], Row]] = {}  # by boot and pid
    for part in selection.parts(context):
        summary = part.segment.summary
        counts: Counter[int] = Counter()
        data_counts: Counter[int] = Counter()
        for sample, count, sampled in part.groups(None, with_data=True):
            if sampled:
                kind = data_counts if sample.event in part.data_events else counts
                kind[sampled.fact.id] += count
        for fact in part.segment.processes():
            process = Process(part.segment, fact)
            last_ns = min(fact.ended_ns or FOREVER, part.until_ns)
            was_there = fact.seen_ns <= last_ns >= part.since_ns and part.takes_pid(fact.pid)
            if not counts[fact.id] + data_counts[fact.id] and not (
                was_there and part.takes_thread(process, fact.pid, last_ns)
            ):
                continue
            place, identity = (summary.setup.boot_id, fact.pid), (summary.run, fact.id)
            known, row = latest.get(place, (None, {}))
            if known != identity and not _goes_on_as(row, fact):
                rows.append(row := {"samples": 0, "data_samples": 0})
            latest[place] = (identity, row)
            row |= {
                "pid": fact.pid,
                "ppid": fact.ppid,
                "comm": fact.comm,
                "started_ns": row.get("started_ns") or fact.started_ns,
                "ended_ns": fact.ended_ns,
                "samples": row.pop("samples") + counts[fact.id],
                "data_samples": row.pop("data_samples") + data_counts[fact.id],
                "cgroup": process.cgroup(last_ns),
            }
    yield from rows


def _goes_on_as(row: Row, fact: ProcessFact) -> bool:
    """Whether a process that outlived one run of the recorder is this one of the next."""
    if not row or row["ended_ns"] or row["started_ns"] is None or fact.started_ns is None:
        return False
    return bool(abs(row["started_ns"] - fact.started_ns) < _TICK_NS)
