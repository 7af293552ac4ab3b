"""The process that reads ELF files, since libelf and the demanglers can crash or spin on a bad one.

It has no privileges and opens nothing: each request brings descriptors, of a file and of its debug
files. A request is a JSON line, `[key, offsets, wanted]`. The answer says why the file is of no
use, or else gives a symbol and places for each offset, or a list of one string: the rules for
unwinding, in hex. A request with no descriptor is a list of names to demangle, or else the key of
a file to forget.
"""

import array  # noqa: F401 - recv_fds imports it when called, and by then we may not read it
import json
import lzma
import os
import resource
import socket
import sys
from collections import OrderedDict
from contextlib import suppress

from perfmapd.native.elf_reader import ElfSymbols, demangle, generated_rules
from perfmapd.native.privileges import drop_privileges
from perfmapd.symbols.elf_headers import Headers
from perfmapd.symbols.elf_names import ElfNames
from perfmapd.workers.process import SOCKET_FD

NOBODY = 65534
MAX_FILES, MAX_SYMBOLS = 64, 1_000_000
LARGEST_MINI_DEBUG = 1 << 28
LIMITS = {
    resource.RLIMIT_DATA: 2 << 30,
    resource.RLIMIT_NOFILE: 16,
    resource.RLIMIT_NPROC: 0,
    resource.RLIMIT_FSIZE: 0,
    resource.RLIMIT_CORE: 0,
}


def _confine() -> None:
    drop_privileges(NOBODY, NOBODY)
    for kind, limit in LIMITS.items():
        with suppress(ValueError):  # it is lower already
            resource.setrlimit(kind, (limit, limit))


def _mini_debug(fd: int) -> bytes:
    """Unpacks MiniDebugInfo: the stripped symbols, as a small ELF file packed with xz."""
    with suppress(ValueError, OSError, lzma.LZMAError):
        packed = Headers.of_file(fd).content(b".gnu_debugdata", LARGEST_MINI_DEBUG)
        return lzma.LZMADecompressor().decompress(packed, LARGEST_MINI_DEBUG)
    return b""


def _answer(
    cache: OrderedDict[str, ElfNames], fds: list[int], key: str, offsets: list[int], wanted: str
) -> object:
    fd, debug_fd, shared_fd, *_ = *fds, -1, -1
    if wanted == "generated":
        return [generated_rules(fd, offsets).hex()]
    try:
        if (names := cache.pop(key, None)) is None:
            names = ElfNames(ElfSymbols(fd, debug_fd, shared_fd, _mini_debug(fd)))
    except ValueError as error:
        return f"it is {error}"
    cache[key] = names
    while len(cache) > 1 and (
        len(cache) > MAX_FILES or sum(len(kept.symbols) for kept in cache.values()) > MAX_SYMBOLS
    ):
        cache.popitem(last=False)
    if wanted == "rules":
        return [names.symbols.rules(offsets).hex()]
    lines = wanted == "lines"
    return [(names.name(offset), names.places(offset) if lines else ()) for offset in offsets]


def main() -> None:
    channel = socket.socket(fileno=SOCKET_FD)
    channel.settimeout(int(sys.argv[1]))  # it leaves once it has been idle for so long
    _confine()
    cache: OrderedDict[str, ElfNames] = OrderedDict()
    with suppress(OSError):  # idle for long enough, or the asker has gone
        while True:
            request, fds, _, _ = socket.recv_fds(channel, 1 << 16, 3)
            while request and not request.endswith(b"\n") and (more := channel.recv(1 << 16)):
                request += more
            if not request.endswith(b"\n"):
                return
            asked = json.loads(request)
            if fds:
                answer = _answer(cache, fds, *asked)
            elif isinstance(asked, str):
                answer = cache.pop(asked, None) is not None
            else:
                answer = [demangle(name.encode()) for name in asked]
            for fd in fds:
                os.close(fd)
            channel.sendall(json.dumps(answer).encode() + b"\n")


if __name__ == "__main__":
    main()
