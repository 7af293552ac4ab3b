"""Finds the functions that a name given by the user means."""

import re
from collections.abc import Collection, Iterable, Mapping

from perfmapd.errors import UsageError
from perfmapd.query.symbolize.naming import NamedFrame

_INNERMOST_BRACKETS = re.compile(r"\([^()]*\)")
_MAX_NAMES_SHOWN = 5


def refuse_empty(*names: str | None) -> None:
    """Raises UsageError if a function's name was given, but is empty."""
    if "" in names:
        raise UsageError("the function's name is empty.\nGive it as `report` prints it.")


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


def near_ones(sought: str, names: Collection[str]) -> list[str]:
    """Lists a few names that hold this one, or that it may be a misspelling of."""
    from difflib import get_close_matches  # seldom needed

    holding = sorted((name for name in names if sought.casefold() in name.casefold()), key=len)
    by_last_part = {re.split(r"::|\.", name.partition("(")[0])[-1]: name for name in names}
    spellings = by_last_part | {name: name for name in names}
    close = (spellings[match] for match in get_close_matches(sought, spellings))
    return list(dict.fromkeys([*holding, *close]))[:_MAX_NAMES_SHOWN]


def no_such_function(name: str, names: Collection[str]) -> str:
    if near := near_ones(name, names):
        return f"no stack has {name}. Did you mean: {'; '.join(near)}"
    return (
        f"no stack has {name}, or a name like it. `perfmapctl report` lists the functions, and "
        "with --inline those that were inlined too"
    )


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    if len(listed) > _MAX_NAMES_SHOWN:
        listed[_MAX_NAMES_SHOWN:] = ["…"]
    return "; ".join(listed)


def choose_function(
    name: str, weights: Mapping[str, float], takes_part: bool, notes: list[str]
) -> str | None:
    """Gives the name by which to seek a function, or None if there is no such one.

    `weights` has every function that was sampled. A whole name always means itself. With
    `takes_part`, any other means the heaviest function that holds it.
    """
    if found := sorted(own for own in weights if is_called(own, name)):
        if len(found) > 1:
            notes.append(
                f"{name} means {len(found)} functions, which are added together: {_some(found)}"
            )
        return name
    holding = [own for own in weights if takes_part and name.casefold() in own.casefold()]
    if not holding:
        notes.append(no_such_function(name, weights))
        return None
    chosen, *others = sorted(holding, key=lambda own: (-weights[own], own))
    rivals = f", the busiest function with that in its name. The others: {_some(others)}"
    notes.append(f"{name} is taken to mean {chosen}{rivals if others else ''}")
    return chosen
