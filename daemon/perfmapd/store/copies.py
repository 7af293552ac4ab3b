"""Names, finds and checks the copies in a recording's binary store.

A copy is named by its owner and its content: OWNER/SHA256. Its debug files lie beside it.
"""

import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from perfmapd.native.blocks import decompress_sized
from perfmapd.open_file import OpenFile
from perfmapd.store import layout

COPY_NAME = re.compile(r"\d+/[0-9a-f]{64}")
DEBUG, SHARED_DEBUG, SPLIT_DEBUG = ".debug", ".alt", ".split"  # added to a file's name
DIGEST = ".sha256"  # added to a debug file's name, for the file that holds its hash
_CHUNK = 1 << 20
_MAX_REMEMBERED = 4096
_sound: dict[str, tuple[int, ...]] = {}  # the copies that have been checked, by name


class ChangedError(Exception):
    """The file changed while it was read."""


def owner_of(name: str) -> int:
    return int(name.partition("/")[0])


def content_of(name: str) -> str:
    """Returns the hash in a copy's name, which is the same whoever owns it."""
    return name.partition("/")[2]


def sha256_of(parts: Iterable[bytes]) -> str:
    import hashlib  # brings in OpenSSL, which many queries do without

    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def stat_version(found: os.stat_result) -> tuple[int, ...]:
    """Returns the fields of stat that change when a file is written to or replaced."""
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _chunks(file: OpenFile, size: int) -> Iterator[bytes]:
    for offset in range(0, size, _CHUNK):
        yield file.read(min(_CHUNK, size - offset), offset)


def read_unchanged(file: OpenFile, expected: os.stat_result) -> Iterator[bytes]:
    """Yields a file's bytes, then raises ChangedError if it is no longer as expected."""
    yield from _chunks(file, expected.st_size)
    found = file.stat()
    if (found.st_size, found.st_mtime_ns) != (expected.st_size, expected.st_mtime_ns):
        raise ChangedError


def digest_of(file: OpenFile) -> str:
    """Returns the hash that a copy of the file would have at the end of its name."""
    return sha256_of(_chunks(file, file.stat().st_size))


def binary_path(directory: Path, name: str, suffix: str = "") -> Path:
    # The name comes from a recording, which may come from anyone.
    known = name + suffix if COPY_NAME.fullmatch(name) else "no/such/file"
    return directory / layout.BINARIES / known


def _is_damaged(name: str, fd: int) -> bool:
    """Tells whether a copy no longer holds what it is named after. A sound one is read once."""
    found = os.fstat(fd)
    if _sound.get(name) == stat_version(found):
        return False
    with suppress(OSError, ChangedError):
        if name.endswith(sha256_of(read_unchanged(OpenFile(fd), found))):
            if len(_sound) >= _MAX_REMEMBERED:
                _sound.clear()
            _sound[name] = stat_version(found)
            return False
    return True


def check_copy(name: str, fd: int) -> Callable[[], bool]:
    """Starts checking a copy, and returns a call that waits to tell whether it is damaged."""
    if _sound.get(name) == stat_version(os.fstat(fd)):
        return lambda: False
    verdicts: list[bool] = []
    thread = threading.Thread(target=lambda: verdicts.append(_is_damaged(name, fd)), daemon=True)
    thread.start()

    def wait() -> bool:
        thread.join()
        return verdicts[0] if verdicts else _is_damaged(name, fd)  # which raises what it raised

    return wait


def is_debug_file_damaged(directory: Path, file: str, suffix: str, fd: int) -> bool:
    """Checks the copy of a debug file against its hash. Format 1 kept none, and its copies pass."""
    path = binary_path(directory, file, suffix + DIGEST)
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as stated:
            digest = (stated.read(64) or b"").decode(errors="replace")
    except FileNotFoundError:
        return False
    except OSError:
        return True
    return _is_damaged(f"{file}{suffix}/{digest}", fd)


def read_table(directory: Path, name: str) -> bytearray | None:
    """Reads a table of kernel symbols, or returns None if it is missing or damaged."""
    try:
        packed = binary_path(directory, name).read_bytes()
    except OSError:
        return None
    if not name.endswith(sha256_of([packed])):
        return None
    return decompress_sized(packed)
