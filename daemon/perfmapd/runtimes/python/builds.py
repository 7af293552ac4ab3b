"""Recognises a file that holds CPython, and finds its version and its layout.

The recorder needs this at once, so it reads the file itself, within fixed bounds.
"""

import json
import re
import struct
from functools import cache
from importlib.resources import files

from perfmapd.native.runtimes.python import Build, Extent
from perfmapd.native.runtimes.shortfalls import Shortfall
from perfmapd.runtimes.builds import LARGEST_SECTION, exported, symbols_in
from perfmapd.symbols.elf_headers import Headers, Read

_RUNTIME, _EVALUATOR, _VERSION = b"_PyRuntime", b"_PyEval_EvalFrameDefault", b"Py_Version"
_OLD_EVALUATOR = b"PyEval_EvalFrameEx"  # every version has it
_SYMBOLS = _RUNTIME, _EVALUATOR, _VERSION, _OLD_EVALUATOR
# Every build has the suffix of its extension modules, with its version and its ABI flags.
_SUFFIX = re.compile(rb"\.cpython-3(\d\d?)([a-z]*)[-.]")
_WORD = struct.Struct("<Q")
_CANDIDATE = 0xC  # the level of release from which layouts are frozen
_DEBUG_COOKIE, _DEBUG_BYTES = b"xdebugpy", 1024


@cache
def layouts() -> dict[int, dict[str, dict[str, int]]]:
    """Gives what scripts/python-layouts found in the headers of each minor version."""
    text = (files("perfmapd.runtimes.python") / "layouts.json").read_text()
    return {int(minor): layout for minor, layout in json.loads(text).items()}


def _runtime_section(headers: Headers) -> Extent | None:
    """Finds _PyRuntime with no symbol. From 3.10 it has a section of its own."""
    for section in headers.sections:
        if section.name != b".PyRuntime":
            continue
        for load in headers.loads:
            if load.offset <= section.offset < load.end:
                return Extent(load.address + section.offset - load.offset, section.size)
    return None


def _is_release(number: bytes, minor: int) -> bool:
    """Tells whether a PY_VERSION_HEX is of that version, and of no alpha or beta."""
    level, _, its_minor, major = number[:4].ljust(4, b"\0")
    return (major, its_minor) == (3, minor) and level >> 4 >= _CANDIDATE


def _published(debug_offsets: bytes, minor: int) -> dict[str, int] | None:
    """Reads the offsets that a build gives for debuggers, or returns None if they are unsound."""
    places = layouts()[minor]["published_at"]
    if not places:
        return {}
    is_whole = len(debug_offsets) == _DEBUG_BYTES and debug_offsets.startswith(_DEBUG_COOKIE)
    if not (is_whole and _is_release(debug_offsets[len(_DEBUG_COOKIE) :], minor)):
        return None
    offsets = {name: _WORD.unpack_from(debug_offsets, at)[0] for name, at in places.items()}
    return offsets if max(offsets.values()) < 1 << 16 else None


def _build_in(headers: Headers, symbols: dict[bytes, Extent]) -> Build:
    suffixes = set(_SUFFIX.findall(headers.content(b".rodata", LARGEST_SECTION)))
    minors = {int(minor) for minor, _ in suffixes}
    minor = minors.pop() if len(minors) == 1 else 0
    unknown = Build(Shortfall.UNKNOWN_VERSION, minor)
    if any(b"t" in flags for _, flags in suffixes):
        return Build(Shortfall.FREE_THREADED, minor)
    if minor not in layouts() or not headers.is_wide or _RUNTIME not in symbols:
        return unknown
    if _VERSION in symbols and not _is_release(headers.at(symbols[_VERSION].address, 4), minor):
        return unknown
    runtime = symbols[_RUNTIME].address
    if (published := _published(headers.at(runtime, _DEBUG_BYTES), minor)) is None:
        return unknown
    layout = layouts()[minor]["fixed"] | published
    return Build(Shortfall.NONE, minor, runtime, symbols.get(_EVALUATOR, Extent()), layout)


def recognise(read: Read) -> tuple[Build, Headers] | None:
    """Returns the CPython in a file, and the file's headers, or None if it holds none."""
    try:
        headers = Headers(read)
    except ValueError:
        return None
    symbols = exported(headers, _SYMBOLS)
    if _RUNTIME not in symbols and (section := _runtime_section(headers)):
        # A program that is linked with libpython.a need export nothing.
        symbols = symbols_in(headers, b".symtab", b".strtab", _SYMBOLS) | {_RUNTIME: section}
    if _RUNTIME not in symbols and _OLD_EVALUATOR not in symbols:
        return None
    return _build_in(headers, symbols), headers
