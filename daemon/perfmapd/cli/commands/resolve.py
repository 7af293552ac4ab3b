from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator

from perfmapd.cli.arguments import add_moment
from perfmapd.cli.sources import Source
from perfmapd.cli.table import Column, Row, column, table

HELP = "what an address meant at a time, or why it has no name"

_COLUMNS = [
    column("address"),
    column("path"),
    Column("SYMBOL", lambda row: row["symbol"] or f"({row['reason']})"),
]


def add_arguments(parser: ArgumentParser) -> None:
    add_moment(parser)
    parser.add_argument("addresses", nargs="+", metavar="ADDRESS", help="in hex")


def ask(arguments: Namespace, source: Source) -> Iterable[Row]:
    parameters = {"pid": arguments.pid, "addresses": arguments.addresses, "at": arguments.at}
    return source.rows("Resolve", parameters)


def show(rows: Iterable[Row], arguments: Namespace, source: Source) -> Iterator[str]:
    return table(_COLUMNS, rows)
