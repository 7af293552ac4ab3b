"""Gives distinct names to the functions of one file that would otherwise be shown alike.

Each gets the least that tells it apart: its parameters, then its source file, then a number in the
order of addresses. Pieces of a function, such as its `.cold` part, go with the function.
"""

import os
from collections import Counter, defaultdict
from typing import NamedTuple

from perfmapd.native.elf import LOCAL, Symbol
from perfmapd.native.elf_reader import Demangling
from perfmapd.symbols import mangling


class _Function(NamedTuple):
    signature: str
    is_deleting: bool
    is_static: bool
    source: str
    copy: int  # the address of one that nothing else tells from another


def tell_apart(namesakes: list[Symbol]) -> dict[Symbol, str]:
    """Returns the name to show for each of some symbols that have one bare name."""
    functions = _functions_of(sorted(namesakes, key=lambda symbol: (symbol.start, symbol)))
    symbols = {function: symbol for symbol, function in functions.items()}
    is_overloaded = len({function.signature for function in symbols}) > 1
    alike: dict[str, list[_Function]] = defaultdict(list)
    for function, symbol in symbols.items():
        name = with_parameters(symbol.name) if is_overloaded else mangling.bare(symbol.name)
        is_marked = function.is_deleting and len(symbols) > 1
        alike[f"{name} (deleting)" if is_marked else name].append(function)
    names = {
        function: name + suffix
        for name, group in alike.items()
        for function, suffix in zip(group, _suffixes(group), strict=True)
    }
    return {symbol: names[function] for symbol, function in functions.items()}


def with_parameters(name: bytes) -> str:
    """Returns an overload's name with its parameters, or a Rust generic's with its hash."""
    if digits := mangling.rust_hash(name):
        return f"{mangling.bare(name)} ({digits})"
    if name.startswith(b"_Z"):
        return mangling.signature(name, Demangling.PARAMETERS)
    return mangling.bare(name)


def _suffixes(group: list[_Function]) -> list[str]:
    """Returns what tells each apart. A sole function that is not static keeps the plain name."""
    if len(group) == 1:
        return [""]
    counts = Counter((function.is_static, function.source) for function in group)
    numbers: Counter[str] = Counter()
    suffixes = []
    for function in group:
        words = [function.source] if function.source else []
        if counts[function.is_static, function.source] > 1 or (function.is_static and not words):
            numbers[function.source] += 1
            words.append(f"#{numbers[function.source]}")
        suffixes.append(f" ({' '.join(words)})" if words else "")
    return suffixes


def _functions_of(symbols: list[Symbol]) -> dict[Symbol, _Function]:
    """Returns the function that each symbol is, or is a piece of."""
    functions: dict[Symbol, _Function] = {}
    wholes: dict[bytes, dict[bytes, _Function]] = defaultdict(dict)  # by name, then by source
    firsts: dict[tuple[bytes, bytes], int] = {}
    for symbol in sorted(symbols, key=_is_piece):
        name = mangling.whole(symbol.name)
        own = wholes[name]
        # A piece is of a static function of its own file, or else of the global one.
        if _is_piece(symbol) and (function := own.get(symbol.source) or own.get(b"")):
            functions[symbol] = function
            continue
        is_static = symbol.binding == LOCAL and not symbol.is_stub and not mangling.is_rust(name)
        source = os.path.basename(symbol.source) if is_static else b""
        # Files in two folders may have one name, and link-time optimisation numbers what it merges.
        is_repeated = firsts.setdefault((name, source), symbol.start) != symbol.start
        functions[symbol] = function = _Function(
            mangling.signature(name),
            mangling.is_deleting(name),
            is_static,
            source.decode(errors="backslashreplace"),
            symbol.start if is_static and (is_repeated or b"." in name) else 0,
        )
        own.setdefault(symbol.source, function)
        if not _has_internal_linkage(name) and mangling.is_mangled(name):
            own.setdefault(b"", function)
    return functions


def _is_piece(symbol: Symbol) -> bool:
    return mangling.whole(symbol.name) != mangling.unversioned(symbol.name)


def _has_internal_linkage(name: bytes) -> bool:
    return name.startswith(b"_ZL") or b"_GLOBAL__N_" in name
