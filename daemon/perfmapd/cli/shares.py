"""The tables of a report, one for each event."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from perfmapd.cli.table import Column, Row, column, format_losses, format_pids, table
from perfmapd.escapes import printable


def binary_of(path: str | None) -> str | None:
    return path if path is None else path.rpartition("/")[2] or "[anonymous]"


def _line(row: Row) -> str | None:
    return f"{row['file'].rpartition('/')[2]}:{row['line'] or '?'}" if row["file"] else None


def percent(title: str, field: str) -> Column:
    return Column(title, lambda row: f"{row[field]:.1%}", True)


def decimal(title: str, field: str, sign: str = "") -> Column:
    """A column of seconds or cores."""
    return Column(title, lambda r: None if r[field] is None else f"{r[field]:{sign}z.3f}", True)


_BINARY = Column("BINARY", lambda row: binary_of(row["path"]))
_FUNCTION = Column("FUNCTION", lambda row: row["symbol"] or "(no name)")
_SAMPLES = Column("SAMPLES", lambda row: row["self"], True)

# What names a row, for each thing that a report can be by.
BY_CODE = {
    "function": [_BINARY, _FUNCTION],
    "binary": [Column("BINARY", lambda row: "[anonymous]" if row["path"] == "" else row["path"])],
    "file": [_BINARY, Column("FILE", lambda row: row["file"] or "(no source file)")],
    "line": [_BINARY, Column("LINE", _line), _FUNCTION],
}
BY_OWNER = {
    "process": [column("pid", True), column("comm")],
    "thread": [column("pid", True), column("tid", True), column("comm")],
    "cgroup": [column("cgroup")],
    "unit": [column("unit")],
}
_OBJECT_COLUMNS = [
    percent("SHARE", "share"),
    column("samples", True),
    Column("LATENCY", lambda row: row["latency"] and round(row["latency"]), True),
    Column("PIDS", lambda row: format_pids(row["pids"])),
    column("kind"),
    Column("OBJECT", lambda row: row["object_id"]),
    Column("NAME", lambda row: row["name"] or "(no object)"),
]


def columns(by: str, rows: list[Row]) -> list[Column]:
    """For one event's rows. Those of time are left out if it measures none."""
    if by in BY_OWNER:
        shares, names = [percent("SHARE", "self_share")], BY_OWNER[by]
        times = [decimal("SECONDS", "self_seconds")]
    else:
        shares, names = (
            [percent("SELF", "self_share"), percent("TOTAL", "total_share")],
            BY_CODE[by],
        )
        times = [decimal("SELF(s)", "self_seconds"), decimal("TOTAL(s)", "total_seconds")]
    if not rows or rows[0]["event_seconds"] is None:
        return [*shares, _SAMPLES, *names]
    return [*shares, *times, decimal("CORES", "self_cores"), _SAMPLES, *names]


def format_time(row: Row, prefix: str = "") -> str | None:
    """The CPU time of a row's whole event. `prefix` is that of its fields."""
    seconds, cores, elapsed, unsampled = (
        row[prefix + field]
        for field in ("event_seconds", "event_cores", "elapsed_seconds", "unsampled_share")
    )
    if cores is None:
        return None
    text = f"{seconds:.3f} s of CPU in {elapsed:.3f} s ({cores:.2f} cores)"
    return text + (f", {unsampled:.1%} unsampled" if unsampled else "")


def heading(rows: list[Row], lost: dict[str, int]) -> str:
    """The totals of one event's rows."""
    if not rows:
        return f"No samples; {_losses(lost, rows)}"
    first = rows[0]
    samples = f"{first['event_samples']} samples of {first['event']}"
    unnamed = f"{first['unnamed_share']:.1%} with no name"
    return "; ".join(
        filter(None, [f"{samples}, {unnamed}", _losses(lost, rows), format_time(first)])
    )


def _losses(by_cause: dict[str, int], rows: list[Row]) -> str:
    share = rows[0].get("lost_share") if rows else None
    return f"lost: {format_losses(by_cause)}" + (f", {share:.1%} of all samples" if share else "")


def tables(
    rows: Iterable[Row], lost: dict[str, int], by: str = "function", top: int | None = None
) -> Iterator[str]:
    is_empty = True
    for _, group in groupby(rows, lambda row: row["event"]):
        own = list(group)
        if not is_empty:
            yield ""
        if by == "object":
            yield from _table_of_objects(own, lost, top)
        else:
            yield printable(heading(own, lost))
            yield from table(columns(by, own), own[:top])
        is_empty = False
    if is_empty:
        yield heading([], lost)


def _table_of_objects(rows: list[Row], lost: dict[str, int], top: int | None) -> Iterator[str]:
    astray = sum(row["share"] for row in rows if not row["object_id"])
    is_timed = any(row["latency"] for row in rows)
    shown = [column for column in _OBJECT_COLUMNS if is_timed or column.title != "LATENCY"]
    count = sum(row["samples"] for row in rows)
    title = f"{count} samples of {rows[0]['event']}, {astray:.1%} in no object"
    yield printable(f"{title}; {_losses(lost, rows)}")
    yield from table(shown, rows[:top])
