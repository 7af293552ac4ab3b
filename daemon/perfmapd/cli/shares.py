"""The tables of a report, one for each event."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import TypeVar, cast

from perfmapd.cli.table import (
    Column,
    format_cmdline,
    format_losses,
    format_pids,
    format_size,
    table,
)
from perfmapd.escapes import printable
from perfmapd.model.units import BYTE_EVENTS, OFF_CPU, WAIT_EVENTS, WALL
from perfmapd.query.rows import Row
from perfmapd.query.rows.objects import ObjectRow
from perfmapd.query.rows.reports import EventTotals, ReportKey, ReportRow

_EventRow = TypeVar("_EventRow", ReportRow, ObjectRow)
_Row = TypeVar("_Row", bound=ReportRow | ObjectRow)
SEE_ALL = "`-n 0` shows all"


def binary_of(path: str | None) -> str | None:
    return path if path is None else path.rpartition("/")[2] or "[anonymous]"


def function_of(row: ReportKey) -> str | None:
    """Gives what a row's function goes by, as `--callers` takes it."""
    return row["symbol"] or row.get("label")


def _line(row: ReportKey) -> str | None:
    return f"{row['file'].rpartition('/')[2]}:{row['line'] or '?'}" if row["file"] else None


def percent(title: str, share: Callable[[Row], float]) -> Column[Row]:
    """Makes a column of shares."""
    return Column(title, lambda row: f"{share(row):.1%}", True)


def decimal(title: str, value: Callable[[Row], float | None], sign: str = "") -> Column[Row]:
    """Makes a column of seconds or cores."""

    def cell(row: Row) -> str | None:
        number = value(row)
        return None if number is None else f"{number:{sign}z.3f}"

    return Column(title, cell, True)


def key_columns(
    columns: list[Column[ReportKey]], key: Callable[[Row], ReportKey]
) -> list[Column[Row]]:
    """Makes columns that name a report's row serve for any row that has such a key."""

    def adapted(column: Column[ReportKey]) -> Column[Row]:
        return Column(column.title, lambda row: column.cell(key(row)), column.is_number)

    return list(map(adapted, columns))


_BINARY: Column[ReportKey] = Column("BINARY", lambda row: binary_of(row["path"]))
_FUNCTION: Column[ReportKey] = Column("FUNCTION", lambda row: function_of(row) or "(no name)")
_COMM: Column[ReportKey] = Column("COMM", lambda row: row["comm"])

# What names a row, for each thing that a report can be by.
BY_CODE: dict[str, list[Column[ReportKey]]] = {
    "function": [_BINARY, _FUNCTION],
    "binary": [Column("BINARY", lambda row: "[anonymous]" if row["path"] == "" else row["path"])],
    "file": [_BINARY, Column("FILE", lambda row: row["file"] or "(no source file)")],
    "line": [_BINARY, Column("LINE", _line), _FUNCTION],
}
BY_OWNER: dict[str, list[Column[ReportKey]]] = {
    "process": [
        Column("PID", lambda row: row["pid"], True),
        _COMM,
        Column("COMMAND", lambda row: format_cmdline(row["cmdline"])),
    ],
    "comm": [_COMM],
    "thread": [
        Column("PID", lambda row: row["pid"], True),
        Column("TID", lambda row: row["tid"], True),
        _COMM,
    ],
    "cgroup": [Column("CGROUP", lambda row: row["cgroup"])],
    "unit": [Column("UNIT", lambda row: row["unit"])],
    "state": [Column("STATE", lambda row: row["state"])],
}
_OBJECT_COLUMNS: list[Column[ObjectRow]] = [
    percent("SHARE", lambda row: row["share"]),
    Column("SAMPLES", lambda row: row["samples"], True),
    Column("LATENCY", lambda row: row["latency"] and round(row["latency"]), True),
    Column("PIDS", lambda row: format_pids(row["pids"])),
    Column("KIND", lambda row: row["kind"]),
    Column("OBJECT", lambda row: row["object_id"]),
    Column("NAME", lambda row: row["name"] or "(no object)"),
]


def per_second(event: str) -> str:
    """Names what a second of an event's time each second amounts to."""
    return "threads" if event in WAIT_EVENTS else "cores"


def columns(by: str, rows: Sequence[ReportRow]) -> list[Column[ReportRow]]:
    """Gives the columns for one event's rows. Those of time are left out if it measures none."""
    shown: list[Column[ReportRow]]
    times: list[Column[ReportRow]]
    if by in BY_OWNER:
        shown = [percent("SHARE", lambda row: row["self_share"])]
        times = [decimal("SECONDS", lambda row: row["self_seconds"])]
    else:
        shown = [
            percent("SELF", lambda row: row["self_share"]),
            percent("TOTAL", lambda row: row["total_share"]),
        ]
        times = [
            decimal("SELF(s)", lambda row: row["self_seconds"]),
            decimal("TOTAL(s)", lambda row: row["total_seconds"]),
        ]
    if rows and rows[0]["event_seconds"] is not None:
        shown += [
            *times,
            decimal(per_second(rows[0]["event"]).upper(), lambda row: row["self_cores"]),
        ]
    if rows and "self_bytes" in rows[0]:
        shown.append(Column("BYTES", lambda row: format_size(row["self_bytes"]), True))
        if by not in BY_OWNER:
            shown.append(Column("TOTAL(B)", lambda row: format_size(row["total_bytes"]), True))
    else:
        shown.append(Column("SAMPLES", lambda row: row["self"], True))
    *others, last = (BY_OWNER | BY_CODE)[by]
    if rows and "depth" in rows[0]:
        last = _indented(last)
    return shown + key_columns([*others, last], lambda row: row)


