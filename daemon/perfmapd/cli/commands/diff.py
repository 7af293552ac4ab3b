"""`perfmapctl diff`."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from perfmapd.cli.arguments import add_inline, add_stack_filters, tree_view
from perfmapd.cli.comparison import Difference, compare, rebuilt_paths
from perfmapd.cli.shares import (
    BY_CODE,
    BY_OWNER,
    decimal,
    format_amount,
    format_time,
    key_columns,
    per_second,
    percent,
)
from perfmapd.cli.sources import Source
from perfmapd.cli.table import Column, table
from perfmapd.errors import PerfmapdError, UsageError
from perfmapd.escapes import printable
from perfmapd.model.units import BYTE_EVENTS
from perfmapd.query.rows.reports import REPORT, EventTotals, ReportRow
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
    add_inline(parser)
    add_stack_filters(parser)


def _window(side: str) -> dict[str, str] | None:
    since, dots, until = side.strip().partition("..")
    if os.path.isdir(side) or not dots or "/" in side:
        return None
    bounds = {name: text for name, text in (("since", since), ("until", until)) if text}
    for text in bounds.values():
        parse_time(text)
    return bounds


def _report(side: str | None, parameters: dict[str, Any], source: Source) -> list[ReportRow]:
    if (window := _window(side) if side else {}) is not None:
        rows = list(source.rows(REPORT, parameters | window))
    else:
        other = Source(None, Path(side or ""), source.say)
        try:
            rows = list(other.rows(REPORT, parameters))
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


def ask(arguments: Namespace, source: Source) -> Iterable[Difference]:
    after = arguments.after
    if after is None and (window := _window(arguments.before)) is not None:
        if "until" not in window:
            raise UsageError("nothing comes after a window with no end.\nGive a second one.")
        after = f"{window['until']}.."
    parameters = tree_view(arguments) | {"by": arguments.by}
    reports = [_report(side, parameters, source) for side in (arguments.before, after)]
    if rebuilt := rebuilt_paths(*reports):
        source.add_note(
            f"the builds of {', '.join(rebuilt)} differ, so their stripped code is compared as one"
        )
        parameters["unsplit"] = rebuilt
        reports = [_report(side, parameters, source) for side in (arguments.before, after)]
    before_events, after_events = ({row["event"] for row in rows} for rows in reports)
    if not before_events & after_events:
        events = " against ".join(", ".join(sorted(side)) for side in (before_events, after_events))
        raise PerfmapdError(
            f"the two have no event in common: {events}.\nRecord both with the same --event."
        )
    for event in sorted(before_events ^ after_events):
        source.add_note(f"{event} is left out: only one of the two has it")
    return [
        row
        for event in sorted(before_events & after_events)
        for row in compare(*([row for row in rows if row["event"] == event] for rows in reports))
    ]


def _columns(by: str, first: Difference) -> list[Column[Difference]]:
    measure = first.ranked_by
    unit = "BYTES" if first.before.totals["event"] in BYTE_EVENTS else "EVENTS"
    level = per_second(first.before.totals["event"]).upper()
    title = {"period": unit, "rate": f"{unit}/s", "cores": level}.get(measure, measure.upper())

    def figure(
        title: str, value: Callable[[Difference], float | None], sign: str = ""
    ) -> Column[Difference]:
        if measure == "period":
            return Column(title, lambda row: f"{value(row):{sign}}", True)
        return decimal(title, value, sign)

    columns: list[Column[Difference]] = [
        percent("BEFORE", lambda row: row.before.shares["self"]),
        percent("AFTER", lambda row: row.after.shares["self"]),
        figure(f"{title} BEFORE", lambda row: row.before.cost("self", measure)),
        figure(f"{title} AFTER", lambda row: row.after.cost("self", measure)),
        figure("CHANGE", lambda row: row.change("self", measure), "+"),
    ]
    if by in BY_CODE:
        columns.append(figure("IN TOTAL", lambda row: row.change("total", measure), "+"))
    names = (
        BY_CODE[by] if by in BY_CODE else BY_OWNER["comm" if by in ("process", "thread") else by]
    )
    columns += key_columns(names, lambda row: row.key)
    return columns


def _heading(side: str, totals: EventTotals) -> str:
    parts = [
        format_amount(totals),
        format_time(totals),
        f"{totals['unnamed_share']:.1%} with no name",
        f"{totals['lost_share']:.1%} lost",
    ]
    return printable(f"{side + ':':8}" + ", ".join(filter(None, parts)))


def show(rows: Iterable[Difference], arguments: Namespace, source: Source) -> Iterator[str]:
    for index, (_, group) in enumerate(groupby(rows, lambda row: row.before.totals["event"])):
        own = list(group)
        if index:
            yield ""
        yield _heading("before", own[0].before.totals)
        yield _heading("after", own[0].after.totals)
        yield from table(_columns(arguments.by, own[0]), own)
