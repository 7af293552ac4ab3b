"""Says where the debug file of a stripped binary is to be had."""

import json
import os
import platform
import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from perfmapd.symbols.debug_files import USUAL_FOLDER, by_build_id
from perfmapd.symbols.elf_headers import Headers

_SERVERS = {
    "arch": "https://debuginfod.archlinux.org",
    "centos": "https://debuginfod.centos.org",
    "debian": "https://debuginfod.debian.net",
    "fedora": "https://debuginfod.fedoraproject.org",
    "ubuntu": "https://debuginfod.ubuntu.com",
}
_NOTE_HEADER = 16  # with its owner's name, FDO
_DPKG_LISTS = Path("/var/lib/dpkg/info")


class DebugSource(NamedTuple):
    """Where a binary's debug file comes from. Only `path` is known for one of no distribution."""

    path: str  # where it would be found
    package: str | None = None
    server: str | None = None


def origin_of(headers: Headers, path: str) -> DebugSource | None:
    """Says where to get a binary's debug file, or None if it has no build id.

    `path` is the one by which the binary was mapped.
    """
    if not headers.build_id:
        return None
    place = os.fsdecode(next(by_build_id(headers.build_id, [USUAL_FOLDER])))
    if package := _installed_package(path, headers.build_id):
        return DebugSource(place, _debug_package(package), _own_server())
    note = _package_note(headers)
    if note.get("type") == "rpm" and re.fullmatch(r"[\w.+-]+", note.get("name", "")):
        package = f"{note['name']}-debuginfo"
    return DebugSource(place, package, _server_for(note))


def _package_note(headers: Headers) -> dict[str, str]:
    """Reads what Fedora and Ubuntu put in each binary that they build, and Debian in some."""
    with suppress(ValueError, AttributeError, RecursionError):
        fields = json.loads(headers.content(b".note.package")[_NOTE_HEADER:].rstrip(b"\0"))
        return {key: value for key, value in fields.items() if isinstance(value, str)}
    return {}


def _server_for(note: dict[str, str]) -> str | None:
    """Gives the server of the note's distribution. Anyone can write a note, so not its URL."""
    words = [note.get("os", "").lower(), *note.get("osCpe", "").split(":")]
    return next((_SERVERS[word] for word in words if word in _SERVERS), None)


def _own_server() -> str | None:
    with suppress(OSError):
        return _SERVERS.get(platform.freedesktop_os_release()["ID"])
    return None


def _debug_package(package: str) -> str:
    if package == "libc6":
        return "libc6-dbg"
    if package.startswith(("python3.", "libpython3.")):
        return f"{package.removeprefix('lib').partition('-')[0]}-dbg"
    return f"{package}-dbgsym"


@lru_cache(maxsize=256)
def _installed_package(path: str, build_id: bytes) -> str | None:
    """Finds which package has put this very build at that path, here.

    It reads dpkg's lists of files, since `dpkg-query --search` takes longer than a whole report.
    """
    if not (path.startswith(("/usr/", "/lib", "/bin/", "/sbin/")) and os.path.isfile(path)):
        return None
    with suppress(OSError, ValueError):
        with open(path, "rb") as file:
            if Headers.of_file(file.fileno()).build_id != build_id:
                return None
        # dpkg knows some files by the paths that they had before /usr was merged.
        line = re.compile(rb"\n(?:/usr)?%s\n" % re.escape(os.fsencode(path.removeprefix("/usr"))))
        ending = os.fsencode(path.removeprefix("/usr")) + b"\n"
        for listing in _DPKG_LISTS.glob("*.list"):
            if ending in (paths := listing.read_bytes()) and line.search(paths):
                return listing.stem.partition(":")[0]
    return None
