from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator

from perfmapd.cli.arguments import add_filters, filters
from perfmapd.cli.clock import wall_clock
from perfmapd.cli.shares import decimal, percent
from perfmapd.cli.sources import Source
from perfmapd.cli.table import Column, Row, column, table

HELP = "the processes seen, dead ones too"
EXAMPLES = ["perfmapctl ps --since -1h", "perfmapctl ps --unit nginx"]


def add_arguments(parser: ArgumentParser) -> None:
    add_filters(parser)


def ask(arguments: Namespace, source: Source) -> Iterable[Row]:
    return source.rows("Ps", filters(arguments))


def _short(container: str | None) -> str | None:
    return container[:12] if container and len(container) == 64 else container


def show(rows: Iterable[Row], arguments: Namespace, source: Source) -> Iterator[str]:
    status = source.status()
    columns = [
        column("pid", True),
        column("ppid", True),
        Column("STARTED", lambda row: wall_clock(row["started_wall_ns"])),
        Column("ENDED", lambda row: wall_clock(row["ended_wall_ns"])),
        percent("SHARE", "share"),
        decimal("SECONDS", "seconds"),
        column("samples", True),
        *(
            [Column("DATA", lambda row: row["data_samples"], True)]
            if status["data_samples"]
            else []
        ),
        column("uid", True),
        column("unit"),
        Column("CONTAINER", lambda row: _short(row["container_id"])),
        column("comm"),
    ]
    return table(columns, rows)
