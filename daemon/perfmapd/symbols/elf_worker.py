"""The process that reads ELF files, since libelf and the demanglers can crash or spin on a bad one.

It has no privileges and opens nothing: each request brings descriptors, of a file and of its debug
files. A request is a JSON line, `[key, offsets, wanted, has_debug_files]`. The answer says why the
file is of no use, or else is a list: an `Answer` or an `Extent` for each offset, the file's
`Skeleton`s, or one string with the rules for unwinding, in hex. A request with no descriptor is a
list of names to demangle, or else the key of a file to forget.
"""

import lzma
from collections import OrderedDict
from contextlib import suppress
from functools import partial
from typing import Any

from perfmapd.native.elf_reader import ElfSymbols, generated_rules
from perfmapd.native.privileges import confine
from perfmapd.symbols.demangling import demangle
from perfmapd.symbols.elf_headers import Headers
from perfmapd.symbols.elf_names import ElfNames
from perfmapd.workers.asking import serve

MAX_FILES, MAX_SYMBOLS = 64, 1_000_000
LARGEST_MINI_DEBUG = 1 << 28


def _mini_debug(fd: int) -> bytes:
    """Unpacks MiniDebugInfo: the stripped symbols, as a small ELF file packed with xz."""
    with suppress(ValueError, OSError, lzma.LZMAError):
        packed = Headers.of_file(fd).content(b".gnu_debugdata", LARGEST_MINI_DEBUG)
        return lzma.LZMADecompressor().decompress(packed, LARGEST_MINI_DEBUG)
    return b""


def _answer_of_file(
    cache: OrderedDict[str, ElfNames],
    fds: list[int],
    key: str,
    offsets: list[int],
    wanted: str,
    has_debug_files: list[bool],
) -> object:
    fd = next(given := iter(fds))
    debug_fds = [next(given) if has_one else -1 for has_one in has_debug_files]
    if wanted == "generated":
        return [generated_rules(fd, offsets).hex()]
    try:
        if (names := cache.pop(key, None)) is None:
            names = ElfNames(ElfSymbols(fd, debug_fds, _mini_debug(fd)))
    except ValueError as error:
        return f"it is {error}"
    cache[key] = names
    while len(cache) > 1 and (
        len(cache) > MAX_FILES or sum(len(kept.symbols) for kept in cache.values()) > MAX_SYMBOLS
    ):
        cache.popitem(last=False)
    if wanted == "rules":
        return [names.symbols.rules(offsets).hex()]
    if wanted == "extents":
        return list(map(names.extent, offsets))
    if wanted == "skeletons":
        return names.symbols.skeletons()
    return [names.answer(offset, wanted == "lines") for offset in offsets]


def _answer(cache: OrderedDict[str, ElfNames], request: Any, fds: list[int]) -> object:
    if fds:
        return _answer_of_file(cache, fds, *request)
    if isinstance(request, str):
        return cache.pop(request, None) is not None
    return [demangle(name.encode()) for name in request]


def main() -> None:
    confine()
    serve(partial(_answer, OrderedDict()))


if __name__ == "__main__":
    main()
