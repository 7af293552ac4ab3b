from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby

from perfmapd.cli.arguments import add_filters, filters
from perfmapd.cli.commands.status import spell_losses
from perfmapd.cli.sources import Source
from perfmapd.cli.table import Column, Row, column, spell_pids, table

HELP = "functions by self and total share, or memory objects by theirs"

_COLUMNS = [
    Column("SELF", lambda row: f"{row['self_share']:.1%}", True),
    Column("TOTAL", lambda row: f"{row['total_share']:.1%}", True),
    Column("SAMPLES", lambda row: row["self"], True),
    Column("FILE", lambda row: _file(row["path"])),
    Column("FUNCTION", lambda row: row["symbol"] or "(no name)"),
]


def _file(path: str | None) -> str | None:
    return path if path is None else path.rpartition("/")[2] or "[anonymous]"


_OBJECT_COLUMNS = [
    Column("SHARE", lambda row: f"{row['share']:.1%}", True),
    column("samples", True),
    Column("LATENCY", lambda row: row["latency"] and round(row["latency"]), True),
    Column("PIDS", lambda row: spell_pids(row["pids"])),
    column("kind"),
    Column("OBJECT", lambda row: row["object_id"]),
    Column("NAME", lambda row: row["name"] or "(no object)"),
]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--by", choices=("function", "object"), help="object needs a recording made with --data"
    )
    add_filters(parser)


def ask(arguments: Namespace, source: Source) -> Iterable[Row]:
    return source.rows("Objects" if arguments.by == "object" else "Report", filters(arguments))


def show(rows: Iterable[Row], arguments: Namespace, source: Source) -> Iterator[str]:
    lost = source.status()["lost_by_cause"]
    return _tables(rows, lost, _of_objects) if arguments.by == "object" else tables(rows, lost)


def tables(rows: Iterable[Row], lost: dict[str, int], top: int | None = None) -> Iterator[str]:
    return _tables(rows, lost, partial(_of_functions, top))


def _of_functions(top: int | None, rows: list[Row]) -> tuple[int, str, Iterator[str]]:
    unnamed = sum(row["self_share"] for row in rows if not row["symbol"])
    count = sum(row["self"] for row in rows)
    return count, f"{unnamed:.1%} with no name", table(_COLUMNS, rows[:top])


def _of_objects(rows: list[Row]) -> tuple[int, str, Iterator[str]]:
    astray = sum(row["share"] for row in rows if not row["object_id"])
    is_timed = any(row["latency"] for row in rows)
    columns = [column for column in _OBJECT_COLUMNS if is_timed or column.title != "LATENCY"]
    return sum(row["samples"] for row in rows), f"{astray:.1%} in no object", table(columns, rows)


def _tables(
    rows: Iterable[Row],
    lost: dict[str, int],
    describe: Callable[[list[Row]], tuple[int, str, Iterator[str]]],
) -> Iterator[str]:
    """One for each event."""
    is_empty = True
    for event, group in groupby(rows, lambda row: row["event"]):
        count, unknown, lines = describe(list(group))
        if not is_empty:
            yield ""
        yield f"{count} samples of {event}, {unknown}; lost: {spell_losses(lost)}"
        yield from lines
        is_empty = False
    if is_empty:
        yield f"No samples; lost: {spell_losses(lost)}"
