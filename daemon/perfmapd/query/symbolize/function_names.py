"""Finds the functions that a name given by the user means."""

import re

from perfmapd.query.symbolize.naming import NamedFrame

_INNERMOST_BRACKETS = re.compile(r"\([^()]*\)")


def is_called(symbol: str | None, name: str) -> bool:
    """Says whether a symbol is this name, alone or with what tells it from its namesakes.

    `solve` means `solve(int) const` and `solve (a.c)`, but not `solve(int)::Local::run`.
    """
    if not symbol or not symbol.startswith(name):
        return False
    rest = symbol.removeprefix(name)
    if rest and not rest.startswith(("(", " (")):
        return False
    while (shorter := _INNERMOST_BRACKETS.sub("", rest)) != rest:
        rest = shorter
    return "::" not in rest


def has_function(stack: list[NamedFrame], name: str | None) -> bool:
    """Says whether a stack is under a function. With no name, any is."""
    return name is None or any(
        is_called(found.symbol or found.label, name) for _, _, found in stack
    )


def no_such_function(name: str) -> str:
    return f"no stack has {name}. Give a whole name, as `report` prints it"
