"""Kernel symbols.

A table is lines as /proc/kallsyms has them, `ADDRESS TYPE NAME`, sorted by address. Symbols have
no sizes: each runs to the next, and the last line only marks the end. The text is searched as it
is, which spares every query the parsing of 100,000 lines.
"""

import re
from collections import defaultdict
from typing import NamedTuple

KERNEL = "kernel.kallsyms"
_DIGITS = 16
_MODULE_LINE = re.compile(rb"^([0-9a-f]{16}) ([tTwW]) (\S+)\t\[(\S+)\]$", re.MULTILINE)


class Table(NamedTuple):
    name: str
    start: int
    end: int
    text: bytes | memoryview


def core_table(kallsyms: bytes) -> Table | None:
    """The kernel's own text. None if its addresses are hidden from us."""
    first, last = kallsyms.find(b" _stext\n"), kallsyms.find(b" _etext\n")
    if not 0 <= first < last:
        return None
    first, last = (kallsyms.rfind(b"\n", 0, at) + 1 for at in (first, last))
    start, end = (int(kallsyms[at : at + _DIGITS], 16) for at in (first, last))
    text = memoryview(kallsyms)[: kallsyms.index(b"\n", last) + 1]
    return Table(KERNEL, start, end, text) if start else None


def module_tables(kallsyms: bytes, modules: set[str], page_size: int) -> list[Table]:
    found: dict[str, list[tuple[bytes, ...]]] = defaultdict(list)
    from_offset = kallsyms.rfind(b"\n", 0, max(kallsyms.find(b"\t["), 0)) + 1
    for address, kind, name, module in _MODULE_LINE.findall(kallsyms, from_offset):
        if module.decode() in modules and int(address, 16) and not name.startswith((b"$", b".L")):
            found[module.decode()].append((address, kind, name))
    tables = []
    for module, symbols in found.items():
        symbols.sort()
        # A module's text has its pages to itself. Beyond the last one may lie anyone's code.
        end = (int(symbols[-1][0], 16) | page_size - 1) + 1
        lines = [*(b" ".join(symbol) for symbol in symbols), b"%016x ? end\n" % end]
        tables.append(Table(module, int(symbols[0][0], 16), end, b"\n".join(lines)))
    return tables


def name_at(text: bytes | bytearray, address: int) -> str | None:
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
    return min(functions, key=_obscurity)[1].decode(errors="replace") if functions else None


def _obscurity(symbol: tuple[bytes, bytes]) -> tuple[object, ...]:
    kind, name = symbol
    marks_a_section = name in (b"_text", b"_stext") or name.endswith((b"_text_start", b"_text_end"))
    underscores = len(name) - len(name.lstrip(b"_"))
    return marks_a_section, b"TtWw".index(kind), underscores, -len(name), name
