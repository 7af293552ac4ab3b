"""`perfmapctl resolve`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator

from perfmapd.cli.arguments import add_lines, add_moment
from perfmapd.cli.commands.samples import format_frame, format_object
from perfmapd.cli.sources import Source
from perfmapd.cli.table import Column, table
from perfmapd.query.rows.maps import RESOLVE, ResolutionRow
from perfmapd.stack_text import stack_lines

HELP = "what an address meant at a time, or why it has no name"
EXAMPLES = [
    "perfmapctl resolve 4242 0x7f12345678a0 --at -30s",
    "perfmapctl resolve 4242 0x401136 --lines",
]

_COLUMNS: list[Column[ResolutionRow]] = [
    Column("ADDRESS", lambda row: row["address"]),
    Column("PATH", lambda row: row["path"]),
    Column("OBJECT", format_object),
    Column("SYMBOL", lambda row: _name(row) if row["symbol"] else f"({row['reason']})"),
]


def _name(row: ResolutionRow) -> str:
    return format_frame(row) + (" (backdated)" if row["backdated"] else "")


def add_arguments(parser: ArgumentParser) -> None:
    add_moment(parser)
    parser.add_argument("addresses", nargs="+", metavar="ADDRESS", help="in hex")
    add_lines(parser)


def ask(arguments: Namespace, source: Source) -> Iterable[ResolutionRow]:
    parameters = {"pid": arguments.pid, "addresses": arguments.addresses, "at": arguments.at}
    return source.rows(RESOLVE, parameters | {"lines": arguments.lines})


def show(rows: Iterable[ResolutionRow], arguments: Namespace, source: Source) -> Iterator[str]:
    lines = table(_COLUMNS, rows := list(rows))
    yield next(lines)
    for line, row in zip(lines, rows, strict=True):
        yield line
        for title, stack in (("unmapped by", row["unmapped_by"]), ("mapped by", row["mapped_by"])):
            if stack:
                yield f"  {title}:"
                yield from (f"    {frame}" for frame in stack_lines(stack))
