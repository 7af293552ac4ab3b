"""`perfmapctl push`."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from hashlib import sha256
from pathlib import Path

from perfmapd import locations
from perfmapd.cli.arguments import add_since, duration
from perfmapd.cli.clock import wall_clock
from perfmapd.cli.shell import flush_each_line
from perfmapd.cli.sources import Source
from perfmapd.cli.table import format_losses
from perfmapd.errors import PerfmapdError, UsageError
from perfmapd.push import formats
from perfmapd.push.plan import KINDS, Plan, PushRow
from perfmapd.times import SECOND

HELP = "send profiles to a fleet's backend, from where the last push stopped"
EXAMPLES = [
    "perfmapctl push --to http://127.0.0.1:4318 --format otlp",
    "perfmapctl push --to https://pyroscope.example.org --format pyroscope --headers ./login",
    "perfmapctl --state-dir ./recording push --to http://127.0.0.1:4040 --format pyroscope --once",
]
_LABEL = re.compile(r"([A-Za-z][\w.]{0,99})=(.{1,500})", re.ASCII)
_MAX_LABELS = 10


def _label(text: str) -> tuple[str, str]:
    if not (found := _LABEL.fullmatch(text.encode(errors="backslashreplace").decode())):
        raise ArgumentTypeError("write KEY=VALUE, with letters, digits, _ and . in the key")
    return found[1], found[2]


def _kinds(text: str) -> list[str]:
    if not set(kinds := text.split(",")) <= set(KINDS):
        raise ArgumentTypeError(f"choose from {', '.join(KINDS)}")
    return kinds


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--to", metavar="URL", required=True, help="the backend; the format's own path is added")
    add("--format", choices=formats.NAMES, required=True)
    add("--once", action="store_true", help="send what has been recorded so far, and end")
    add("--headers", type=Path, metavar="FILE", help="HTTP headers, such as Authorization")
    add("--trust-http", action="store_true", help="send those to another machine without TLS")
    add("--ca-file", type=Path, metavar="FILE", help="trust these authorities, not the system's")
    add("--cursor", type=Path, metavar="FILE", help="where it keeps its place")
    add_since(add, "where the first push begins; by default, where the recording does")
    add("--interval", type=duration, default="1m", help="the length of a profile; default 1m")
    kinds = f"of {', '.join(KINDS)}; by default all that were recorded"
    add("--only", type=_kinds, default=list(KINDS), metavar="KIND[,KIND]", help=kinds)
    label = "add this to every sample (repeatable)"
    add("--label", type=_label, action="append", default=[], metavar="KEY=VALUE", help=label)
    add("--lines", action="store_true", help="add source lines and inlined functions")
    add("--command-lines", action="store_true", help="add command lines, which may hold secrets")


def _usual_cursor(*key: str) -> Path:
    name = sha256(repr(key).encode()).hexdigest()[:16]
    return locations.cursors_folder() / f"{name}.db"


def _losses(source: Source) -> str:
    """Describes what the recorder has lost. It is empty if that is nothing, or it is away."""
    with suppress(PerfmapdError), closing(source.another()) as backend:
        if (status := backend.status())["lost"]:
            return format_losses(status["lost_by_cause"])
    return ""


def ask(arguments: Namespace, source: Source) -> Iterator[PushRow]:
    # These are slow to import.
    from perfmapd.push.outbox import Outbox
    from perfmapd.push.pusher import Pusher
    from perfmapd.push.reading import Reader
    from perfmapd.push.sender import Sender
    from perfmapd.push.transport import Transport

    if arguments.interval < SECOND:
        raise UsageError("--interval is under a second.\nGive a longer one.")
    if len(arguments.label) > _MAX_LABELS:
        raise UsageError(f"backends refuse over {_MAX_LABELS} more labels.\nGive fewer.")
    source.progress.stop()
    flush_each_line()
    format, trust = formats.load(arguments.format), (arguments.ca_file, arguments.trust_http)
    transport = Transport(arguments.to, format.PATH, arguments.headers, *trust)
    sender = Sender(format, transport, dict(arguments.label), not arguments.once, source.say)
    plan = Plan(arguments.only, arguments.interval, arguments.since, arguments.once)
    reader = Reader(arguments.lines, arguments.command_lines)
    state_dir = str(Path((status := source.status())["state_dir"]).resolve())
    if not status["sees_everything"]:
        source.say("only your own processes are pushed. Root and the access_group see them all")
    said_losses = ""
    with closing(Outbox(arguments.cursor or _usual_cursor(transport.name, state_dir))) as outbox:
        for row in Pusher(plan, source.another, reader, outbox, sender, source.say).run():
            yield row
            if (losses := _losses(source)) and losses != said_losses:
                source.say(f"the recording has lost {losses}")
                said_losses = losses
            if arguments.once and (row["rejected_requests"] or row["unread_profiles"]):
                raise PerfmapdError(
                    "some profiles were not pushed.\n"
                    "When the cause above is mended, push them with --since and a new --cursor."
                )


def show(rows: Iterable[PushRow], arguments: Namespace, source: Source) -> Iterator[str]:
    for row in rows:
        end = f", up to {wall_clock(row['until_wall_ns'], 1)}" if row["until_wall_ns"] else ""
        yield f"Pushed {row['samples']} samples in {row['requests']} requests{end}"
