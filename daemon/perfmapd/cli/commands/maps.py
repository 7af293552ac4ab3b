from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator

from perfmapd.cli.arguments import add_moment
from perfmapd.cli.sources import Source
from perfmapd.cli.table import Column, Row, column, table

HELP = "/proc/PID/maps as it was at a time"
EXAMPLES = ["perfmapctl maps 4242", "perfmapctl maps 4242 --at 14:05"]

_COLUMNS = [
    Column("ADDRESSES", lambda row: f"{row['start'][2:]}-{row['end'][2:]}"),
    column("perms"),
    Column("OFFSET", lambda row: f"{row['offset']:08x}"),
    column("device"),
    column("inode", True),
    column("path"),
]


def add_arguments(parser: ArgumentParser) -> None:
    add_moment(parser)


def ask(arguments: Namespace, source: Source) -> Iterable[Row]:
    return source.rows("Maps", {"pid": arguments.pid, "at": arguments.at})


def show(rows: Iterable[Row], arguments: Namespace, source: Source) -> Iterator[str]:
    rows = list(rows)
    yield from table(_COLUMNS, rows)
    if not all(row["exact"] for row in rows):
        yield "Not exact: some changes up to this moment were lost, or are only inferred."
