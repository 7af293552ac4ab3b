"""Keeps copies of the code that ran, within quotas. `copies` names and checks them."""

import errno
import filecmp
import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Container, Hashable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from perfmapd import locations
from perfmapd.native.blocks import compress_sized
from perfmapd.open_file import OpenFile
from perfmapd.store import layout
from perfmapd.store.copies import (
    COPY_NAME,
    DIGEST,
    ChangedError,
    owner_of,
    read_unchanged,
    sha256_of,
    stat_version,
)
from perfmapd.store.syncer import Syncer

_LARGE_FILE = 4 << 20
_LEFT_FREE = 256 << 10  # on the disk, for samples
_MAX_OTHER_RUNS = 200

Chunks = Callable[[], Iterable[bytes]]


class OverQuotaError(Exception):
    """The file does not fit. The message says which limit it meets."""


def _stem(name: str) -> str:
    return name.partition(".")[0]


class BinaryStore:
    """Adds copies within their owners' quotas, and removes the unneeded. For any thread."""

    def __init__(self, directory: Path, quota: int, syncer: Syncer) -> None:
        self.directory, self.quota = directory, quota
        self.size = 0  # with the files that are on their way in
        self.added = 0  # bytes, in this run
        self.segment = 0  # the number of the one that is being written
        # For a file that `size` has just been raised by. It is told if that is a debug file.
        self.make_room: Callable[[bool], bool] = lambda is_debug: True
        self._folder, self._syncer = directory / layout.BINARIES, syncer
        self._other_runs = locations.other_runs(directory)[:_MAX_OTHER_RUNS]
        self._lock = threading.Lock()
        self._sizes: dict[str, int] = {}  # by name
        self._needed: dict[str, int] = {}  # by name: the last segment known to need it
        self._alike: Counter[tuple[int, int]] = Counter()  # how many have an owner and a size
        self._used: Counter[int] = Counter()  # by owner, like the next
        self._charged: Counter[int] = Counter()
        self._large_files: dict[Hashable, str] = {}  # that are not worth reading twice
        for draft in self._folder.glob("draft-*"):
            draft.unlink()
        for file in self._folder.glob("*/*"):
            if COPY_NAME.fullmatch(_stem(name := f"{file.parent.name}/{file.name}")):
                self._sizes[name] = size = file.stat().st_size
                self._count(owner_of(name), size, 1)

    def _count(self, owner: int, size: int, sign: int) -> None:
        self._used[owner] += sign * size
        self.size += sign * (size + layout.BLOCK)
        self._alike[owner, size] += sign
        if not self._alike[owner, size]:
            del self._alike[owner, size]

    def _claim(self, name: str, size: int) -> bool:
        """Marks a copy as needed, if it is here and whole. A power cut may have cut it short."""
        with self._lock:
            if is_here := self._sizes.get(name) == size:
                # Its name may not reach an index before the next segment.
                self._needed[_stem(name)] = self.segment + 1
            return is_here

    def add(self, owner: int, size: int, chunks: Chunks) -> str:
        """Keeps the bytes, at their owner's expense, and returns their name."""

        def name_of(parts: Iterable[bytes]) -> str:
            return f"{owner}/{sha256_of(parts)}"

        if (owner, size) in self._alike and self._claim(name := name_of(chunks()), size):
            return name
        return self._copy(owner, size, chunks, name_of, is_debug=False)

    def _copy(
        self,
        owner: int,
        size: int,
        chunks: Chunks,
        name_of: Callable[[Iterable[bytes]], str],
        is_debug: bool,
    ) -> str:
        draft = self._folder / f"draft-{threading.get_native_id()}"
        with self._lock:
            if self._used[owner] + self._charged[owner] + size > self.quota:
                raise OverQuotaError(f"the binaries of uid {owner} have filled binary_quota")
            self._count(owner, size, 1)
        try:
            if not self.make_room(is_debug):
                raise OverQuotaError("the binaries in use have filled their half of max_size")
            if layout.free_space(self._folder) < size + _LEFT_FREE:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            with open(draft, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                name = name_of(chunk for chunk in chunks() if file.write(chunk))
                file.flush()
                if is_debug:  # nothing would replace one that a power cut had emptied
                    os.fsync(file.fileno())
            self._share(draft, name)
            self._keep(draft, name)
            return name
        finally:
            draft.unlink(missing_ok=True)
            with self._lock:
                self._count(owner, size, -1)

    def _share(self, draft: Path, name: str) -> None:
        """Makes a draft a hard link to another run's copy, if one has the same bytes.

        No copy is ever written to again, so each run can still be removed or copied away alone.
        """
        link = draft.with_name(f"{draft.name}-link")
        for run in self._other_runs:
            with suppress(OSError):
                os.link(run / layout.BINARIES / name, link, follow_symlinks=False)
                try:
                    if not link.is_symlink() and filecmp.cmp(link, draft, shallow=False):
                        link.rename(draft)
                        return
                finally:
                    filecmp.clear_cache()
                    link.unlink(missing_ok=True)

    def _keep(self, draft: Path, name: str) -> None:
        kept, size = self._folder / name, draft.stat().st_size
        with self._lock:
            kept.parent.mkdir(mode=0o700, exist_ok=True)
            if self._sizes.get(name) != size:
                draft.rename(kept)
                if name in self._sizes:
                    self._count(owner_of(name), self._sizes[name], -1)
                self._count(owner_of(name), size, 1)
                self.added += size
            self._sizes[name], self._needed[_stem(name)] = size, self.segment + 1
        self._syncer.add(kept, kept.parent, self._folder)

    def add_file(self, file: OpenFile, found: os.stat_result, version: Hashable = None) -> str:
        """Copies a file, and returns the copy's name. Raises ChangedError if it changes meanwhile.

        `version` tells apart files for which stat says the same.
        """
        key = (stat_version(found), version)
        if not self._claim(name := self._large_files.get(key, ""), found.st_size):
            name = self.add(found.st_uid, found.st_size, partial(read_unchanged, file, found))
            if found.st_size >= _LARGE_FILE:
                with self._lock:
                    self._large_files[key] = name
        return name

    def add_beside(self, file: str, suffix: str, debug: OpenFile) -> None:
        """Keeps a binary's debug file."""
        found = debug.stat()
        self.add_chunks_beside(file, suffix, found.st_size, partial(read_unchanged, debug, found))

    def add_chunks_beside(self, file: str, suffix: str, size: int, chunks: Chunks) -> None:
        """Keeps a debug file and its hash. The hash goes first, so the file is never without it."""
        owner, name = owner_of(file), file + suffix
        if self._claim(name, size):
            return
        digest = sha256_of(chunks())

        def name_of_digest(parts: Iterable[bytes]) -> str:
            deque(parts, maxlen=0)
            return name + DIGEST

        def name_of(parts: Iterable[bytes]) -> str:
            if sha256_of(parts) != digest:
                raise ChangedError
            return name

        self._remove(name + DIGEST)
        self._copy(owner, len(digest), lambda: [digest.encode()], name_of_digest, is_debug=True)
        self._copy(owner, size, chunks, name_of, is_debug=True)

    def _remove(self, name: str) -> None:
        with self._lock:
            if name in self._sizes:
                (self._folder / name).unlink(missing_ok=True)
                self._count(owner_of(name), self._sizes.pop(name), -1)

    def has(self, name: str) -> bool:
        return name in self._sizes

    def forget_deleted(self) -> set[str]:
        """Finds the copies that someone has deleted, and returns the names of their binaries."""
        with self._lock:
            expected = list(self._sizes)
        present: set[str] = set()
        for owner in {name.partition("/")[0] for name in expected}:
            with suppress(FileNotFoundError):
                present.update(f"{owner}/{name}" for name in os.listdir(self._folder / owner))
        deleted = set()
        for name in set(expected) - present:
            with self._lock:  # it may have expired, or been copied again, since
                if name in self._sizes and not (self._folder / name).exists():
                    self._count(owner_of(name), self._sizes.pop(name), -1)
                    deleted.add(_stem(name))
        return deleted

    def charge(self, owner: int, size: int) -> bool:
        """Charges an owner's quota for JIT symbols. Returns False if they do not fit."""
        with self._lock:
            if fits := self._used[owner] + self._charged[owner] + size <= self.quota:
                self._charged[owner] += size
            return fits

    def set_charges(self, charges: Counter[int]) -> None:
        self._charged = charges

    def need(self, names: Iterable[str], segment: int) -> None:
        with self._lock:
            for name in names:
                self._needed[name] = max(self._needed.get(name, 0), segment)

    def _unneeded(self, oldest: int, spared: Container[str]) -> list[str]:
        stems = ((name, _stem(name)) for name in self._sizes)
        return [n for n, stem in stems if self._needed.get(stem, 0) < oldest and stem not in spared]

    def size_in_use(self, spared: Container[str]) -> int:
        """Returns the size of the copies that the present segment needs, and of the spared."""
        with self._lock:
            unneeded = self._unneeded(self.segment, spared)
            return self.size - sum(self._sizes[name] + layout.BLOCK for name in unneeded)

    def remove_unneeded(self, oldest: int, spared: Container[str]) -> None:
        """Removes the copies that no segment needs. `need` must know of all from `oldest` on."""
        with self._lock:
            unneeded = self._unneeded(oldest, spared)
        for name in unneeded:
            with self._lock:  # a file at a time, so that no copy is kept waiting
                if name in self._sizes and self._needed.get(_stem(name), 0) < oldest:
                    (self._folder / name).unlink(missing_ok=True)
                    self._count(owner_of(name), self._sizes.pop(name), -1)
        with self._lock:
            self._needed = {name: n for name, n in self._needed.items() if n >= oldest}
            self._large_files = {k: n for k, n in self._large_files.items() if n in self._sizes}

    def add_table(self, text: bytes | memoryview) -> str:
        """Keeps a table of kernel symbols, and returns its name."""
        packed = compress_sized(text)
        return self.add(0, len(packed), lambda: [packed])
