"""The process that reads ELF files, since libelf and the demanglers can crash or spin on a bad one.

It has no privileges and opens nothing: each request brings a descriptor. A request is a JSON
line, `[name, offsets]`; the answer is the list of their symbols, or why the file has none.
"""

import array  # noqa: F401 - recv_fds imports it when called, and by then we may not read it
import json
import os
import resource
import socket
import sys
from collections import OrderedDict
from contextlib import suppress

from perfmapd.native.elf import ElfSymbols, drop_privileges

NOBODY = 65534
IDLE_SECONDS = 20
MOST_FILES, MOST_SYMBOLS = 64, 1_000_000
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


def _answer(
    cache: OrderedDict[str, ElfSymbols], fd: int, name: str, offsets: list[int]
) -> list[str | None] | str:
    try:
        symbols = cache[name] = cache.pop(name) if name in cache else ElfSymbols(fd)
    except ValueError as error:
        return f"it is {error}"
    while len(cache) > 1 and (
        len(cache) > MOST_FILES or sum(map(len, cache.values())) > MOST_SYMBOLS
    ):
        cache.popitem(last=False)
    return [symbols.name(offset) for offset in offsets]


def main() -> None:
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.settimeout(IDLE_SECONDS)
    _confine()
    cache: OrderedDict[str, ElfSymbols] = OrderedDict()
    with suppress(OSError):  # idle for long enough, or the asker has gone
        while True:
            request, fds, _, _ = socket.recv_fds(channel, 1 << 16, 1)
            while request and not request.endswith(b"\n") and (more := channel.recv(1 << 16)):
                request += more
            if not request.endswith(b"\n"):
                return
            answer = _answer(cache, fds[0], *json.loads(request))
            os.close(fds[0])
            channel.sendall(json.dumps(answer).encode() + b"\n")


if __name__ == "__main__":
    main()