def _indented(column: Column[ReportKey]) -> Column[ReportKey]:
    return Column(column.title, lambda row: f"{'  ' * row['depth']}{column.cell(row) or '-'}")


def format_time(totals: EventTotals) -> str | None:
    """Describes the time of a whole event, if it measures any."""
    seconds, cores = totals["event_seconds"], totals["event_cores"]
    if seconds is None or cores is None:
        return None
    what = {OFF_CPU: "off the CPU", WALL: "of threads' time"}.get(totals["event"], "of CPU")
    rate = f"{cores:.2f} {per_second(totals['event'])}"
    text = f"{seconds:.3f} s {what} in {totals['elapsed_seconds']:.3f} s ({rate})"
    unsampled = totals["unsampled_share"]
    return text + (f", {unsampled:.1%} unsampled" if unsampled else "")


def format_amount(totals: EventTotals) -> str:
    if totals["event"] in BYTE_EVENTS:
        return f"{format_size(totals['event_period'])} of {totals['event']}"
    return f"{totals['event_samples']} samples of {totals['event']}"


def heading(rows: Sequence[ReportRow], lost: dict[str, int], missing: str = "samples") -> str:
    """Describes the totals of one event's rows."""
    losses = f"lost: {format_losses(lost)}"
    if not rows:
        return f"No {missing}; {losses}"
    totals = rows[0]
    samples = format_amount(totals)
    unnamed = f"{totals['unnamed_share']:.1%} with no name"
    if totals["lost_share"]:
        losses += f", {totals['lost_share']:.1%} of all samples"
    return "; ".join(filter(None, [f"{samples}, {unnamed}", losses, format_time(totals)]))


def _by_event(
    rows: Iterable[_EventRow],
    lost: dict[str, int],
    lines_of: Callable[[list[_EventRow]], Iterable[str]],
    missing: str = "samples",
) -> Iterator[str]:
    """Yields the lines for each event's rows, with a blank one between."""
    is_empty = True
    for _, group in groupby(rows, lambda row: row["event"]):
        if not is_empty:
            yield ""
        yield from lines_of(list(group))
        is_empty = False
    if is_empty:
        yield heading([], lost, missing)


def first_rows(rows: Iterable[_EventRow], top: int | None) -> Iterator[_EventRow]:
    """Keeps so many rows of each event, or all for None or 0."""
    for _, own in groupby(rows, lambda row: row["event"]):
        yield from _top_rows(list(own), top or None)


def _top_rows(rows: list[_Row], top: int | None) -> list[_Row]:
    """Keeps the first of one event's rows or, of a tree, the heaviest in their order."""
    if not (rows and "depth" in rows[0]):
        return rows[:top]
    totals = [row["total_share"] for row in cast(list[ReportRow], rows)]
    heaviest = sorted(range(len(rows)), key=lambda index: -totals[index])[:top]
    return [rows[index] for index in sorted(heaviest)]


def _top_table(
    shown: list[Column[_EventRow]], rows: list[_EventRow], top: int | None, cure: str | None
) -> Iterator[str]:
    yield from table(shown, kept := _top_rows(rows, top))
    if left := len(rows) - len(kept):
        more = f"… and {left:,} more {'rows' if left > 1 else 'row'}"
        yield f"{more}. {cure}" if cure else more


def tables(
    rows: Iterable[ReportRow],
    lost: dict[str, int],
    by: str = "function",
    top: int | None = None,
    cure: str | None = None,
    missing: str = "samples",
) -> Iterator[str]:
    """Yields the lines of a report, with at most `top` rows for each event.

    `cure` says how to see the other rows, and `missing` what there is none of if there are no rows.
    """

    def lines_of(own: list[ReportRow]) -> Iterator[str]:
        yield printable(heading(own, lost))
        yield from _top_table(columns(by, own), own, top, cure)

    return _by_event(rows, lost, lines_of, missing)


def object_tables(
    rows: Iterable[ObjectRow], lost: dict[str, int], top: int | None
) -> Iterator[str]:
    """Yields the lines of `report --by object`."""

    def lines_of(own: list[ObjectRow]) -> Iterator[str]:
        unplaced = sum(row["share"] for row in own if not row["object_id"])
        is_timed = any(row["latency"] for row in own)
        shown = [column for column in _OBJECT_COLUMNS if is_timed or column.title != "LATENCY"]
        count = sum(row["samples"] for row in own)
        title = f"{count} samples of {own[0]['event']}, {unplaced:.1%} in no object"
        yield printable(f"{title}; lost: {format_losses(lost)}")
        yield from _top_table(shown, own, top, SEE_ALL)

    return _by_event(rows, lost, lines_of)
