"""Answers the questions of page/model/served.js, each with rows that it has asked of a source."""

from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from itertools import groupby
from typing import Any, NamedTuple

from perfmapd.errors import UsageError
from perfmapd.export import Request, page_facts
from perfmapd.query.rows import Method, Row
from perfmapd.query.rows.maps import CRASHES, RESOLVE
from perfmapd.query.rows.profiles import LOAD, PROFILE
from perfmapd.query.rows.reports import ANNOTATE
from perfmapd.source_text import LINES_AROUND, NoSourceError, read_source
from perfmapd.sources import Backend
from perfmapd.stack_text import stack_lines

_FILTERS = ("since", "until", "pids", "tids", "event", "program", "unit", "container")
_MAX_DRAWN_SAMPLES = 5_000_000  # samples, which are all in memory while a space is drawn


class Question(NamedTuple):
    """What the page wants to know. `keep_alive` raises once it no longer does."""

    source: Backend
    parameters: dict[str, Any]
    keep_alive: Callable[[], None]

    def ask(self, method: Method[Row], parameters: dict[str, Any]) -> Iterator[Row]:
        """Calls a method, with the question's filters."""
        filters = {name: self.parameters.get(name) for name in _FILTERS}
        return self.source.rows(method, filters | parameters)

    def given(self, name: str, kind: type) -> Any:
        if not isinstance(value := self.parameters.get(name), kind):
            raise UsageError(f"the question lacks {name}.\nReload the page.")
        return value

    def request(self) -> Request:
        """Makes an export's request of it, whose progress reports keep the connection alive."""
        status = self.source.status()
        return Request(
            output="",
            ask=self.ask,
            status=status,
            progress=lambda *_: self.keep_alive(),
            note=lambda _: None,
            lines=True,
        )


def stamp(wall_ns: int) -> str:
    """Gives a TIME, at the first microsecond that is not before a time."""
    since_1970 = timedelta(microseconds=-(-wall_ns // 1000))
    return (datetime.fromtimestamp(0, UTC) + since_1970).isoformat()


def _about(question: Question) -> Iterator[object]:
    yield page_facts.about(question.source.status())


def _load(question: Question) -> Iterator[object]:
    return question.ask(LOAD, {"step_ns": question.given("step_ns", int)})


def _stacks(question: Question) -> Iterator[object]:
    return question.ask(PROFILE, {"lines": True, "inline": True})


def _space(question: Question) -> Iterator[object]:
    # They need numpy, which the first picture must not wait for.
    import numpy as np

    from perfmapd.export.profile import SAMPLES, Profile
    from perfmapd.export.spaces import UNPLACED_EVENTS, Spaces

    request, event = question.request(), question.given("event", str)
    profile, samples = Profile(request), np.zeros(0, SAMPLES)
    if event not in UNPLACED_EVENTS:
        _, samples = profile.dated_samples(_MAX_DRAWN_SAMPLES, lines=True, inline=True)
    pids, has_data = question.given("pids", list), question.given("has_data", bool)
    return Spaces(request, profile, event, samples).pictures(pids, has_data, None)


def _origin(question: Question) -> Iterator[object]:
    """Tells when and by whom a mapping was made that is older than the window."""
    source, wall_ns = question.source, question.given("wall_ns", str)
    if not (wall_ns.isascii() and wall_ns.isdecimal() and len(wall_ns) < 20):
        raise UsageError("that is no time.\nReload the page.")
    sought = {"pid": question.given("pid", int), "addresses": [question.given("address", str)]}
    for row in source.rows(RESOLVE, sought | {"at": stamp(int(wall_ns))}):
        yield {"stack": stack_lines(row["mapped_by"] or [])}


def _crashes(question: Question) -> Iterator[object]:
    yield list(map(page_facts.crash_facts, question.ask(CRASHES, {"lines": True})))


def _source(question: Question) -> Iterator[object]:
    """Gives the text round a function's sampled lines. The recording names the files."""
    host, path = question.source.status()["host"], question.parameters.get("path") or None
    rows = question.ask(ANNOTATE, {"function": question.given("function", str)})
    lines = (row for row in rows if row["kind"] == "line" and (row["path"] or None) == path)
    texts: dict[str, dict[int, str]] = {}
    notes = []
    for file, group in groupby(lines, lambda row: row["file"]):
        own = [row for row in group if row["line"]]
        if not (file and own):
            continue
        try:
            whole = read_source(own[0], host)
        except NoSourceError as error:
            notes.append(f"The text of {file} is not shown: {error}.")
            continue
        for line in (row["line"] or 0 for row in own):
            first = max(line - LINES_AROUND, 1)
            near = enumerate(whole[first - 1 : line + LINES_AROUND], first)
            texts.setdefault(file, {}).update(near)
    yield {"texts": texts, "notes": notes}


ANSWERS: dict[str, Callable[[Question], Iterator[object]]] = {
    "about": _about,
    "load": _load,
    "stacks": _stacks,
    "space": _space,
    "origin": _origin,
    "crashes": _crashes,
    "source": _source,
}
