"""`perfmapctl watch`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator

from perfmapd.cli.arguments import pid, pids
from perfmapd.cli.commands.memory.history import change_line
from perfmapd.cli.shell import flush_each_line
from perfmapd.cli.sources import Source
from perfmapd.query.rows.maps import ChangeRow

HELP = "changes to address spaces, as they happen"
EXAMPLES = ["perfmapctl watch 4242", "perfmapctl watch --json | jq .kind"]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("pids", type=pid, nargs="*", metavar="PID", help="default: every process")
    parser.add_argument("--pid", type=pids, action="extend", default=[], help="the same as PID")


def ask(arguments: Namespace, source: Source) -> Iterable[ChangeRow]:
    source.progress.stop()
    flush_each_line()
    return source.watch(arguments.pids + arguments.pid)


def show(rows: Iterable[ChangeRow], arguments: Namespace, source: Source) -> Iterator[str]:
    return map(change_line, rows)
