"""`perfmapctl history`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator

from perfmapd.cli.arguments import add_window, pid
from perfmapd.cli.clock import wall_clock
from perfmapd.cli.sources import Source
from perfmapd.escapes import printable
from perfmapd.query.rows.maps import HISTORY, ChangeRow, HistoryRow
from perfmapd.stack_text import stack_lines

HELP = "every change to a process's address space, or to one address"
EXAMPLES = ["perfmapctl history 4242 --since -5m", "perfmapctl history 4242 0x7f12345678a0"]

_BRIEF_FRAMES = 6
_SIGNS = {"mapped": "+", "unmapped": "-", "protected": "~"}
_WHOLE = {
    "fork": "begins with its parent's mappings",
    "exec": "begins afresh",
    "exit": "",
    "leave": "is no longer being recorded",
    "loss": "changes may be missing, until /proc has been read",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("pid", type=pid, metavar="PID")
    parser.add_argument("address", nargs="?", metavar="ADDRESS", help="in hex")
    add_window(parser.add_argument)


def ask(arguments: Namespace, source: Source) -> Iterable[HistoryRow]:
    names = ("pid", "address", "since", "until")
    return source.rows(HISTORY, {name: getattr(arguments, name) for name in names})


def _what(row: ChangeRow) -> str:
    if not row["effect"]:
        return _WHOLE.get(row["kind"], "")
    words = [f"{_SIGNS[row['effect']]} {row['start'][2:]}-{row['end'][2:]}", row["perms"]]
    if row["moved_from"]:
        words.append(f"from {row['moved_from'][2:]}")
    if row["moved_to"]:
        words.append(f"to {row['moved_to'][2:]}")
    return " ".join(filter(None, [*words, row["path"]]))


def change_line(row: ChangeRow) -> str:
    when = wall_clock(row["wall_ns"], digits=6)
    return printable(f"{when}  {row['pid']:>7}  {row['kind']:14}  {_what(row)}").rstrip()


def show(rows: Iterable[HistoryRow], arguments: Namespace, source: Source) -> Iterator[str]:
    """Prints a line for each change. For one address, its stack follows in full."""
    for row in rows:
        stack = row["stack"] or []
        if arguments.address:
            yield change_line(row)
            yield from (f"    {line}" for line in stack_lines(stack))
        else:
            names = [frame["symbol"] for frame in stack if frame["symbol"]][:_BRIEF_FRAMES]
            yield change_line(row) + (printable(f"  by {' < '.join(names)}") if names else "")
