"""Kernel symbols.

A table is lines as /proc/kallsyms has them, `ADDRESS TYPE NAME`, sorted by address. Symbols have
no sizes: each runs to the next, and the last line only marks the end. The text is searched as it
is, which spares every query the parsing of 100,000 addresses.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from perfmapd.model.symbols.kernel_symbols import BPF, PROBES, KernelSymbol
from perfmapd.symbols.joint_names import joint_name

KERNEL = "kernel.kallsyms"
_DIGITS = 16
_MAX_SEARCHES = 40  # for a name in a whole table, which cost about as much as indexing it
_KNOWN_ALIASES = (b"init_module", b"cleanup_module", b"common_interrupt_return")
_GENERATORS = {b"bpf": BPF, b"__builtin__ftrace": PROBES, b"__builtin__kprobes": PROBES}
_MODULE_LINE = re.compile(rb"^([0-9a-f]{16}) ([tTwW]) (\S+)\t\[(\S+)\]$", re.MULTILINE)


class Table(NamedTuple):
    """The text symbols of the kernel, or of one module."""

    name: str
    start: int
    end: int
    text: bytes | memoryview


def core_table(kallsyms: bytes) -> Table | None:
    """Returns the kernel's own text symbols, or None if their addresses are hidden from us."""
    first, last = kallsyms.find(b" _stext\n"), kallsyms.find(b" _etext\n")
    if not 0 <= first < last:
        return None
    first, last = (kallsyms.rfind(b"\n", 0, at) + 1 for at in (first, last))
    start, end = (int(kallsyms[at : at + _DIGITS], 16) for at in (first, last))
    text = memoryview(kallsyms)[: kallsyms.index(b"\n", last) + 1]
    return Table(KERNEL, start, end, text) if start else None


def _beyond_the_core(kallsyms: bytes) -> list[tuple[bytes, bytes, bytes, bytes]]:
    """Lists the address, type, name and module of each text symbol that has a module."""
    from_offset = kallsyms.rfind(b"\n", 0, max(kallsyms.find(b"\t["), 0)) + 1
    return _MODULE_LINE.findall(kallsyms, from_offset)


def generated_symbols(kallsyms: bytes, page_size: int) -> Iterator[KernelSymbol]:
    """Yields BPF's symbols, which end where they begin, and the pages of ftrace and kprobes."""
    for address, _, name, module in _beyond_the_core(kallsyms):
        if module in _GENERATORS and (start := int(address, 16)):
            end = start if _GENERATORS[module] == BPF else (start | page_size - 1) + 1
            yield KernelSymbol(start, end, _GENERATORS[module], name.decode(errors="replace"))


def module_tables(kallsyms: bytes, modules: set[str], page_size: int) -> list[Table]:
    found: dict[str, list[tuple[bytes, ...]]] = defaultdict(list)
    for address, kind, name, owner in _beyond_the_core(kallsyms):
        if owner.decode() in modules and int(address, 16) and not name.startswith((b"$", b".L")):
            found[owner.decode()].append((address, kind, name))
    tables = []
    for module, symbols in found.items():
        symbols.sort()
        # A module's text has its pages to itself. Beyond the last one may lie anyone's code.
        end = (int(symbols[-1][0], 16) | page_size - 1) + 1
        lines = [*(b" ".join(symbol) for symbol in symbols), b"%016x ? end\n" % end]
        tables.append(Table(module, int(symbols[0][0], 16), end, b"\n".join(lines)))
    return tables


class Namesakes:
    """Numbers a table's static functions that share a name, in the order of their addresses."""

    def __init__(self) -> None:
        self._lines: dict[bytes, list[bytes]] = {}  # by name: the address and type of each symbol
        self._is_complete = False

    def number(self, text: bytes | bytearray, address: bytes, name: bytes) -> int | None:
        """Returns which of its name a symbol is, or None if it is global or the only one."""
        if name not in self._lines and not self._is_complete:
            if len(self._lines) < _MAX_SEARCHES:
                self._lines[name] = list(_search(text, name))
            else:
                self._index(text)
        lines = self._lines.get(name, [])
        statics = [line[:_DIGITS] for line in lines if line.endswith(b"t")]
        return statics.index(address) + 1 if len(lines) > 1 and address in statics else None

    def _index(self, text: bytes | bytearray) -> None:
        words = bytes(text).split()
        counts = Counter(words[2::3])
        self._lines, self._is_complete = {}, True
        for address, kind, name in zip(words[::3], words[1::3], words[2::3], strict=False):
            if counts[name] > 1:
                self._lines.setdefault(name, []).append(address + b" " + kind)


def _search(text: bytes | bytearray, name: bytes) -> Iterator[bytes]:
    at = 0
    while (at := text.find(b" %s\n" % name, at + 1)) >= 0:
        yield bytes(text[text.rfind(b"\n", 0, at) + 1 : at])


def name_at(text: bytes | bytearray, address: int, namesakes: Namesakes) -> str | None:
    """Returns the name of the function that holds an address."""
    sought = b"%016x" % address
    low, high = 0, len(text)  # both at the start of a line
    while low < high:
        line = text.rfind(b"\n", low, (low + high) // 2) + 1 or low
        if text[line : line + _DIGITS] <= sought:
            low = text.find(b"\n", line) + 1 or len(text)
        else:
            high = line
    if not 0 < low < len(text):
        return None
    aliases: list[list[bytes]] = []
    while low:
        end, low = low, text.rfind(b"\n", 0, low - 1) + 1
        fields = bytes(text[low:end]).split()
        if len(fields) < 3 or (aliases and fields[0] != aliases[0][0]):
            break
        aliases.append(fields)
    functions = [(kind, name) for _, kind, name, *_ in aliases if kind in (b"T", b"t", b"W", b"w")]
    if not functions:
        return None
    shown = []
    for name in _folded(functions) or [min(functions, key=_alias_rank)[1]]:
        number = namesakes.number(text, aliases[0][0], name) if (b"t", name) in functions else None
        shown.append(name.decode(errors="replace") + (f" (#{number})" if number else ""))
    return joint_name(shown)


def _folded(symbols: list[tuple[bytes, bytes]]) -> list[bytes]:
    """Returns the names at one address if gcc may have folded them, as it does static functions."""
    kinds = {
        name: kind
        for kind, name in symbols
        if kind in b"Tt" and not (name.startswith(b"_") or name in _KNOWN_ALIASES)
    }
    return list(kinds) if len(kinds) > 1 and b"t" in kinds.values() else []


def _alias_rank(symbol: tuple[bytes, bytes]) -> tuple[object, ...]:
    kind, name = symbol
    marks_a_section = name in (b"_text", b"_stext") or name.endswith((b"_text_start", b"_text_end"))
    underscores = len(name) - len(name.lstrip(b"_"))
    return marks_a_section, b"TtWw".index(kind), underscores, -len(name), name
