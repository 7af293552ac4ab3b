"""`perfmapctl maps`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator

from perfmapd.cli.arguments import add_moment
from perfmapd.cli.sources import Source
from perfmapd.cli.table import Column, table
from perfmapd.query.rows.maps import MAPS, MappingRow

HELP = "/proc/PID/maps as it was at a time"
EXAMPLES = ["perfmapctl maps 4242", "perfmapctl maps 4242 --at 14:05"]

_COLUMNS: list[Column[MappingRow]] = [
    Column("ADDRESSES", lambda row: f"{row['start'][2:]}-{row['end'][2:]}"),
    Column("PERMS", lambda row: row["perms"]),
    Column("OFFSET", lambda row: f"{row['offset']:08x}"),
    Column("DEVICE", lambda row: row["device"]),
    Column("INODE", lambda row: row["inode"], True),
    Column("PATH", lambda row: row["path"]),
]


def add_arguments(parser: ArgumentParser) -> None:
    add_moment(parser)


def ask(arguments: Namespace, source: Source) -> Iterable[MappingRow]:
    return source.rows(MAPS, {"pid": arguments.pid, "at": arguments.at})


def show(rows: Iterable[MappingRow], arguments: Namespace, source: Source) -> Iterator[str]:
    rows = list(rows)
    yield from table(_COLUMNS, rows)
    if not all(row["exact"] for row in rows):
        yield "Not exact: some changes up to this moment were lost, or are only inferred."
