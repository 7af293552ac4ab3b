"""`perfmapctl ps`."""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator

from perfmapd.cli.arguments import add_filters, filters
from perfmapd.cli.clock import wall_clock
from perfmapd.cli.shares import decimal, percent
from perfmapd.cli.sources import Source
from perfmapd.cli.table import Column, format_cmdline, table
from perfmapd.query.rows.reports import PS, ProcessRow

HELP = "the processes seen, dead ones too"
EXAMPLES = ["perfmapctl ps --since -1h", "perfmapctl ps --unit nginx"]


def add_arguments(parser: ArgumentParser) -> None:
    add_filters(parser)


def ask(arguments: Namespace, source: Source) -> Iterable[ProcessRow]:
    return source.rows(PS, filters(arguments))


def _short(text: str | None, mark: str = "") -> str | None:
    """Cuts a container's id to 12 digits, as Docker does."""
    return text and re.sub(r"\b([0-9a-f]{12})[0-9a-f]{52}\b", rf"\1{mark}", text)


def show(rows: Iterable[ProcessRow], arguments: Namespace, source: Source) -> Iterator[str]:
    status = source.status()
    columns: list[Column[ProcessRow]] = [
        Column("PID", lambda row: row["pid"], True),
        Column("PPID", lambda row: row["ppid"], True),
        Column("STARTED", lambda row: wall_clock(row["started_wall_ns"])),
        Column("ENDED", lambda row: wall_clock(row["ended_wall_ns"])),
        percent("SHARE", lambda row: row["share"]),
        decimal("SECONDS", lambda row: row["seconds"]),
        Column("SAMPLES", lambda row: row["samples"], True),
    ]
    if status["data_samples"]:
        columns.append(Column("DATA", lambda row: row["data_samples"], True))
    columns += [
        Column("UID", lambda row: row["uid"], True),
        Column("UNIT", lambda row: _short(row["unit"], "*")),
        Column("CONTAINER", lambda row: _short(row["container_id"])),
        Column("COMM", lambda row: row["comm"]),
        Column("COMMAND", lambda row: format_cmdline(row["cmdline"])),
    ]
    return table(columns, rows)
