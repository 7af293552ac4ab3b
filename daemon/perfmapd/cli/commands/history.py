"""`perfmapctl history`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator

from perfmapd.cli.arguments import add_window, pid
from perfmapd.cli.clock import wall_clock
from perfmapd.cli.sources import Source
from perfmapd.escapes import printable
from perfmapd.query.rows import HISTORY, ChangeRow

HELP = "every change to a process's address space, or to one address"
EXAMPLES = ["perfmapctl history 4242 --since -5m", "perfmapctl history 4242 0x7f12345678a0"]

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


def ask(arguments: Namespace, source: Source) -> Iterable[ChangeRow]:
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


def show(rows: Iterable[ChangeRow], arguments: Namespace, source: Source) -> Iterator[str]:
    """Prints a line at a time, with no table to fill, since `watch` shows these rows too."""
    for row in rows:
        when = wall_clock(row["wall_ns"], digits=6)
        yield printable(f"{when}  {row['pid']:>7}  {row['kind']:14}  {_what(row)}").rstrip()
