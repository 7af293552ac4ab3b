"""Copies of the code that ran, named by their content: OWNER/SHA256. Debug files lie beside."""

import os
import re
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from perfmapd.native.blocks import compress, decompress
from perfmapd.store import layout

_NAME = re.compile(r"\d+/[0-9a-f]{64}")
_LARGEST_TABLE, _LARGE_FILE = 1 << 28, 4 << 20
DEBUG, SHARED_DEBUG = ".debug", ".alt"  # added to a file's name


class OverQuotaError(Exception):
    pass


class ChangedError(Exception):
    pass


class VaultWriter:
    """Several threads may add at once, which can pass the quota by a file for each."""

    def __init__(self, directory: Path, quota: int) -> None:
        self.directory = directory
        self._folder = directory / layout.BINARIES
        self._quota = quota
        self._large_files: dict[tuple[int, ...], str] = {}  # that are not worth reading twice
        self._used: Counter[str] = Counter()
        for file in self._folder.glob("*/*"):
            self._used[file.parent.name] += file.stat().st_size

    def add(self, owner: int, size: int, chunks: Iterable[bytes], name: str = "") -> str:
        """Keep the bytes, at their owner's expense, and return their name."""
        import hashlib  # brings in OpenSSL, which readers of the vault do without

        digest = hashlib.sha256()
        folder, draft = (
            self._folder / str(owner),
            self._folder / f"draft-{threading.current_thread().name}",
        )
        # With no room for it, it may still be here already.
        fits = self._used[folder.name] + size <= self._quota
        if size > self._quota or (name and not fits):
            raise OverQuotaError
        try:
            with open(draft, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                for chunk in chunks:
                    digest.update(chunk)
                    if fits:
                        file.write(chunk)
            if not (kept := folder / (name or digest.hexdigest())).exists():
                if not fits:
                    raise OverQuotaError
                folder.mkdir(mode=0o700, exist_ok=True)
                draft.rename(kept)
                self._used[folder.name] += size
        finally:
            draft.unlink(missing_ok=True)
        return f"{folder.name}/{kept.name}"

    def add_file(self, fd: int, found: os.stat_result) -> str:
        """Raises ChangedError unless it stays as it was found."""
        key = (found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
        if not (name := self._large_files.get(key)):
            name = self.add(found.st_uid, found.st_size, _read(fd, found))
            if found.st_size >= _LARGE_FILE:
                self._large_files[key] = name
        return name

    def add_beside(self, file: str, suffix: str, fd: int) -> None:
        owner, name = file.split("/")
        found = os.fstat(fd)
        self.add(int(owner), found.st_size, _read(fd, found), name + suffix)

    def charge(self, owner: int, size: int) -> bool:
        """For what is kept elsewhere in this run. False if it does not fit."""
        if fits := self._used[str(owner)] + size <= self._quota:
            self._used[str(owner)] += size
        return fits

    def add_table(self, text: bytes | memoryview) -> str:
        """Keep a table of kernel symbols."""
        packed = len(text).to_bytes(4, "little") + compress(text)
        return self.add(0, len(packed), [packed])


def _read(fd: int, expected: os.stat_result) -> Iterator[bytes]:
    for offset in range(0, expected.st_size, 1 << 20):
        yield os.pread(fd, min(1 << 20, expected.st_size - offset), offset)
    found = os.fstat(fd)
    if (found.st_size, found.st_mtime_ns) != (expected.st_size, expected.st_mtime_ns):
        raise ChangedError


def vault_path(directory: Path, name: str, suffix: str = "") -> Path:
    # The name comes from a recording, which may come from anyone.
    known = name + suffix if _NAME.fullmatch(name) else "no/such/file"
    return directory / layout.BINARIES / known


def read_table(directory: Path, name: str) -> bytearray | None:
    """None if the table is missing or damaged."""
    try:
        packed = vault_path(directory, name).read_bytes()
    except OSError:
        return None
    return decompress(packed[4:], min(int.from_bytes(packed[:4], "little"), _LARGEST_TABLE))
