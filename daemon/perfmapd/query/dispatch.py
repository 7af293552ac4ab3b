"""Finds and calls the function of a socket method."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from importlib import import_module
from itertools import chain, islice
from typing import Any

from perfmapd.errors import PerfmapdError
from perfmapd.query.context import Context
from perfmapd.query.gaps import notes_on_end
from perfmapd.query.selection import Selection

# Each method is a function in a module of its own name, which is imported when it is called:
# importing them all would take longer than most answers.
_OF_A_PROCESS = ("Maps", "Resolve", "History", "Leaks")  # the rest take a selection of samples
_OF_MEMORY = (  # these are in methods/memory/
    *_OF_A_PROCESS,
    *("Growth", "Crashes", "Shared", "Pages", "Objects", "Lifetimes", "Rectangles"),
)
_NAMING = (  # these name code, so the ELF worker is started early for them
    *("Resolve", "Samples", "Report", "Profile", "Annotate"),
    *("Objects", "Leaks", "Crashes", "Waits"),
)
# An empty answer to these gets a note with its cause. `Report` and `Annotate` give their own.
_OF_SAMPLES, _OF_PROCESSES = ("Samples", "Profile"), ("Ps", "Waits", "Objects", "Crashes", "Growth")


def _ask(context: Context, method: str, parameters: dict[str, Any]) -> Iterator[Any]:
    if not context.live:
        context.notes += notes_on_end(context.recording, context.latest)
    if method in _NAMING:
        context.elf.prepare()
    package = "perfmapd.query.methods.memory" if method in _OF_MEMORY else "perfmapd.query.methods"
    function: Callable[..., Iterator[Any]] = getattr(
        import_module(f"{package}.{method.lower()}"), method.lower()
    )
    if method in _OF_A_PROCESS:
        return function(context, **parameters)
    filters = {field.name: parameters.pop(field.name, None) for field in fields(Selection)}
    rows = function(context, selection := Selection(**filters), **parameters)
    if method in (*_OF_SAMPLES, *_OF_PROCESSES):
        return _explained(context, selection, rows, method in _OF_SAMPLES)
    return rows


def _explained(
    context: Context, selection: Selection, rows: Iterator[Any], is_of_samples: bool
) -> Iterator[Any]:
    """Yields the rows or, if there are none, adds a note that says why."""
    if not (first := list(islice(rows, 1))):
        from perfmapd.query.emptiness import why_empty  # loaded on demand, like every method

        context.notes += why_empty(context, selection, is_of_samples)
    yield from chain(first, rows)


def answer(context: Context, method: str, parameters: dict[str, Any]) -> Iterator[Any]:
    """Yields a method's rows.

    If a damaged index raises before the first row, it tries again without that index.
    """
    while True:
        rows = _ask(context, method, dict(parameters))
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
    """Turns a damaged index into a message."""
    try:
        yield
    except sqlite3.DatabaseError as error:
        raise PerfmapdError(
            f"an index of the recording cannot be read: {error}.\n"
            "Use --since and --until to ask about other times, or restore it from a copy."
        ) from None
