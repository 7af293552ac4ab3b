import io
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from itertools import count as count_up

from perfmapd.cli.arguments import add_filters, count, duration, filters
from perfmapd.cli.clock import wall_clock
from perfmapd.cli.lookback import Lookback
from perfmapd.cli.shares import tables
from perfmapd.cli.sources import Source
from perfmapd.cli.table import Row
from perfmapd.errors import PerfmapdError
from perfmapd.times import SECOND

HELP = "hot processes, their functions, and who calls those, as they happen"
EXAMPLES = [
    "perfmapctl top",
    "perfmapctl top --unit nginx --window 1m",
    "perfmapctl top --count 1 --json",
]
_PRINTED_ROWS = 20


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--window", type=duration, default="10s", help="how far back it looks; default 10s")
    add("--interval", type=duration, default="2s", help="how often; default 2s")
    add("--count", type=count, metavar="N", help="print N tables of functions, and end")
    add_filters(parser)


def ask(arguments: Namespace, source: Source) -> Iterable[Row]:
    source.progress.stop()
    lookback = Lookback(source, filters(arguments), arguments.window)
    is_interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if is_interactive and arguments.count is None and not hasattr(arguments, "json"):
        from perfmapd.cli.live_view import browse  # slow to import

        browse(lookback, arguments.interval / SECOND)
        return []
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)
    return _rounds(lookback, arguments)


def _rounds(lookback: Lookback, arguments: Namespace) -> Iterator[Row]:
    """Each ends with a row that has the status, for `show`. JSON has no such rows."""
    for number in count_up() if arguments.count is None else range(arguments.count):
        time.sleep(arguments.interval / SECOND if number else 0)
        try:
            status, rows = lookback.ask({})
        except PerfmapdError:
            if number and lookback.has_ended():
                return
            raise
        stamp = {"round": number, "wall_ns": status["tracked_wall_ns"]}
        yield from (row | stamp for row in rows)
        if not hasattr(arguments, "json"):
            yield stamp | {"status": status}
        if not status["recording"]:
            return


def show(rows: Iterable[Row], arguments: Namespace, source: Source) -> Iterator[str]:
    functions: list[Row] = []
    for row in rows:
        if "status" not in row:
            functions.append(row)
            continue
        if row["round"]:
            yield ""
        yield f"At {wall_clock(row['wall_ns'], 1)}"
        yield from tables(functions, row["status"]["lost_by_cause"], top=_PRINTED_ROWS)
        functions = []
