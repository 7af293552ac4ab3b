"""`perfmapctl report`."""

import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from typing import cast

from perfmapd.cli.arguments import add_inline, add_stack_filters, count, filters, tree_view
from perfmapd.cli.shares import BY_CODE, BY_OWNER, SEE_ALL, first_rows, object_tables, tables
from perfmapd.cli.sources import Source
from perfmapd.errors import UsageError
from perfmapd.query.rows.objects import OBJECTS, ObjectRow
from perfmapd.query.rows.reports import REPORT, ReportRow

HELP = "self and total shares of functions, lines, processes, units or memory objects"
EXAMPLES = [
    "perfmapctl report --since -5m",
    "perfmapctl report --by unit",
    "perfmapctl report -n 10 --sort total",
    "perfmapctl report --tree --callees handle_request",
    "perfmapctl report --pid 4242 --callers malloc",
    "perfmapctl report --comm postgres --by line",
    "perfmapctl report --comm gunicorn --frames python",
    "perfmapctl report --pid 4242 --wall --under handle_request",
]
_SPARE_LINES, _MIN_ROWS, _MIN_IN_TREE = 8, 15, 100


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--by",
        choices=(*BY_CODE, *BY_OWNER, "object"),
        default="function",
        help="file and line need debug information, and object a recording made with --data",
    )
    calls = parser.add_mutually_exclusive_group()
    calls.add_argument(
        "--callers", metavar="FUNCTION", help="those that call it; part of a name will do"
    )
    calls.add_argument("--callees", metavar="FUNCTION", help="those that it calls")
    add = parser.add_argument
    add(
        "--tree", action="store_true", help="print the call tree, or that of --callers or --callees"
    )
    add("--sort", choices=("self", "total"), help="rank by a row's own time, or with its callees'")
    add(
        "-n",
        "--top",
        type=count,
        metavar="N",
        help="only the top N rows, or all for 0. The default is all, or on a terminal a screenful",
    )
    add_inline(parser)
    add_stack_filters(parser)


def ask(arguments: Namespace, source: Source) -> Iterable[ReportRow | ObjectRow]:
    top = arguments.top if hasattr(arguments, "json") else None  # a table says what it leaves out
    if arguments.by == "object":
        return first_rows(_objects(arguments, source), top)
    return first_rows(_code(arguments, source), top)


def _code(arguments: Namespace, source: Source) -> Iterable[ReportRow]:
    if arguments.tree and arguments.sort == "self":
        raise UsageError("a tree is in the order of totals.\nLeave out --sort.")
    view = {"by": arguments.by, "callers": arguments.callers, "callees": arguments.callees}
    flags = {"tree": arguments.tree or None, "partial": True}
    rows = source.rows(REPORT, tree_view(arguments) | view | flags)
    if arguments.tree or not arguments.sort:
        return rows
    if arguments.sort == "total":
        return sorted(rows, key=lambda row: (row["event"], -row["total_share"]))
    return sorted(rows, key=lambda row: (row["event"], -row["self_share"]))


def _objects(arguments: Namespace, source: Source) -> Iterable[ObjectRow]:
    if arguments.callers or arguments.callees or arguments.tree or arguments.sort:
        raise UsageError("an object has no callers or callees.\nLeave out --by.")
    if arguments.frames or arguments.under or arguments.inline:
        raise UsageError("an object has no frames.\nLeave out --frames, --under and --inline.")
    if arguments.wall or arguments.state or arguments.idle_threads:
        raise UsageError("an object does not wait.\nLeave out --by.")
    return source.rows(OBJECTS, filters(arguments) | {"tids": arguments.tid})


def _max_rows(arguments: Namespace) -> int | None:
    if arguments.top is not None or not sys.stdout.isatty():
        return arguments.top or None
    screenful = max(os.get_terminal_size().lines - _SPARE_LINES, _MIN_ROWS)
    return max(screenful, _MIN_IN_TREE) if arguments.tree else screenful


def show(
    rows: Iterable[ReportRow | ObjectRow], arguments: Namespace, source: Source
) -> Iterator[str]:
    lost, top = source.status()["lost_by_cause"], _max_rows(arguments)
    if arguments.by == "object":
        return object_tables(cast(Iterable[ObjectRow], rows), lost, top)
    missing = "callers" if arguments.callers else "callees" if arguments.callees else "samples"
    return tables(cast(Iterable[ReportRow], rows), lost, arguments.by, top, SEE_ALL, missing)
