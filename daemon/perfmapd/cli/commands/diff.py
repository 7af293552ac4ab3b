import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from perfmapd.cli.arguments import add_filters, filters
from perfmapd.cli.shares import BY_CODE, BY_OWNER, binary_of, percent
from perfmapd.cli.sources import Source
from perfmapd.cli.table import Column, Row, table
from perfmapd.errors import PerfmapdError, UsageError
from perfmapd.times import parse_time

HELP = "how shares differ between two time windows, or two recordings"
EXAMPLES = [
    "perfmapctl diff 14:00..14:05 14:10..14:15",
    "perfmapctl diff -10m..-5m                    against all that came after",
    "perfmapctl diff ./old-recording ./new-recording --by binary",
]

_SIDES = ("before", "after")
_NAMES = ("symbol", "path", "file", "line", "comm", "cgroup", "unit")
_FIGURES = ("self", "total", "self_share", "total_share")
_OF_THE_EVENT = ("event_samples", "unnamed_share", "lost_share")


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
        other = Source(None, Path(side or ""), source.announce)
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


def _key(row: Row) -> tuple[object, ...]:
    """Between two recordings pids differ, and so may the folders that a program was built in."""
    names = (binary_of(row.get(n)) if n in ("path", "file") else row.get(n) for n in _NAMES)
    return row["event"], *names


def ask(arguments: Namespace, source: Source) -> Iterable[Row]:
    after = arguments.after
    if after is None and (window := _window(arguments.before)) is not None:
        if "until" not in window:
            raise UsageError("nothing comes after a window with no end.\nGive a second one.")
        after = f"{window['until']}.."
    parameters = filters(arguments) | {"by": arguments.by}
    reports = [_report(side, parameters, source) for side in (arguments.before, after)]
    events = [{row["event"]: row for row in rows} for rows in reports]
    if not (common := events[0].keys() & events[1].keys()):
        spelt = " against ".join(", ".join(side) for side in events)
        raise PerfmapdError(
            f"the two have no event in common: {spelt}.\nRecord both with the same --event."
        )
    for event in sorted(events[0].keys() ^ events[1].keys()):
        source.add_note(f"{event} is left out: only one of the two has it")
    merged: dict[tuple[object, ...], Row] = {}
    for side, rows in zip(_SIDES, reports, strict=True):
        for row in (row for row in rows if row["event"] in common):
            if (both := merged.get(key := _key(row))) is None:
                both = merged[key] = _blank(row, events)
            for figure in _FIGURES:
                both[f"{side}_{figure}"] += row[figure]
    for both in merged.values():
        both["self_change"] = both["after_self_share"] - both["before_self_share"]
        both["total_change"] = both["after_total_share"] - both["before_total_share"]
    return sorted(
        merged.values(), key=lambda r: (r["event"], -abs(r["self_change"]), -abs(r["total_change"]))
    )


def _blank(row: Row, events: list[dict[str, Row]]) -> Row:
    both = {name: row[name] for name in (*_NAMES, "event") if name in row}
    for side, known in zip(_SIDES, events, strict=True):
        both |= {f"{side}_{figure}": 0 for figure in _FIGURES}
        both |= {f"{side}_{field}": known[row["event"]][field] for field in _OF_THE_EVENT}
    return both


def _change(title: str, field: str) -> Column:
    return Column(title, lambda row: f"{row[field] * 100:+z.1f}", True)


def show(rows: Iterable[Row], arguments: Namespace, source: Source) -> Iterator[str]:
    columns = [percent(side.upper(), f"{side}_self_share") for side in _SIDES]
    columns.append(_change("CHANGE", "self_change"))
    if arguments.by in BY_CODE:
        columns += [_change("IN TOTAL", "total_change"), *BY_CODE[arguments.by]]
    else:
        columns.append(BY_OWNER[arguments.by][-1])
    for index, (event, group) in enumerate(groupby(rows, lambda row: row["event"])):
        own = list(group)
        if index:
            yield ""
        for side in _SIDES:
            count, unnamed, lost = (own[0][f"{side}_{field}"] for field in _OF_THE_EVENT)
            shares = f"{unnamed:.1%} with no name, {lost:.1%} lost"
            yield f"{side + ':':8}{count} samples of {event}, {shares}"
        yield from table(columns, own)
