"""`perfmapctl leaks`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from typing import cast

from perfmapd.cli.arguments import add_at, add_frames, add_lines, add_since, pid
from perfmapd.cli.sources import Source
from perfmapd.cli.table import Column, format_size, table
from perfmapd.errors import UsageError
from perfmapd.query.rows.maps import GROWTH, LEAKS, GrowthRow, LeakRow
from perfmapd.stack_text import stack_lines
from perfmapd.times import format_duration

HELP = "memory that is still mapped, by the stack that mapped it; or processes by their growth"
EXAMPLES = [
    "perfmapctl leaks --since -1h",
    "perfmapctl leaks 4242",
    "perfmapctl leaks 4242 --since -10m --frames python",
]

_MAX_STACKS = 10
_REASONS = {
    "earlier": "mapped before the recording began",
    "start-up": "mapped by exec and the dynamic loader",
    "stack": "the main thread's stack",
    "skipped": "no stack: its calls were over the budget, or were not seen",
    "expired": "no stack: it has expired",
    "hidden": "mapped while the process was not yours",
    "not-taken": "no stack was taken",
}


def _signed_size(size: int) -> str:
    return f"{'-' if size < 0 else '+'}{format_size(abs(size))}"


_GROWTH_COLUMNS: list[Column[GrowthRow]] = [
    Column("GROWTH", lambda row: _signed_size(row["growth_bytes"]), True),
    Column("IN", lambda row: format_duration(row["elapsed_ns"]), True),
    Column("ACCESSIBLE", lambda row: format_size(_accessible(row)), True),
    Column("RESERVED", lambda row: format_size(row["reserved_bytes"]), True),
    Column("MAPPINGS", lambda row: row["mappings"], True),
    Column("PID", lambda row: row["pid"], True),
    Column("COMM", lambda row: row["comm"]),
]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("pid", type=pid, nargs="?", metavar="PID", help="default: rank them all")
    add_at(parser.add_argument, "default: now, or its last moment")
    add_since(parser.add_argument, "only what was mapped from then on")
    add_frames(parser)
    add_lines(parser)


def ask(arguments: Namespace, source: Source) -> Iterable[LeakRow | GrowthRow]:
    if arguments.pid:
        names = ("pid", "at", "since", "lines", "frames")
        return source.rows(LEAKS, {name: getattr(arguments, name) for name in names})
    if arguments.frames or arguments.lines:
        raise UsageError("--frames and --lines are for the stacks of one process.\nGive its PID.")
    return source.rows(GROWTH, {"since": arguments.since, "until": arguments.at})


def _accessible(row: LeakRow | GrowthRow) -> int:
    return row["bytes"] - row["reserved_bytes"]


def _sizes(rows: list[LeakRow]) -> str:
    count, reserved = (sum(row[field] for row in rows) for field in ("mappings", "reserved_bytes"))
    text = f"{format_size(sum(map(_accessible, rows)))} in {count} mapping{'s' * (count != 1)}"
    if rows and rows[0]["touched_bytes"] is not None:
        text += f", {format_size(sum(row['touched_bytes'] or 0 for row in rows))} touched"
    return text + (f", and {format_size(reserved)} reserved" if reserved else "")


def leak_lines(row: LeakRow) -> Iterator[str]:
    """Yields a heading, and under it the stack or the reason that there is none."""
    caveat = "" if row["exact"] else " (not exact)"
    yield f"{_sizes([row])}; oldest {format_duration(row['age_ns'])}{caveat}"
    if row["reason"]:
        yield f"    ({_REASONS[row['reason']]})"
    else:
        lines = stack_lines(row["stack"] or []) or ["(no frame of those kinds)"]
        yield from (f"    {line}" for line in lines)


def show(
    rows: Iterable[LeakRow | GrowthRow], arguments: Namespace, source: Source
) -> Iterator[str]:
    if not arguments.pid:
        yield from table(_GROWTH_COLUMNS, cast(Iterable[GrowthRow], rows))
        return
    leaks = sorted(cast(Iterable[LeakRow], rows), key=_accessible, reverse=True)
    yield f"pid {arguments.pid} has {_sizes(leaks)}"
    for row in leaks[:_MAX_STACKS]:
        yield ""
        yield from leak_lines(row)
    if rest := leaks[_MAX_STACKS:]:
        yield ""
        yield f"{_sizes(rest)}, from {len(rest)} more stacks. --json has them all"
