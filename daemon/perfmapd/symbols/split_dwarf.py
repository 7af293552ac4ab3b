"""Finds the .dwo and .dwp files of a binary, and puts them in one ar archive.

native/dwarf/split_units.c reads the archive. A member's name has room for the first 15 hex digits
of its unit's id. A package has zeros.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from perfmapd.native.elf import Skeleton
from perfmapd.open_file import OpenFile
from perfmapd.symbols.debug_files import by_build_id
from perfmapd.symbols.elf_headers import COMPRESSED, Headers, Section

_MAGIC, _HEADER_SIZE = b"!<arch>\n", 60
_LARGEST_MEMBER, _LARGEST_SEARCHED = 10**10 - 1, 1 << 28
_CHUNK = 1 << 20
_PACKAGE = 0

Open = Callable[[bytes], OpenFile | None]


class _Member(NamedTuple):
    id: int
    path: bytes
    size: int


def may_be_split(headers: Headers) -> bool:
    """Tells cheaply whether a file's DWARF may have skeletons. Go's never has."""
    has_addresses = headers.has(b".debug_addr") or headers.has(b".zdebug_addr")
    return has_addresses and not headers.has(b".go.buildinfo")


def package_paths(path: bytes, build_id: bytes | None, folders: list[bytes]) -> list[bytes]:
    """Lists where a binary's .dwp file may be."""
    stems = [path, path + b".debug", *(folder + path for folder in folders)]
    return [stem + b".dwp" for stem in (*stems, *by_build_id(build_id, folders))]


def _unit_paths(skeleton: Skeleton, home: bytes) -> Iterator[bytes]:
    """Yields where the compiler put a .dwo file, and where it is if it went with its binary."""
    folder, file = map(os.fsencode, (skeleton.folder, skeleton.file))
    places = os.path.join(folder, file), file, os.path.basename(file)
    yield from dict.fromkeys(os.path.join(home, place) for place in places)


def _held_by_package(fd: int, ids: set[int]) -> set[int]:
    """Returns those of the units that a package may have, by the words of its index."""
    with suppress(ValueError):
        headers = Headers.of_file(fd)
        if any(s.name.endswith(b"debug_cu_index") and _is_packed(s) for s in headers.sections):
            return ids
        index = headers.content(b".debug_cu_index", _LARGEST_SEARCHED)
        return ids.intersection(memoryview(index)[: len(index) & ~7].cast("Q"))
    return set()


def _is_packed(section: Section) -> bool:
    return bool(section.flags & COMPRESSED) or section.name.startswith(b".z")


def _may_hold(fd: int, id: int) -> bool:
    """Tells whether a file may have a unit. The worker makes sure."""
    with suppress(ValueError):
        for section in Headers.of_file(fd).sections:
            if section.name in (b".debug_info.dwo", b".zdebug_info.dwo"):
                content = os.pread(fd, min(section.size, _LARGEST_SEARCHED), section.offset % 2**62)
                if _is_packed(section) or id.to_bytes(8, "little") in content:
                    return True
    return False


class SplitFiles:
    """The .dwo and .dwp files that could be found for a binary.

    Each is open only while it is read, since there may be thousands.
    """

    def __init__(
        self, skeletons: list[Skeleton], path: bytes, packages: list[bytes], open: Open
    ) -> None:
        self._open = open
        self._members: list[_Member] = []
        if not (missing := {skeleton.id: skeleton for skeleton in skeletons}):
            return
        for place in packages:
            if package := open(place):
                with package:
                    if held := package.apply(_held_by_package, set(missing)):
                        self._add(_PACKAGE, place, package)
                        missing = {id: missing[id] for id in missing if id not in held}
                        break
        for skeleton in missing.values():
            self._seek(skeleton, os.path.dirname(path))

    def _seek(self, skeleton: Skeleton, home: bytes) -> None:
        for place in _unit_paths(skeleton, home):
            if file := self._open(place):
                with file:
                    if file.apply(_may_hold, skeleton.id):
                        self._add(skeleton.id, place, file)
                        return

    def _add(self, id: int, path: bytes, file: OpenFile) -> None:
        if (size := file.stat().st_size) <= _LARGEST_MEMBER:
            self._members.append(_Member(id, path, size))

    def __len__(self) -> int:
        return len(self._members)

    @property
    def size(self) -> int:
        """The size of the archive."""
        return len(_MAGIC) + sum(_HEADER_SIZE + m.size + m.size % 2 for m in self._members)

    def chunks(self) -> Iterator[bytes]:
        """Yields the archive. Raises OSError if a file has gone or shrunk."""
        yield _MAGIC
        for id, path, size in self._members:
            yield b"%015x/%-12d%-6d%-6d%-8d%-10d`\n" % (id >> 4, 0, 0, 0, 644, size)
            if not (file := self._open(path)):
                raise FileNotFoundError(path)
            with file:
                for offset in range(0, size, _CHUNK):
                    wanted = min(_CHUNK, size - offset)
                    if len(chunk := file.read(wanted, offset)) < wanted:
                        raise FileNotFoundError(path)
                    yield chunk
            yield b"\n" * (size % 2)
