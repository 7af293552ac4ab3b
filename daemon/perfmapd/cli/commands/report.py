from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from itertools import groupby

from perfmapd.cli.arguments import add_filters, filters
from perfmapd.cli.commands.status import spell_losses
from perfmapd.cli.sources import Source
from perfmapd.cli.table import Column, Row, table

HELP = "functions by self and total share"

_COLUMNS = [
    Column("SELF", lambda row: f"{row['self_share']:.1%}", True),
    Column("TOTAL", lambda row: f"{row['total_share']:.1%}", True),
    Column("SAMPLES", lambda row: row["self"], True),
    Column("FILE", lambda row: _file(row["path"])),
    Column("FUNCTION", lambda row: row["symbol"] or "(no name)"),
]


def _file(path: str | None) -> str | None:
    return path if path is None else path.rpartition("/")[2] or "[anonymous]"


def add_arguments(parser: ArgumentParser) -> None:
    add_filters(parser)


def ask(arguments: Namespace, source: Source) -> Iterable[Row]:
    return source.rows("Report", filters(arguments))


def show(rows: Iterable[Row], arguments: Namespace, source: Source) -> Iterator[str]:
    return tables(rows, source.status()["lost_by_cause"])


def tables(rows: Iterable[Row], lost: dict[str, int], top: int | None = None) -> Iterator[str]:
    """One for each event."""
    is_empty = True
    for event, group in groupby(rows, lambda row: row["event"]):
        functions = list(group)
        count = sum(row["self"] for row in functions)
        unnamed = sum(row["self_share"] for row in functions if not row["symbol"])
        if not is_empty:
            yield ""
        yield f"{count} samples of {event}, {unnamed:.1%} with no name; lost: {spell_losses(lost)}"
        yield from table(_COLUMNS, functions[:top])
        is_empty = False
    if is_empty:
        yield f"No samples; lost: {spell_losses(lost)}"
