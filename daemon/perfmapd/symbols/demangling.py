"""Demangles C++ and Rust names. It is used only in the worker.

libiberty comes first, since its spelling is that of gdb and perf, and it can leave out parameters.
It refuses a name with over about 1,000 nested or listed parts, and whatever C++ has gained since
the distribution's binutils. LLVM's demangler reads those, but fails on some names from gcc.
"""

import re
from contextlib import suppress

import pycxxfilt

from perfmapd.native.elf_reader import Demangling, libiberty_demangle

_LEGACY_RUST = re.compile(rb"_ZN([\w$.]+)17(h[0-9a-f]{16})E(?=\.|$)")
_BEYOND_ASCII = re.compile(rb"\$u([89a-f]\w|\w{3,6})\$")
_RUST_LENGTH, _RUST_ESCAPE = re.compile(r"\d{1,9}"), re.compile(r"\.\.|\$(\w+)\$")
_RUST_SIGNS = dict(zip(("SP", "BP", "RF", "LT", "GT", "LP", "RP", "C"), "@*&<>(),", strict=True))
# What gives a signature its shape, after whatever only looks as if it did.
_SHAPE = re.compile(
    r"\boperator(<=>|<<?=?|>>?=?|->\*?|\(\)| [\w ]+)| [<>=]+ |->| (const|volatile|&&?)(?!\w)"
    r"|(?P<mark> requires |[<>() ])"
)


def demangle(name: bytes, detail: Demangling = Demangling.BARE) -> str:
    """Returns the name as its source has it, or as it is if it is not mangled."""
    text = name.decode(errors="backslashreplace")
    with suppress(ValueError, KeyError, OverflowError):
        if _BEYOND_ASCII.search(name) and (legacy := _LEGACY_RUST.match(name)):
            path = _legacy_rust(legacy[1].decode())
            return f"{path}::{legacy[2].decode()}" if detail is Demangling.EVERYTHING else path
        if known := libiberty_demangle(name, detail):
            return known.decode(errors="backslashreplace")
        if name.startswith((b"_Z", b"_R")) and (whole := pycxxfilt.demangle(text)):
            is_function = name.startswith(b"_Z") and not name.startswith((b"_ZT", b"_ZG"))
            return _shortened(whole, detail) if is_function else whole
    return text


def _legacy_rust(parts: str) -> str:
    """Reads a path in Rust's legacy mangling, of which neither library decodes more than ASCII."""

    def unescape(escape: re.Match[str]) -> str:
        if not (code := escape[1]):
            return "::"
        return chr(int(code[1:], 16)) if code.startswith("u") else _RUST_SIGNS[code]

    path, at = [], 0
    while length := _RUST_LENGTH.match(parts, at):
        at = length.end() + int(length[0])
        part = parts[length.end() : at]
        path.append(_RUST_ESCAPE.sub(unescape, part[1:] if part.startswith("_$") else part))
    if at != len(parts):
        raise ValueError
    return "::".join(path).encode().decode()  # which refuses half of a surrogate pair


def _shortened(signature: str, detail: Demangling) -> str:
    """Cuts the return type off a signature from LLVM and, for a bare name, the parameters."""
    if detail is Demangling.EVERYTHING:
        return signature
    depth = word_start = 0
    name_start, name_end = 0, len(signature)
    for found in _SHAPE.finditer(signature):
        mark = found["mark"]
        if not depth and mark == " requires ":
            break
        if not depth and mark == " ":
            word_start = found.end()
        elif not depth and mark == "(" and found.start() > word_start:
            name_start, name_end = word_start, found.start()
        depth += (mark in ("<", "(")) - (mark in (">", ")"))
    if depth:
        return signature
    return signature[name_start : name_end if detail is Demangling.BARE else None]
