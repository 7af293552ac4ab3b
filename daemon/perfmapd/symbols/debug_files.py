"""Where a file's symbols and DWARF may have been put, and whether a file found there is the one."""

import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from perfmapd.symbols.elf_headers import Headers

USUAL_FOLDER = b"/usr/lib/debug"
_USEFUL_SECTIONS = b".symtab", b".debug_info", b".zdebug_info", b".debug_str", b".gnu_debugdata"


class Wanted(NamedTuple):
    """A debug file: where it may be, and how it is recognised."""

    build_id: bytes | None
    paths: list[bytes]
    crc: int | None = None  # of the whole file

    def is_met_by(self, fd: int) -> bool:
        with suppress(ValueError, OSError):
            headers = Headers.of_file(fd)
            if any(map(headers.has, _USEFUL_SECTIONS)):
                if self.build_id and headers.build_id:
                    return self.build_id == headers.build_id
                return self.crc is not None and self.crc == _crc(fd)
        return False


def _crc(fd: int) -> int:
    crc = 0
    for offset in range(0, min(os.fstat(fd).st_size, 4 << 30), 1 << 20):
        crc = zlib.crc32(os.pread(fd, 1 << 20, offset), crc)
    return crc


def by_build_id(build_id: bytes | None, folders: Iterable[bytes]) -> Iterator[bytes]:
    if not build_id:
        return
    digits = build_id.hex().encode()
    for folder in folders:
        stem = b"%s/.build-id/%s/%s" % (folder, digits[:2], digits[2:])
        yield from (stem + b".debug", stem)


def debug_file(headers: Headers, path: bytes, folders: list[bytes]) -> Wanted | None:
    """Describes a file's debug file. None if it needs none, or does not say what would match."""
    link = headers.debug_link
    if (headers.has(b".symtab") and headers.has(b".debug_info")) or not (headers.build_id or link):
        return None
    paths = list(by_build_id(headers.build_id, folders))
    if link and path.startswith(b"/"):
        home = os.path.dirname(path)
        places = [home, home + b"/.debug", *(folder + home for folder in folders), *folders]
        paths += (found for place in places if (found := os.path.join(place, link[0])) != path)
    return Wanted(headers.build_id, paths, link[1] if link else None)


def shared_file(headers: Headers, path: bytes, folders: list[bytes]) -> Wanted | None:
    """Describes the DWARF that a debug file shares with others."""
    if not (link := headers.shared_link):
        return None
    stated = os.path.join(os.path.dirname(path), link[0])
    return Wanted(link[1], [stated, *by_build_id(link[1], folders)])
