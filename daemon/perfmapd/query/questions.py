"""Every question that is answered with rows, by the name of its socket method."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from itertools import chain, islice
from typing import Any

from perfmapd.errors import PerfmapdError
from perfmapd.query.context import Context, Row
from perfmapd.query.history import history
from perfmapd.query.lifetimes import lifetimes
from perfmapd.query.maps import maps
from perfmapd.query.objects import objects
from perfmapd.query.pages import pages
from perfmapd.query.profile import profile
from perfmapd.query.ps import ps
from perfmapd.query.report import report
from perfmapd.query.resolve import resolve
from perfmapd.query.samples import samples
from perfmapd.query.selection import Selection
from perfmapd.query.shared import shared

Question = Callable[..., Iterator[Row]]


def _selecting(question: Callable[..., Iterator[Row]]) -> Question:
    def ask(context: Context, **parameters: Any) -> Iterator[Row]:
        filters = {field.name: parameters.pop(field.name, None) for field in fields(Selection)}
        return question(context, Selection(**filters), **parameters)

    return ask


_QUESTIONS: dict[str, Question] = {
    "Ps": _selecting(ps),
    "Maps": maps,
    "Resolve": resolve,
    "History": history,
    "Samples": _selecting(samples),
    "Report": _selecting(report),
    "Profile": _selecting(profile),
    "Lifetimes": _selecting(lifetimes),
    "Objects": _selecting(objects),
    "Shared": _selecting(shared),
    "Pages": _selecting(pages),
}


def answer(context: Context, method: str, parameters: dict[str, Any]) -> Iterator[Row]:
    """Until there is a first row, a damaged index can be done without."""
    while True:
        rows = _QUESTIONS[method](context, **parameters)
        try:
            first = list(islice(rows, 1))
        except sqlite3.DatabaseError:
            if not context.recording.give_up_damaged_indexes():
                raise
        else:
            yield from chain(first, rows)
            return


@contextmanager
def reporting_damage() -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        raise PerfmapdError(
            f"an index of the recording cannot be read: {error}.\n"
            "Use --since and --until to ask about other times, or restore it from a copy."
        ) from None
