from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator

from perfmapd.cli.arguments import add_filters, filters
from perfmapd.cli.shares import BY_CODE, BY_OWNER, tables
from perfmapd.cli.sources import Source
from perfmapd.cli.table import Row
from perfmapd.errors import UsageError

HELP = "self and total shares of functions, lines, processes, units or memory objects"
EXAMPLES = [
    "perfmapctl report --since -5m",
    "perfmapctl report --by unit",
    "perfmapctl report --pid 4242 --callers malloc",
    "perfmapctl report --comm postgres --by line",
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
    add_filters(parser)


def ask(arguments: Namespace, source: Source) -> Iterable[Row]:
    calls = {"callers": arguments.callers, "callees": arguments.callees}
    if arguments.by != "object":
        return source.rows("Report", filters(arguments) | calls | {"by": arguments.by})
    if any(calls.values()):
        raise UsageError("an object has no callers or callees.\nLeave out --by.")
    return source.rows("Objects", filters(arguments))


def show(rows: Iterable[Row], arguments: Namespace, source: Source) -> Iterator[str]:
    return tables(rows, source.status()["lost_by_cause"], arguments.by)
