"""`perfmapctl export`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from importlib import import_module
from typing import Any, TypedDict

from perfmapd.cli.arguments import add_inline, add_stack_filters, filters, tree_view
from perfmapd.cli.sources import Source
from perfmapd.cli.table import format_losses
from perfmapd.errors import UsageError
from perfmapd.escapes import printable
from perfmapd.export import FORMATS, Request
from perfmapd.query.rows import Method, Row
from perfmapd.query.rows.profiles import PROFILE

HELP = "write the samples for another tool, or as a page for a browser"
EXAMPLES = [
    "perfmapctl export -o profile.html --since -5m",
    "perfmapctl export --format folded -o - | flamegraph.pl > flames.svg",
    "perfmapctl export --lines -o profile.pb.gz",
    "perfmapctl export --format parquet --since -2h -o /srv/profiles",
]
_ENDINGS = {
    **dict.fromkeys([".html", ".htm"], "html"),
    **dict.fromkeys([".folded", ".collapsed"], "folded"),
    **dict.fromkeys([".pb.gz", ".pprof", ".pprof.gz", ".prof"], "pprof"),
    **dict.fromkeys([".json", ".json.gz"], "firefox"),
    ".data": "perf",
    ".parquet": "parquet",
}


class ExportRow(TypedDict):
    """What an export wrote."""

    format: str
    output: str
    samples: int


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--format", choices=FORMATS, help="by default, that of the name after -o")
    add(
        "-o", "--output", metavar="FILE", required=True, help="- for stdout; parquet takes a folder"
    )
    add("--lines", action="store_true", help="pprof: add source lines and inlined functions")
    add("--host", metavar="NAME", help="parquet: label it so, and not with the recorded host name")
    add_inline(parser)
    add_stack_filters(parser)


def _format_of(name: str) -> str:
    for ending, format in _ENDINGS.items():
        if name.lower().rstrip("/").endswith(ending):
            return format
    raise UsageError(
        f"the name {name!r} does not show a format.\n"
        f"Give --format, or end it with one of: {', '.join(_ENDINGS)}."
    )


def ask(arguments: Namespace, source: Source) -> Iterable[ExportRow]:
    arguments.format = arguments.format or _format_of(arguments.output)
    for flag, format in (("lines", "pprof"), ("host", "parquet")):
        if getattr(arguments, flag) and arguments.format != format:
            raise UsageError(f"--{flag} is only for --format {format}.\nLeave it out.")
    if not arguments.output:
        raise UsageError("the name of the output is empty.\nGive one after -o.")
    status = source.status()

    def ask_selected(method: Method[Row], parameters: dict[str, Any]) -> Iterator[Row]:
        selection = (tree_view if method is PROFILE else filters)(arguments)
        return source.rows(method, selection | parameters)

    request = Request(
        arguments.output,
        ask_selected,
        status,
        source.progress.update,
        source.add_note,
        arguments.lines or arguments.inline,
        arguments.host,
        source.notes_so_far,
        arguments.event,
    )
    # Only the chosen format is loaded, since each needs libraries that are slow to import.
    count = import_module(f"perfmapd.export.{arguments.format}").write(request)
    if not count:
        source.add_note("there were no samples to export")
    if status["lost"]:
        source.add_note(f"the recording has lost {format_losses(status['lost_by_cause'])}")
    row: ExportRow = {"format": arguments.format, "output": arguments.output, "samples": count}
    return [] if request.is_to_stdout else [row]


def show(rows: Iterable[ExportRow], arguments: Namespace, source: Source) -> Iterator[str]:
    return (printable(f"Wrote {row['samples']} samples to {row['output']}") for row in rows)
