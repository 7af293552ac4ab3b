"""Joins two reports of one event, and ranks their rows by the change in cost.

Shares cannot rank them, since one function's share rises when another is made faster. Two whole
runs of a job did the same work, so their costs are compared as they are. Anything else is a
stretch of time, and is compared by its cost per second.
"""

from collections import Counter
from collections.abc import Iterator

from perfmapd.cli.shares import binary_of
from perfmapd.cli.table import Row

SIDES = ("before", "after")
_KINDS = ("self", "total")
_NAMES = ("symbol", "path", "file", "line", "comm", "cgroup", "unit")
_PATHS = ("path", "file")
_OF_THE_EVENT = (
    *("event_samples", "event_period", "event_seconds", "event_cores", "elapsed_seconds"),
    *("whole_job", "unsampled_share", "unsampled_seconds", "unnamed_share", "lost_share"),
)
_MEASURES = ("seconds", "cores", "period", "rate")


def compare(before: list[Row], after: list[Row]) -> list[Row]:
    """Takes the rows of each report, which has some, and returns the largest change first."""
    measure = _measure(before[0], after[0])
    rows = list(_joined(before, after))
    for row in rows:
        for side, report in zip(SIDES, (before, after), strict=True):
            row |= {f"{side}_{field}": report[0][field] for field in _OF_THE_EVENT}
        for kind in _KINDS:
            row |= _changes(row, kind, before[0], after[0])
        row["ranked_by"] = measure
    return sorted(rows, key=lambda row: [-abs(row[f"{k}_{measure}_change"]) for k in _KINDS])


def _measure(before: Row, after: Row) -> str:
    """Where time is not known, the events themselves are the cost."""
    is_timed = None not in (before["event_seconds"], after["event_seconds"])
    are_jobs = before["whole_job"] and after["whole_job"]
    if are_jobs or not (before["elapsed_seconds"] and after["elapsed_seconds"]):
        return "seconds" if is_timed else "period"
    return "cores" if is_timed else "rate"


def _shared_last_components(rows: list[Row]) -> set[str | None]:
    paths = {row.get(field) for row in rows for field in _PATHS}
    return {name for name, count in Counter(map(binary_of, paths)).items() if count > 1}


def _joined(before: list[Row], after: list[Row]) -> Iterator[Row]:
    """Between two recordings pids differ, and so may the folders that a program was built in.

    So a path is matched by its last component, unless one report has two paths that end so.
    """
    ambiguous = _shared_last_components(before) | _shared_last_components(after)

    def matched_by(row: Row, field: str) -> object:
        value = row.get(field)
        return binary_of(value) if field in _PATHS and binary_of(value) not in ambiguous else value

    figures = [*_KINDS, *(f"{kind}_share" for kind in _KINDS)]
    blank = {f"{side}_{figure}": 0 for side in SIDES for figure in figures}
    joined: dict[tuple[object, ...], Row] = {}
    for side, rows in zip(SIDES, (before, after), strict=True):
        for row in rows:
            key = tuple(matched_by(row, field) for field in _NAMES)
            if key not in joined:
                joined[key] = {
                    name: row[name] for name in (*_NAMES, "event") if name in row
                } | blank
            for figure in figures:
                joined[key][f"{side}_{figure}"] += row[figure]
    yield from joined.values()


def _costs(share: float, totals: Row) -> dict[str, float | None]:
    """A share of an event, in each measure."""
    seconds, cores, elapsed = (
        totals[f] for f in ("event_seconds", "event_cores", "elapsed_seconds")
    )
    period = round(share * totals["event_period"])
    return {
        "seconds": None if seconds is None else share * seconds,
        "cores": None if cores is None else share * cores,
        "period": period,
        "rate": period / elapsed if elapsed else None,
    }


def _changes(row: Row, kind: str, before_totals: Row, after_totals: Row) -> Row:
    old_share, new_share = row[f"before_{kind}_share"], row[f"after_{kind}_share"]
    old_costs, new_costs = _costs(old_share, before_totals), _costs(new_share, after_totals)
    fields = {f"{kind}_change": new_share - old_share}
    for measure in _MEASURES:
        old, new = old_costs[measure], new_costs[measure]
        fields[f"before_{kind}_{measure}"], fields[f"after_{kind}_{measure}"] = old, new
        fields[f"{kind}_{measure}_change"] = None if old is None or new is None else new - old
    return fields
