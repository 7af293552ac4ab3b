"""`perfmapctl crashes`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from typing import Any

from perfmapd.cli.arguments import add_filters, add_lines, filters
from perfmapd.cli.clock import wall_clock
from perfmapd.cli.commands.memory.leaks import leak_lines
from perfmapd.cli.sources import Source
from perfmapd.escapes import printable
from perfmapd.query.rows.frames import FrameRow
from perfmapd.query.rows.maps import CRASHES, CrashRow, LeakRow
from perfmapd.stack_text import stack_lines
from perfmapd.times import format_duration

HELP = "each process that a fault, an abort or the OOM killer ended, and why"
EXAMPLES = ["perfmapctl crashes --since -1d", "perfmapctl crashes --unit nginx --lines"]


def add_arguments(parser: ArgumentParser) -> None:
    add_filters(parser, by_event=False)
    add_lines(parser)


def ask(arguments: Namespace, source: Source) -> Iterable[CrashRow]:
    return source.rows(CRASHES, filters(arguments) | {"lines": arguments.lines})


def _stack(title: str, stack: list[FrameRow] | None) -> Iterator[str]:
    yield printable(f"  {title}" + (":" if stack else ", with no stack taken"))
    yield from (f"    {line}" for line in stack_lines(stack or []))


def _change_lines(row: CrashRow, verb: str) -> Iterator[str]:
    """Describes the change that is in the row's fields of this name."""
    fields: dict[str, Any] = dict(row)
    stack, time_ns, tid, name = (fields[f"{verb}_{end}"] for end in ("by", "ns", "tid", "thread"))
    if time_ns:
        earlier = format_duration(row["time_ns"] - time_ns)
        thread = f" by thread {tid} ({name})" if tid else ""
        yield from _stack(f"{verb.capitalize()} {earlier} earlier{thread}", stack)


def _leaks(title: str, rows: list[LeakRow]) -> Iterator[str]:
    if rows:
        yield f"  {title}:"
    yield from (f"    {line}" for row in rows for line in leak_lines(row))


def crash_lines(row: CrashRow) -> Iterator[str]:
    signal = row["signal"]
    if row["fatal_signal"] != signal:
        signal += f", whose handler raised {row['fatal_signal']}"
    yield printable(f"{wall_clock(row['wall_ns'])}  pid {row['pid']} ({row['comm']}): {signal}")
    yield printable(f"  {row['explanation'][0].upper()}{row['explanation'][1:]}.")
    if not row["exact"]:
        yield "  Some changes to its map were not seen, so this may not be the latest."
    if row["tid"]:
        yield from _stack(f"In thread {row['tid']} ({row['thread']})", row["stack"])
    for verb in ("unmapped", "protected", "mapped"):
        yield from _change_lines(row, verb)
    yield from _leaks("Its largest stacks", row["largest"])
    yield from _leaks("Those that grew most at the end", row["growing"])


def show(rows: Iterable[CrashRow], arguments: Namespace, source: Source) -> Iterator[str]:
    count = 0
    for count, row in enumerate(rows, 1):
        if count > 1:
            yield ""
        yield from crash_lines(row)
    if not count:
        yield "No crash was recorded"
