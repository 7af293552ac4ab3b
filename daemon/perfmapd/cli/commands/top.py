"""`perfmapctl top`."""

import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from itertools import count as count_up
from typing import NamedTuple

from perfmapd.cli.arguments import add_inline, add_stack_filters, count, duration, tree_view
from perfmapd.cli.clock import wall_clock
from perfmapd.cli.lookback import Lookback
from perfmapd.cli.shares import tables
from perfmapd.cli.shell import flush_each_line
from perfmapd.cli.sources import Source
from perfmapd.errors import PerfmapdError
from perfmapd.query.rows.reports import ReportRow
from perfmapd.times import SECOND

HELP = "hot processes, their functions, and who calls those, as they happen"
EXAMPLES = [
    "perfmapctl top",
    "perfmapctl top --unit nginx --window 1m",
    "perfmapctl top --count 1 --json",
]
_PRINTED_ROWS = 20


class TopRow(ReportRow):
    """A row of a report, with the number and the time of its round."""

    round: int
    wall_ns: int


class _RoundEnd(NamedTuple):
    """Follows the rows of a round, so that `show` can print it. JSON has none."""

    round: int
    wall_ns: int
    lost: dict[str, int]


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--window", type=duration, default="10s", help="how far back it looks; default 10s")
    add("--interval", type=duration, default="2s", help="how often; default 2s")
    add("--count", type=count, metavar="N", help="print N tables of functions, and end")
    add_inline(parser)
    add_stack_filters(parser)


def ask(arguments: Namespace, source: Source) -> Iterable[TopRow | _RoundEnd]:
    source.progress.stop()
    lookback = Lookback(source, tree_view(arguments), arguments.window)
    is_interactive = sys.stdin.isatty() and sys.stdout.isatty()
    if is_interactive and arguments.count is None and not hasattr(arguments, "json"):
        from perfmapd.cli.live_view import browse  # slow to import

        browse(lookback, arguments.interval / SECOND)
        return []
    flush_each_line()
    return _rounds(lookback, arguments)


def _rounds(lookback: Lookback, arguments: Namespace) -> Iterator[TopRow | _RoundEnd]:
    for number in count_up() if arguments.count is None else range(arguments.count):
        time.sleep(arguments.interval / SECOND if number else 0)
        try:
            status, rows = lookback.ask({})
        except PerfmapdError:
            if number and lookback.has_ended():
                return
            raise
        wall_ns = status["tracked_wall_ns"]
        for row in rows:
            stamped: TopRow = {**row, "round": number, "wall_ns": wall_ns}
            yield stamped
        if not hasattr(arguments, "json"):
            yield _RoundEnd(number, wall_ns, status["lost_by_cause"])
        if not status["recording"]:
            return


def show(rows: Iterable[TopRow | _RoundEnd], arguments: Namespace, source: Source) -> Iterator[str]:
    functions: list[TopRow] = []
    for row in rows:
        if not isinstance(row, _RoundEnd):
            functions.append(row)
            continue
        if row.round:
            yield ""
        yield f"At {wall_clock(row.wall_ns, 1)}"
        yield from tables(functions, row.lost, top=_PRINTED_ROWS)
        functions = []
