"""`perfmapctl replay`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import cast

from perfmapd import locations
from perfmapd.cli.arguments import add_at, pid
from perfmapd.cli.commands.memory import maps
from perfmapd.cli.sources import Source
from perfmapd.errors import UsageError
from perfmapd.escapes import printable
from perfmapd.query.rows.maps import JournalRow, ReplayedRow

HELP = "rebuild maps from a recording's journal, or list the journal's events"
EXAMPLES = [
    "perfmapctl --state-dir ./recording replay",
    "perfmapctl --state-dir ./recording replay 4242 --at mono:81234567890",
    "perfmapctl --state-dir ./recording replay 4242 --events",
]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("pids", type=pid, nargs="*", metavar="PID", help="default: every process")
    choice = parser.add_mutually_exclusive_group().add_argument
    add_at(choice, "default: each process's last moment")
    choice("--events", action="store_true", help="list what the tracker is given instead")


def ask(arguments: Namespace, source: Source) -> Iterable[ReplayedRow | JournalRow]:
    from perfmapd.query import replay_rows  # too slow to import for every command

    if hasattr(arguments, "socket"):
        raise UsageError("a recorder does not serve its journal.\nUse --state-dir instead.")
    directory = getattr(arguments, "state_dir", None)
    if not directory:
        directory = locations.latest_run() or locations.STATE_DIR
        source.say(f"reading {directory}")
    if arguments.events:
        return replay_rows.events(directory, arguments.pids, source.add_note)
    return replay_rows.maps(directory, arguments.pids, arguments.at, source.add_note)


def _show_events(rows: Iterable[JournalRow]) -> Iterator[str]:
    for row in rows:
        fields = " ".join(f"{name}={value}" for name, value in row["fields"].items())
        yield printable(f"{row['time_ns']}  {row['pid'] or '-':>7}  {row['event']:15}  {fields}")


def show(
    rows: Iterable[ReplayedRow | JournalRow], arguments: Namespace, source: Source
) -> Iterator[str]:
    if arguments.events:
        yield from _show_events(cast(Iterable[JournalRow], rows))
        return
    by_pid = groupby(cast(Iterable[ReplayedRow], rows), lambda row: row["pid"])
    for index, (number, own) in enumerate(by_pid):
        if index:
            yield ""
        yield f"pid {number}"
        yield from maps.show(own, arguments, source)
