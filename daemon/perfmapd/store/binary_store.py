"""Copies of the code that ran, named by their content: OWNER/SHA256. Debug files lie beside."""

import errno
import filecmp
import os
import re
import threading
from collections import Counter, deque
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from perfmapd import locations
from perfmapd.native.blocks import compress, decompress
from perfmapd.open_file import OpenFile
from perfmapd.store import layout
from perfmapd.store.syncer import Syncer

_NAME = re.compile(r"\d+/[0-9a-f]{64}")
_LARGEST_TABLE, _LARGE_FILE = 1 << 28, 4 << 20
_CHUNK = 1 << 20
_LEFT_FREE = 256 << 10  # on the disk, for samples
DEBUG, SHARED_DEBUG, SPLIT_DEBUG = ".debug", ".alt", ".split"  # added to a file's name
_DIGEST = ".sha256"  # added to a debug file's name, for the file that holds its hash
_MAX_REMEMBERED, _MAX_OTHER_RUNS = 4096, 200
_sound: dict[str, tuple[int, ...]] = {}  # the copies that have been checked, by name

Chunks = Callable[[], Iterable[bytes]]


class OverQuotaError(Exception):
    """The file does not fit. The message says which limit it meets."""


class ChangedError(Exception):
    """The file changed while it was read."""


def _stem(name: str) -> str:
    return name.partition(".")[0]


def owner_of(name: str) -> int:
    return int(name.partition("/")[0])


def content_of(name: str) -> str:
    """Returns the hash in a copy's name, which is the same whoever owns it."""
    return name.partition("/")[2]


def _digest(parts: Iterable[bytes]) -> str:
    import hashlib  # brings in OpenSSL, which many queries do without

    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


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
            if _NAME.fullmatch(_stem(name := f"{file.parent.name}/{file.name}")):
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
            return f"{owner}/{_digest(parts)}"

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
        key = (_version(found), version)
        if not self._claim(name := self._large_files.get(key, ""), found.st_size):
            name = self.add(found.st_uid, found.st_size, partial(_read, file, found))
            if found.st_size >= _LARGE_FILE:
                with self._lock:
                    self._large_files[key] = name
        return name

    def add_beside(self, file: str, suffix: str, debug: OpenFile) -> None:
        """Keeps a binary's debug file."""
        found = debug.stat()
        self.add_chunks_beside(file, suffix, found.st_size, partial(_read, debug, found))

    def add_chunks_beside(self, file: str, suffix: str, size: int, chunks: Chunks) -> None:
        """Keeps a debug file and its hash. The hash goes first, so the file is never without it."""
        owner, name = owner_of(file), file + suffix
        if self._claim(name, size):
            return
        digest = _digest(chunks())

        def name_of_digest(parts: Iterable[bytes]) -> str:
            deque(parts, maxlen=0)
            return name + _DIGEST

        def name_of(parts: Iterable[bytes]) -> str:
            if _digest(parts) != digest:
                raise ChangedError
            return name

        self._remove(name + _DIGEST)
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
        packed = len(text).to_bytes(4, "little") + compress(text)
        return self.add(0, len(packed), lambda: [packed])


def _version(found: os.stat_result) -> tuple[int, ...]:
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _chunks(file: OpenFile, size: int) -> Iterator[bytes]:
    for offset in range(0, size, _CHUNK):
        yield file.read(min(_CHUNK, size - offset), offset)


def _read(file: OpenFile, expected: os.stat_result) -> Iterator[bytes]:
    yield from _chunks(file, expected.st_size)
    found = file.stat()
    if (found.st_size, found.st_mtime_ns) != (expected.st_size, expected.st_mtime_ns):
        raise ChangedError


def digest_of(file: OpenFile) -> str:
    """Returns the hash that a copy of the file would have at the end of its name."""
    return _digest(_chunks(file, file.stat().st_size))


def binary_path(directory: Path, name: str, suffix: str = "") -> Path:
    # The name comes from a recording, which may come from anyone.
    known = name + suffix if _NAME.fullmatch(name) else "no/such/file"
    return directory / layout.BINARIES / known


def _is_damaged(name: str, fd: int) -> bool:
    """Tells whether a copy no longer holds what it is named after. A sound one is read once."""
    found = os.fstat(fd)
    if _sound.get(name) == _version(found):
        return False
    with suppress(OSError, ChangedError):
        if name.endswith(_digest(_read(OpenFile(fd), found))):
            if len(_sound) >= _MAX_REMEMBERED:
                _sound.clear()
            _sound[name] = _version(found)
            return False
    return True


def check_copy(name: str, fd: int) -> Callable[[], bool]:
    """Starts checking a copy, and returns a call that waits to tell whether it is damaged."""
    if _sound.get(name) == _version(os.fstat(fd)):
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
    path = binary_path(directory, file, suffix + _DIGEST)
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
    if not name.endswith(_digest([packed])):
        return None
    return decompress(packed[4:], min(int.from_bytes(packed[:4], "little"), _LARGEST_TABLE))
