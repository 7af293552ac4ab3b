"""`perfmapctl pages`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator

from perfmapd.cli.arguments import add_filters, add_object, filters
from perfmapd.cli.clock import wall_clock
from perfmapd.cli.sources import Source
from perfmapd.cli.table import Column, format_losses, format_pids, format_size, table
from perfmapd.query.rows.objects import PAGES, PageRow

HELP = "sampled pages, and their physical addresses over time"
EXAMPLES = ["perfmapctl pages --pid 4242", "perfmapctl pages --physical 0x1a2b3c000"]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--physical", metavar="ADDRESS", help="only what was in this physical page, in hex"
    )
    add_object(parser)
    add_filters(parser)


def ask(arguments: Namespace, source: Source) -> Iterable[PageRow]:
    own = {"physical": arguments.physical, "object_id": arguments.object}
    return source.rows(PAGES, filters(arguments) | own)


def show(rows: Iterable[PageRow], arguments: Namespace, source: Source) -> Iterator[str]:
    status = source.status()
    columns: list[Column[PageRow]] = [
        Column("OBJECT", lambda row: row["object_id"]),
        Column("OFFSET", lambda row: hex(row["object_offset"]), True),
        Column("PHYSICAL", lambda row: row["physical"], True),
        Column("PAGE", lambda row: format_size(row["page_size"]), True),
        Column("NODE", lambda row: row["node"], True),
        Column("FIRST SEEN", lambda row: wall_clock(row["first_wall_ns"], digits=6)),
        Column("LAST SEEN", lambda row: wall_clock(row["last_wall_ns"], digits=6)),
        Column("SAMPLES", lambda row: row["samples"], True),
        Column("PIDS", lambda row: format_pids(row["pids"])),
        Column("NAME", lambda row: row["name"]),
    ]
    yield from table(columns, rows)
    if status["lost"]:
        yield f"lost: {format_losses(status['lost_by_cause'])}"
