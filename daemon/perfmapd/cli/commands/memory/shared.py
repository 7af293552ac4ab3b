"""`perfmapctl shared`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator

from perfmapd.cli.arguments import add_filters, add_object, count, filters
from perfmapd.cli.sources import Source
from perfmapd.cli.table import Column, format_losses, format_size, table
from perfmapd.escapes import printable
from perfmapd.query.rows import Row
from perfmapd.query.rows.objects import SHARED, AccessorRow, OffsetRow, SharedRow, SharerRow

HELP = "memory objects that several processes map or access"
EXAMPLES = ["perfmapctl shared --comm postgres", "perfmapctl shared --by cacheline --top 5"]

_DETAILED_OBJECTS = 3


def _name(row: SharedRow) -> str:
    return row["name"] + ("" if row["shmid"] is None else f" (id {row['shmid']})")


def _places(row: SharerRow) -> str:
    return ", ".join(
        f"{place['start'][2:]}-{place['end'][2:]}"
        + (f" from {place['object_offset']:#x}" if place["object_offset"] else "")
        for place in row["mappings"]
    )


def _function(row: AccessorRow) -> str:
    file = (row["path"] or "").rpartition("/")[2]
    return row["symbol"] or (f"(in {file})" if file else "(no name)")


def _functions(row: OffsetRow) -> str:
    return ", ".join(f"{_function(f)} {f['samples']}" for f in row["functions"][:3])


_OBJECTS: list[Column[SharedRow]] = [
    Column("SAMPLES", lambda row: row["samples"], True),
    Column("MAPPED BY", lambda row: len(row["pids"]), True),
    Column("TOUCHED BY", lambda row: len(row["touched_by"]), True),
    Column("SIZE", lambda row: format_size(row["size"]), True),
    Column("KIND", lambda row: row["kind"]),
    Column("OBJECT", lambda row: row["object_id"]),
    Column("NAME", _name),
]
_PROCESSES: list[Column[SharerRow]] = [
    Column("SAMPLES", lambda row: row["samples"], True),
    Column("PID", lambda row: row["pid"], True),
    Column("COMM", lambda row: row["comm"]),
    Column("AT", _places),
]
_FUNCTIONS: list[Column[AccessorRow]] = [
    Column("SAMPLES", lambda row: row["samples"], True),
    Column("FUNCTION", _function),
]
_OFFSETS: list[Column[OffsetRow]] = [
    Column("SAMPLES", lambda row: row["samples"], True),
    Column("OFFSET", lambda row: hex(row["object_offset"]), True),
    Column("PROCESSES", lambda row: len(row["pids"]), True),
    Column("FUNCTIONS", _functions),
]


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--by", choices=("page", "cacheline"), help="how offsets are counted (default page)")
    add("--top", type=count, metavar="N", help="this many of the hottest offsets (default 20)")
    add_object(parser)
    add_filters(parser)


def ask(arguments: Namespace, source: Source) -> Iterable[SharedRow]:
    own = {"by": arguments.by, "top": arguments.top, "object_id": arguments.object}
    return source.rows(SHARED, filters(arguments) | own)


def _indented(columns: list[Column[Row]], rows: list[Row]) -> list[str]:
    return ["  " + line for line in table(columns, rows)] if rows else []


def show(rows: Iterable[SharedRow], arguments: Namespace, source: Source) -> Iterator[str]:
    objects, lost = list(rows), format_losses(source.status()["lost_by_cause"])
    yield f"{len(objects)} shared {'object' if len(objects) == 1 else 'objects'}; lost: {lost}"
    if objects:
        yield from table(_OBJECTS, objects)
    for row in objects[:_DETAILED_OBJECTS]:
        if row["samples"] or arguments.object:
            yield from ("", f"{printable(_name(row))}, {row['object_id']}")
            yield from _indented(_PROCESSES, row["processes"])
            yield from _indented(_FUNCTIONS, row["functions"])
            yield from _indented(_OFFSETS, row["hottest"])
