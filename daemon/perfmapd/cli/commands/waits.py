"""`perfmapctl waits`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator

from perfmapd.cli.arguments import add_lines, add_stack_filters, count, stack_filters
from perfmapd.cli.clock import wall_clock
from perfmapd.cli.sources import Source
from perfmapd.escapes import printable
from perfmapd.query.rows.frames import FrameRow
from perfmapd.query.rows.samples import WAITS, WaitRow, WakerRow
from perfmapd.stack_text import stack_lines
from perfmapd.times import format_duration

HELP = "the longest waits, each with its stack and the thread that ended it"
EXAMPLES = [
    "perfmapctl waits --pid 4242 --since -5m",
    "perfmapctl waits --comm postgres --under ExecutorRun",
    "perfmapctl waits --pid 4242 --since -10s --idle-threads      as for a deadlock",
]
_DOING = {"sleeping": "slept", "disk": "waited for the disk", "runnable": "waited for a CPU"}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("-n", "--top", type=count, metavar="N", help="how many; default 10")
    add_stack_filters(parser, by_event=False)
    add_lines(parser)


def ask(arguments: Namespace, source: Source) -> Iterable[WaitRow]:
    view = {"top": arguments.top, "lines": arguments.lines}
    chosen = {name: value for name, value in stack_filters(arguments).items() if name != "event"}
    return source.rows(WAITS, chosen | view)


def _thread(thread: WaitRow | WakerRow) -> str:
    tid = f", thread {thread['tid']}" if thread["tid"] != thread["pid"] else ""
    comm = f" ({thread['comm']})" if thread["comm"] else ""
    return printable(f"pid {thread['pid']}{tid}{comm}")


def _indented(stack: list[FrameRow]) -> Iterator[str]:
    return (f"    {line}" for line in stack_lines(stack) or ["(no frame of those kinds)"])


def _lines(row: WaitRow) -> Iterator[str]:
    length = format_duration(row["duration_ns"])
    since = f"{'before ' if row['began_earlier'] else ''}{wall_clock(row['since_wall_ns'])}"
    end = ", and had not stopped" if row["goes_on"] else ""
    yield f"{_thread(row)} {_DOING[row['state']]} for {length} from {since}{end}"
    yield from _indented(row["stack"])
    if waker := row["waker"]:
        unrecorded = ", which was not recorded" if waker["comm"] is None else ""
        yield f"  woken by {_thread(waker)}{unrecorded}"
        if waker["stack"] is not None:
            yield from _indented(waker["stack"])
    elif row["ended_by"]:
        is_hidden = row["ended_by"] == "thread"
        yield f"  woken by {'a thread that is not yours' if is_hidden else 'a timer or a device'}"


def show(rows: Iterable[WaitRow], arguments: Namespace, source: Source) -> Iterator[str]:
    is_empty = True
    for row in rows:
        if not is_empty:
            yield ""
        yield from _lines(row)
        is_empty = False
    if is_empty:
        yield "No waits"
