"""The tables of a report, one for each event."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby

from perfmapd.cli.table import Column, Row, column, spell_losses, spell_pids, table


def binary_of(path: str | None) -> str | None:
    return path if path is None else path.rpartition("/")[2] or "[anonymous]"


def _line(row: Row) -> str | None:
    return f"{row['file'].rpartition('/')[2]}:{row['line'] or '?'}" if row["file"] else None


def percent(title: str, field: str) -> Column:
    return Column(title, lambda row: f"{row[field]:.1%}", True)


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
    Column("PIDS", lambda row: spell_pids(row["pids"])),
    column("kind"),
    Column("OBJECT", lambda row: row["object_id"]),
    Column("NAME", lambda row: row["name"] or "(no object)"),
]


def columns(by: str) -> list[Column]:
    if by in BY_OWNER:
        return [percent("SHARE", "self_share"), _SAMPLES, *BY_OWNER[by]]
    return [percent("SELF", "self_share"), percent("TOTAL", "total_share"), _SAMPLES, *BY_CODE[by]]


def heading(rows: list[Row]) -> str:
    """Of one event's rows."""
    first = rows[0]
    return (
        f"{first['event_samples']} samples of {first['event']}, "
        f"{first['unnamed_share']:.1%} with no name"
    )


def losses(by_cause: dict[str, int], rows: list[Row]) -> str:
    share = rows[0].get("lost_share") if rows else None
    return f"lost: {spell_losses(by_cause)}" + (f", {share:.1%} of all samples" if share else "")


def tables(
    rows: Iterable[Row], lost: dict[str, int], by: str = "function", top: int | None = None
) -> Iterator[str]:
    describe: Callable[[list[Row], int | None], tuple[str, Iterator[str]]]
    describe = _of_objects if by == "object" else partial(_of_shares, by)
    is_empty = True
    for _, group in groupby(rows, lambda row: row["event"]):
        title, lines = describe(own := list(group), top)
        if not is_empty:
            yield ""
        yield f"{title}; {losses(lost, own)}"
        yield from lines
        is_empty = False
    if is_empty:
        yield f"No samples; {losses(lost, [])}"


def _of_shares(by: str, rows: list[Row], top: int | None) -> tuple[str, Iterator[str]]:
    return heading(rows), table(columns(by), rows[:top])


def _of_objects(rows: list[Row], top: int | None) -> tuple[str, Iterator[str]]:
    astray = sum(row["share"] for row in rows if not row["object_id"])
    is_timed = any(row["latency"] for row in rows)
    shown = [column for column in _OBJECT_COLUMNS if is_timed or column.title != "LATENCY"]
    count = sum(row["samples"] for row in rows)
    title = f"{count} samples of {rows[0]['event']}, {astray:.1%} in no object"
    return title, table(shown, rows[:top])
