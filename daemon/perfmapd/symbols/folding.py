"""Tells functions that were folded into one from a function that has several names.

Both are symbols with one address and size, and nothing in a symbol table says which is which. So
symbols count as separate functions unless something marks them as aliases: a joint name for an
alias is only long, whereas a single name for folded code blames a function that may never have run.
"""

import os
from collections.abc import Callable

from perfmapd.native.elf import LOCAL, WEAK, Symbol
from perfmapd.native.elf_reader import ElfSymbols, Folding
from perfmapd.symbols import mangling

_MAX_COMPARED = 64  # names at one address that are compared each with each


def functions_among(file: ElfSymbols, symbols: list[Symbol]) -> list[Symbol]:
    """Returns a symbol for each function that has these symbols' code. For one, it is the first."""
    first = symbols[0]
    if first.is_stub:
        return symbols
    functions = _without_aliases(file, symbols) if len(symbols) > 1 else symbols
    if file.folding is Folding.ANY_AND_DROPS_STATICS:
        functions = functions + _dropped_statics(file, symbols)
    return functions if len(functions) > 1 else [first]


def _without(symbols: list[Symbol], is_alias: Callable[[Symbol], bool]) -> list[Symbol]:
    return [symbol for symbol in symbols if not is_alias(symbol)] or symbols


def _without_aliases(file: ElfSymbols, symbols: list[Symbol]) -> list[Symbol]:
    # .symver gives a function a second name, which only one of the two tables may mark.
    marked = {mangling.unversioned(s.name) for s in symbols if s.is_alias or b"@" in s.name}
    symbols = _without(symbols, lambda symbol: mangling.unversioned(symbol.name) in marked)
    symbols = _one_for_each_signature(symbols)
    if file.folding is Folding.STATICS:
        symbols = _without_unfoldable(symbols)
    if len(symbols) <= _MAX_COMPARED:
        others = symbols
        symbols = _without(symbols, lambda s: any(_is_twin(file, s, other) for other in others))
    strong = _without(symbols, lambda s: s.binding == WEAK and not mangling.is_mangled(s.name))
    is_weak_folded = len(strong) < len(symbols) and file.folding is not Folding.STATICS
    return symbols if is_weak_folded and file.line_sequences(symbols[0].start) > 1 else strong


def _one_for_each_signature(symbols: list[Symbol]) -> list[Symbol]:
    """Keeps one symbol of each signature, but static ones from different files apart."""
    kept: list[Symbol] = []
    sources: dict[str, set[bytes]] = {}
    for symbol in symbols:
        source = b"" if mangling.is_rust(symbol.name) else symbol.source
        known = sources.setdefault(mangling.signature(symbol.name), set())
        is_alias = b".localalias" in symbol.name or not source or source in known
        if not (known and is_alias):
            kept.append(symbol)
            known.add(source)
    return kept


def _without_unfoldable(symbols: list[Symbol]) -> list[Symbol]:
    """Drops the C names that only an alias explains, where the linker folds nothing.

    A compiler gives each exported C function an address of its own. And a function of the C library
    has a reserved name and many others, of which some are local.
    """
    if any(_is_reserved(symbol.name) for symbol in symbols):
        aliases = set(symbols)
    else:
        aliases = set([symbol for symbol in symbols if symbol.binding != LOCAL][1:])
    return [s for s in symbols if mangling.is_mangled(s.name) or s not in aliases] or symbols[:1]


def _is_reserved(name: bytes) -> bool:
    return name.startswith((b"__", b"_IO_")) and not name.lower().startswith(b"__pyx_")  # Cython's


def _is_twin(file: ElfSymbols, symbol: Symbol, other: Symbol) -> bool:
    """Says whether one name is the other with a private prefix, as `__libc_malloc` is `malloc`."""
    if len(symbol.name) <= len(other.name) or mangling.is_mangled(symbol.name):
        return False
    is_hidden = file.folding is Folding.STATICS and symbol.binding == LOCAL != other.binding
    is_private = is_hidden or symbol.name.startswith(b"_")
    return is_private and symbol.name.endswith(b"_" + other.name.lstrip(b"_"))


def _dropped_statics(file: ElfSymbols, symbols: list[Symbol]) -> list[Symbol]:
    """Returns the static functions that DWARF has at this address, and the symbol table has not."""
    statics = list(dict.fromkeys(file.static_functions(symbols[0].start, symbols[0].size)))
    for symbol in symbols:
        own = [static for static in statics if _is_named_by(static, symbol)]
        if not symbol.source:  # each unit that had a copy of a COMDAT function describes it
            statics = [static for static in statics if static not in own]
        elif statics:  # one of them is this static function, however DWARF spells it
            source = os.path.basename(symbol.source)
            statics.remove(max(own or statics, key=lambda s: os.path.basename(s.source) == source))
    return statics


def _is_named_by(static: Symbol, symbol: Symbol) -> bool:
    """Tells whether DWARF's name is this symbol's. gcc keeps only a static C++ name's end."""
    if mangling.is_mangled(static.name):
        return mangling.signature(static.name) == mangling.signature(symbol.name)
    if mangling.is_mangled(symbol.name):
        last_part = static.name.partition(b"<")[0].decode(errors="backslashreplace")
        return last_part in mangling.bare(symbol.name)
    return static.name == symbol.name.partition(b".")[0]
