"""Joins two reports of one event, and ranks their rows by the change in cost.

Shares cannot rank them, since one function's share rises when another is made faster. Two whole
runs of a job did the same work, so their costs are compared as they are. Anything else is a
stretch of time, and is compared by its cost per second.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, cast

from perfmapd.cli.shares import binary_of
from perfmapd.model.units import LIVE_BYTES
from perfmapd.query.rows.reports import EventTotals, ReportKey, ReportRow

Measure = Literal["seconds", "cores", "period", "rate"]
Scope = Literal["self", "total"]

_MEASURES: tuple[Measure, ...] = ("seconds", "cores", "period", "rate")
_SCOPES: tuple[Scope, ...] = ("self", "total")
_KEY_FIELDS = ("symbol", "path", "label", "file", "line", "comm", "cgroup", "unit", "state")
_TOTALS_FIELDS = [field for field in EventTotals.__annotations__ if field != "event"]


class Side:
    """What one function, or whatever else a row is by, costs in one of the two reports."""

    def __init__(self, totals: EventTotals) -> None:
        self.totals = totals
        self.samples: dict[Scope, int] = {"self": 0, "total": 0}
        self.shares: dict[Scope, float] = {"self": 0, "total": 0}

    def add(self, row: ReportRow) -> None:
        self.samples["self"] += row["self"]
        self.samples["total"] += row["total"]
        self.shares["self"] += row["self_share"]
        self.shares["total"] += row["total_share"]

    def cost(self, scope: Scope, measure: Measure) -> float | None:
        """Gives the row's cost in one measure, or None if the event cannot be measured so."""
        share, totals = self.shares[scope], self.totals
        if measure in ("seconds", "cores"):
            whole = totals["event_seconds"] if measure == "seconds" else totals["event_cores"]
            return None if whole is None else share * whole
        period = round(share * totals["event_period"])
        if measure == "period":
            return period
        return period / totals["elapsed_seconds"] if totals["elapsed_seconds"] else None


@dataclass
class Difference:
    """A row of `diff`."""

    key: ReportKey
    before: Side
    after: Side
    ranked_by: Measure

    def change(self, scope: Scope, measure: Measure) -> float | None:
        old, new = self.before.cost(scope, measure), self.after.cost(scope, measure)
        return None if old is None or new is None else new - old

    def as_json(self) -> dict[str, object]:
        """Flattens it, with a field for each side, scope and measure."""
        fields = {**self.key, "event": self.before.totals["event"], "ranked_by": self.ranked_by}
        for name, side in (("before", self.before), ("after", self.after)):
            fields |= {f"{name}_{field}": side.totals.get(field) for field in _TOTALS_FIELDS}
            for scope in _SCOPES:
                fields[f"{name}_{scope}"] = side.samples[scope]
                fields[f"{name}_{scope}_share"] = side.shares[scope]
                for measure in _MEASURES:
                    fields[f"{name}_{scope}_{measure}"] = side.cost(scope, measure)
        for scope in _SCOPES:
            fields[f"{scope}_change"] = self.after.shares[scope] - self.before.shares[scope]
            for measure in _MEASURES:
                fields[f"{scope}_{measure}_change"] = self.change(scope, measure)
        return fields


def compare(before: list[ReportRow], after: list[ReportRow]) -> list[Difference]:
    """Pairs the rows of two reports, neither of them empty, with the largest change first."""

    def rank(row: Difference) -> list[float]:
        return [-abs(row.change(scope, row.ranked_by) or 0) for scope in _SCOPES]

    return sorted(_joined(before, after), key=rank)


def rebuilt_paths(before: list[ReportRow], after: list[ReportRow]) -> list[str]:
    """Lists the stripped binaries whose functions cannot be paired, since their builds differ."""
    builds: dict[str | None, tuple[set[str], set[str]]] = defaultdict(lambda: (set(), set()))
    for side, rows in enumerate((before, after)):
        for row in rows:
            if "build" in row:
                builds[_short_name(row)][side].add(row["build"])
    rebuilt = {name for name, (old, new) in builds.items() if old and new and old != new}
    return sorted({row["path"] or "" for row in before + after if _short_name(row) in rebuilt})


def _short_name(row: ReportRow) -> str | None:
    return binary_of(row["path"] and row["path"].removesuffix(" (deleted)"))


def _measure(before: EventTotals, after: EventTotals) -> Measure:
    """Chooses what to rank by. Where time is not known, the events themselves are the cost."""
    is_timed = None not in (before["event_seconds"], after["event_seconds"])
    are_jobs = before["whole_job"] and after["whole_job"]
    is_a_level = before["event"] == LIVE_BYTES
    if are_jobs or is_a_level or not (before["elapsed_seconds"] and after["elapsed_seconds"]):
        return "seconds" if is_timed else "period"
    return "cores" if is_timed else "rate"


def _shared_last_components(rows: list[ReportRow]) -> set[str | None]:
    paths = {path for row in rows for path in (row["path"], row.get("file"))}
    return {name for name, count in Counter(map(binary_of, paths)).items() if count > 1}


def _joined(before: list[ReportRow], after: list[ReportRow]) -> Iterator[Difference]:
    """Pairs the rows. Between recordings pids differ, and so may the folders of a build.

    So a path is matched by its last component, unless one report has two paths that end so.
    """
    ambiguous = _shared_last_components(before) | _shared_last_components(after)
    measure = _measure(before[0], after[0])
    joined: dict[tuple[object, ...], Difference] = {}

    def shortened(path: str | None) -> str | None:
        return path if binary_of(path) in ambiguous else binary_of(path)

    def difference_of(row: ReportRow) -> Difference:
        code = row["symbol"], shortened(row["path"]), shortened(row.get("file")), row.get("line")
        start = row.get("label", "").rpartition("+")[2]
        match = (
            code,
            row.get("build"),
            start,
            row.get("comm"),
            row.get("cgroup"),
            row.get("unit"),
            row.get("state"),
        )
        if match not in joined:
            key = cast(ReportKey, {field: row.get(field) for field in _KEY_FIELDS if field in row})
            joined[match] = Difference(key, Side(before[0]), Side(after[0]), measure)
        return joined[match]

    for row in before:
        difference_of(row).before.add(row)
    for row in after:
        difference_of(row).after.add(row)
    yield from joined.values()
