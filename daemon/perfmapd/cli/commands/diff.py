import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from perfmapd.cli.arguments import add_filters, filters
from perfmapd.cli.comparison import SIDES, compare
from perfmapd.cli.shares import BY_CODE, BY_OWNER, decimal, format_time, percent
from perfmapd.cli.sources import Source
from perfmapd.cli.table import Column, Row, table
from perfmapd.errors import PerfmapdError, UsageError
from perfmapd.escapes import printable
from perfmapd.times import parse_time

HELP = "how CPU time differs between two time windows, or two recordings"
EXAMPLES = [
    "perfmapctl diff 14:00..14:05 14:10..14:15",
    "perfmapctl diff -10m..-5m                    against all that came after",
    "perfmapctl diff ./old-recording ./new-recording --by binary",
]


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("before", metavar="BEFORE", help="SINCE..UNTIL, or a recording's directory")
    add("after", metavar="AFTER", nargs="?", help="the same; by default, the rest of the recording")
    add("--by", choices=(*BY_CODE, *BY_OWNER), default="function")
    add_filters(parser)


def _window(side: str) -> dict[str, str] | None:
    since, dots, until = side.strip().partition("..")
    if os.path.isdir(side) or not dots or "/" in side:
        return None
    bounds = {name: text for name, text in (("since", since), ("until", until)) if text}
    for text in bounds.values():
        parse_time(text)
    return bounds


def _report(side: str | None, parameters: dict[str, Any], source: Source) -> list[Row]:
    if (window := _window(side) if side else {}) is not None:
        rows = list(source.rows("Report", parameters | window))
    else:
        other = Source(None, Path(side or ""), source.add_symbols)
        try:
            rows = list(other.rows("Report", parameters))
            for note in other.notes():
                source.add_note(f"{side}: {note}")
        finally:
            other.close()
    if not rows:
        raise PerfmapdError(
            f"{(side or 'the recording').strip()} has no samples to compare.\n"
            "Widen it, or the filters. `perfmapctl status` shows what a recording holds."
        )
    return rows


def ask(arguments: Namespace, source: Source) -> Iterable[Row]:
    after = arguments.after
    if after is None and (window := _window(arguments.before)) is not None:
        if "until" not in window:
            raise UsageError("nothing comes after a window with no end.\nGive a second one.")
        after = f"{window['until']}.."
    parameters = filters(arguments) | {"by": arguments.by}
    reports = [_report(side, parameters, source) for side in (arguments.before, after)]
    before_events, after_events = ({row["event"] for row in rows} for rows in reports)
    if not before_events & after_events:
        spelt = " against ".join(", ".join(sorted(side)) for side in (before_events, after_events))
        raise PerfmapdError(
            f"the two have no event in common: {spelt}.\nRecord both with the same --event."
        )
    for event in sorted(before_events ^ after_events):
        source.add_note(f"{event} is left out: only one of the two has it")
    return [
        row
        for event in sorted(before_events & after_events)
        for row in compare(*([row for row in rows if row["event"] == event] for rows in reports))
    ]


def _columns(by: str, first: Row) -> list[Column]:
    measure = first["ranked_by"]
    title = {"period": "EVENTS", "rate": "EVENTS/s"}.get(measure, measure.upper())
    columns = [percent(side.upper(), f"{side}_self_share") for side in SIDES]
    columns += [_figure(f"{title} {side.upper()}", f"{side}_self_{measure}") for side in SIDES]
    columns.append(_figure("CHANGE", f"self_{measure}_change", "+"))
    if by in BY_OWNER:
        return [*columns, BY_OWNER[by][-1]]
    return [*columns, _figure("IN TOTAL", f"total_{measure}_change", "+"), *BY_CODE[by]]


def _figure(title: str, field: str, sign: str = "") -> Column:
    if "period" in field:
        return Column(title, lambda row: f"{row[field]:{sign}}", True)
    return decimal(title, field, sign)


def _heading(side: str, row: Row) -> str:
    parts = [
        f"{row[f'{side}_event_samples']} samples of {row['event']}",
        format_time(row, f"{side}_"),
        f"{row[f'{side}_unnamed_share']:.1%} with no name",
        f"{row[f'{side}_lost_share']:.1%} lost",
    ]
    return printable(f"{side + ':':8}" + ", ".join(filter(None, parts)))


def show(rows: Iterable[Row], arguments: Namespace, source: Source) -> Iterator[str]:
    for index, (_, group) in enumerate(groupby(rows, lambda row: row["event"])):
        own = list(group)
        if index:
            yield ""
        yield from (_heading(side, own[0]) for side in SIDES)
        yield from table(_columns(arguments.by, own[0]), own)
