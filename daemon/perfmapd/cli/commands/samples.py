from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator

from perfmapd.cli.arguments import add_filters, filters
from perfmapd.cli.clock import wall_clock
from perfmapd.cli.sources import Source
from perfmapd.cli.table import Column, Row, column, table

HELP = "raw samples, named"


def add_arguments(parser: ArgumentParser) -> None:
    add_filters(parser)


def ask(arguments: Namespace, source: Source) -> Iterable[Row]:
    return source.rows("Samples", filters(arguments))


def _stack(row: Row) -> str:
    return " < ".join(frame["symbol"] or frame["address"] for frame in row["stack"])


def show(rows: Iterable[Row], arguments: Namespace, source: Source) -> Iterator[str]:
    status = source.status()
    columns = [
        Column("TIME", lambda row: wall_clock(status, row["time_ns"], digits=6)),
        column("pid", True),
        column("tid", True),
        column("cpu", True),
        column("comm"),
        column("event"),
        Column("STACK", _stack),
    ]
    return table(columns, rows)
