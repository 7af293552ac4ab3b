"""`perfmapctl annotate`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from itertools import groupby

from perfmapd.cli.arguments import add_stack_filters, stack_filters
from perfmapd.cli.shares import binary_of
from perfmapd.cli.sources import Source
from perfmapd.cli.table import Column, table
from perfmapd.escapes import printable
from perfmapd.query.rows.reports import ANNOTATE, AnnotationRow
from perfmapd.source_text import LINES_AROUND, NoSourceError, read_source

HELP = "a function's source lines and instructions, with their samples"
EXAMPLES = [
    "perfmapctl annotate parse_header",
    "perfmapctl annotate Cart.total --pid 4242 --since -5m",
]

_SAMPLES: list[Column[AnnotationRow]] = [
    Column("SELF", lambda row: f"{row['self_share']:.1%}" if row["self_share"] else "", True),
    Column("TOTAL", lambda row: f"{row['total_share']:.1%}" if row["total_share"] else "", True),
    Column("SAMPLES", lambda row: row["total"] or "", True),
]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("function", metavar="FUNCTION", help="part of its name will do")
    add_stack_filters(parser)


def ask(arguments: Namespace, source: Source) -> Iterable[AnnotationRow]:
    sought = {"function": arguments.function, "partial": True}
    return source.rows(ANNOTATE, stack_filters(arguments) | sought)


def _lines(rows: list[AnnotationRow], source: Source) -> Iterator[str]:
    """Shows the sampled lines of one file, among their neighbours if its text can be had."""
    first, texts = rows[0], []
    try:
        texts = read_source(first, source.status()["host"])
    except NoSourceError as error:
        source.add_note(f"the text of {first['file']} is not shown: {error}")
    blank: AnnotationRow = {**first, "total": 0, "self_share": 0, "total_share": 0}
    by_line = {row["line"] or 0: row for row in rows}
    for line in list(filter(None, by_line)):
        for near in range(max(line - LINES_AROUND, 1), min(line + LINES_AROUND, len(texts)) + 1):
            by_line.setdefault(near, {**blank, "line": near})
    text_of = dict(enumerate(texts, 1))
    columns: list[Column[AnnotationRow]] = [
        *_SAMPLES,
        Column("LINE", lambda row: row["line"], True),
        Column(printable(first["file"] or ""), lambda row: text_of.get(row["line"] or 0, "")),
    ]
    return table(columns, (row for _, row in sorted(by_line.items())))


def _instruction(row: AnnotationRow) -> str:
    text = row["instruction"] or (f"? ({len(row['bytes']) // 2} B)" if row["bytes"] else "?")
    return f"{text}  ; in {row['inlined']}" if row["inlined"] else text


_INSTRUCTIONS: list[Column[AnnotationRow]] = [
    *_SAMPLES,
    Column("LINE", lambda row: row["line"], True),
    Column("ADDRESS", lambda row: row["address"]),
    Column("INSTRUCTION", _instruction),
]


def show(rows: Iterable[AnnotationRow], arguments: Namespace, source: Source) -> Iterator[str]:
    functions = groupby(rows, lambda row: (row["symbol"], row["path"], row["event"]))
    for index, ((symbol, path, event), group) in enumerate(functions):
        own = list(group)
        count = sum(row["self"] for row in own if row["kind"] == "line")
        if index:
            yield ""
        yield printable(
            f"{symbol} in {binary_of(path) or 'no file'}: {count} samples of {event} in itself. "
            "Shares are of its total."
        )
        lines = (row for row in own if row["kind"] == "line" and row["file"])
        for _, of_file in groupby(lines, lambda row: row["file"]):
            yield ""
            yield from _lines(list(of_file), source)
        instructions = (row for row in own if row["kind"] == "instruction")
        for _, of_body in groupby(instructions, lambda row: row["start"]):
            yield ""
            yield from table(_INSTRUCTIONS, of_body)
