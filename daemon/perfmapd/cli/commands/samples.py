"""`perfmapctl samples`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator

from perfmapd.cli.arguments import add_lines, add_stack_filters, stack_filters
from perfmapd.cli.clock import wall_clock
from perfmapd.cli.sources import Source
from perfmapd.cli.table import Column, table
from perfmapd.model.units import WAIT_EVENTS
from perfmapd.query.rows.frames import NameFields, PlaceRow
from perfmapd.query.rows.objects import ObjectFields
from perfmapd.query.rows.samples import SAMPLES, SampleRow

HELP = "raw samples, named"
EXAMPLES = ["perfmapctl samples --pid 4242 --since -10s", "perfmapctl samples --json | jq .symbol"]


def add_arguments(parser: ArgumentParser) -> None:
    add_stack_filters(parser)
    add_lines(parser)


def ask(arguments: Namespace, source: Source) -> Iterable[SampleRow]:
    return source.rows(SAMPLES, stack_filters(arguments) | {"lines": arguments.lines})


def format_frame(frame: NameFields) -> str:
    """Formats a frame, with the functions that were inlined there, if it has them."""

    def format_place(place: PlaceRow | NameFields, unnamed: str) -> str:
        where = f" at {place['file']}:{place['line'] or '?'}" if place.get("file") else ""
        return f"{place['symbol'] or unnamed}{where}"

    inlined = (format_place(place, "?") + " (inlined)" for place in frame.get("inlined", ()))
    unnamed = str(frame.get("label") or frame["address"] or frame["path"] or "?")
    return " < ".join([*inlined, format_place(frame, unnamed)])


def format_object(row: ObjectFields) -> str | None:
    if not row.get("object_id"):
        return None
    name = row["object_name"] or ""
    short = name if name.startswith("[") else name.rpartition("/")[2]
    return row["variable"] or f"{short}+{row['object_offset'] or 0:#x}"


def _stack(row: SampleRow) -> str:
    frames = " < ".join(map(format_frame, row["stack"]))
    return f"{frames} < [truncated]" if row["truncated"] else frames


def show(rows: Iterable[SampleRow], arguments: Namespace, source: Source) -> Iterator[str]:
    status = source.status()
    columns: list[Column[SampleRow]] = [
        Column("TIME", lambda row: wall_clock(row["wall_ns"], digits=6)),
        Column("PID", lambda row: row["pid"], True),
        Column("TID", lambda row: row["tid"], True),
        Column("CPU", lambda row: row["cpu"], True),
        Column("COMM", lambda row: row["comm"]),
        Column("EVENT", lambda row: row["event"]),
    ]
    if stack_filters(arguments)["event"] in WAIT_EVENTS:
        columns += [
            Column("STATE", lambda row: row["state"]),
            Column("MS", lambda row: f"{'~' * row['estimated']}{row['period'] / 1e6:.3f}", True),
            Column("WAKER", lambda row: row["waker"]["tid"] if row["waker"] else row["ended_by"]),
        ]
    elif status["data_samples"]:
        columns += [
            Column("ADDRESS", lambda row: row.get("address")),
            Column("PHYSICAL", lambda row: row.get("physical")),
            Column("OBJECT", format_object),
        ]
    columns.append(Column("STACK", _stack))
    return table(columns, rows)
