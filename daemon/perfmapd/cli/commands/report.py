"""`perfmapctl report`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from typing import cast

from perfmapd.cli.arguments import add_inline, add_stack_filters, filters, tree_view
from perfmapd.cli.shares import BY_CODE, BY_OWNER, object_tables, tables
from perfmapd.cli.sources import Source
from perfmapd.errors import UsageError
from perfmapd.query.rows import OBJECTS, REPORT, ObjectRow, ReportRow

HELP = "self and total shares of functions, lines, processes, units or memory objects"
EXAMPLES = [
    "perfmapctl report --since -5m",
    "perfmapctl report --by unit",
    "perfmapctl report --pid 4242 --callers malloc",
    "perfmapctl report --comm postgres --by line",
    "perfmapctl report --comm gunicorn --frames python",
    "perfmapctl report --pid 4242 --wall --under handle_request",
]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--by",
        choices=(*BY_CODE, *BY_OWNER, "object"),
        default="function",
        help="file and line need debug information, and object a recording made with --data",
    )
    calls = parser.add_mutually_exclusive_group()
    calls.add_argument("--callers", metavar="FUNCTION", help="only those that call it directly")
    calls.add_argument("--callees", metavar="FUNCTION", help="only those that it calls directly")
    add_inline(parser)
    add_stack_filters(parser)


def ask(arguments: Namespace, source: Source) -> Iterable[ReportRow | ObjectRow]:
    calls = {"callers": arguments.callers, "callees": arguments.callees}
    if arguments.by != "object":
        return source.rows(REPORT, tree_view(arguments) | calls | {"by": arguments.by})
    if any(calls.values()):
        raise UsageError("an object has no callers or callees.\nLeave out --by.")
    if arguments.frames or arguments.under or arguments.inline:
        raise UsageError("an object has no frames.\nLeave out --frames, --under and --inline.")
    if arguments.wall or arguments.state or arguments.idle_threads:
        raise UsageError("an object does not wait.\nLeave out --by.")
    return source.rows(OBJECTS, filters(arguments))


def show(
    rows: Iterable[ReportRow | ObjectRow], arguments: Namespace, source: Source
) -> Iterator[str]:
    lost = source.status()["lost_by_cause"]
    if arguments.by == "object":
        return object_tables(cast(Iterable[ObjectRow], rows), lost)
    return tables(cast(Iterable[ReportRow], rows), lost, arguments.by)
