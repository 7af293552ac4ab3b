"""Finds a captured binary's debug files, and stores them beside it."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from perfmapd.errors import is_transient
from perfmapd.kernel.files.remote_files import Files
from perfmapd.kernel.files.roots import Root, open_in_root
from perfmapd.model.procmaps import format_path
from perfmapd.model.recent import Recent
from perfmapd.open_file import OpenFile
from perfmapd.store.binary_store import BinaryStore, OverQuotaError
from perfmapd.store.copies import (
    DEBUG,
    SHARED_DEBUG,
    SPLIT_DEBUG,
    ChangedError,
    binary_path,
    check_copy,
    is_debug_file_damaged,
    owner_of,
)
from perfmapd.symbols import debug_files
from perfmapd.symbols.debug_files import Wanted
from perfmapd.symbols.elf import DebugFds, ElfNamer
from perfmapd.symbols.elf_headers import Headers
from perfmapd.symbols.split_dwarf import SplitFiles, may_be_split, package_paths

_MAX_BUILDS = 20_000
_LIKELY = re.compile(rb"\.(so|debug|elf|bin)\b")


class Binary(NamedTuple):
    """A binary whose debug files are sought."""

    copy: str  # its name in the binary store
    path: bytes
    root: Root | None = None  # of a process that mapped it
    device: int = 0
    # For an image in memory: files that it may be of, and folders, which end in a slash.
    leads: Iterable[bytes] = ()


class DebugFinder:
    """Searches for debug files. Threads may search for those of different binaries at once.

    `on_frames` is called when `with_frames` has grown. `explain` is told why a file is not used.
    """

    def __init__(
        self,
        files: Files,
        binary_store: BinaryStore,
        folders: Iterable[os.PathLike[str]],
        on_frames: Callable[[], None] = lambda: None,
        explain: Callable[[str], object] = lambda reason: None,
    ) -> None:
        self.uncaptured = 0
        self.with_frames: set[str] = set()  # the binaries whose debug files have .debug_frame
        self._files, self._binary_store = files, binary_store
        self._folders = list(map(os.fsencode, folders))
        self._on_frames, self._explain = on_frames, explain
        # By owner and build id: the captured binaries that have section headers.
        self._builds: Recent[tuple[int, bytes], str] = Recent(_MAX_BUILDS)

    def capture(self, binary: Binary) -> None:
        """Stores the debug files that can be found, and closes the binary's root."""
        try:
            with binary.root or nullcontext():
                self._capture(binary)
        except (OSError, ValueError) as error:
            self.uncaptured += isinstance(error, OSError) and is_transient(error)
            self._explain(f"the debug files of {format_path(binary.path)} were skipped: {error}")

    def _stored(self, copy: str, suffix: str = "") -> Path:
        return binary_path(self._binary_store.directory, copy, suffix)

    def _capture(self, binary: Binary) -> None:
        copy = binary.copy
        with self._stored(copy).open("rb") as own:
            headers = Headers.of_file(own.fileno())
            wanted = debug_files.debug_file(headers, binary.path, self._folders)
            shared = debug_files.shared_file(headers, binary.path, self._folders)
            if headers.build_id and headers.sections:
                self._builds.put((owner_of(copy), headers.build_id), copy)
            elif wanted and binary.root:
                wanted.paths.extend(_follow(binary.leads, binary.root))
        if wanted and (found := self._keep(binary, DEBUG, wanted)):
            with self._stored(copy, DEBUG).open("rb") as debug:
                headers = Headers.of_file(debug.fileno())
                shared = debug_files.shared_file(headers, found, self._folders)
        if shared:
            self._keep(binary, SHARED_DEBUG, shared)
        self._note_frames(copy)
        self._keep_split(binary)

    def _keep_split(self, binary: Binary) -> None:
        """Stores the .dwo and .dwp files. Only the DWARF says which, so that takes the worker."""
        copy = binary.copy
        if self._stored(copy, SPLIT_DEBUG).exists():
            return
        suffix = DEBUG if self._stored(copy, DEBUG).exists() else ""
        with self._stored(copy, suffix).open("rb") as file, closing(ElfNamer()) as elf:
            if not may_be_split(headers := Headers.of_file(file.fileno())):
                return
            skeletons = elf.skeletons(self._stored(copy, suffix), DebugFds())
            packages = package_paths(binary.path, headers.build_id, self._folders)
        if found := SplitFiles(skeletons, binary.path, packages, partial(self._open, binary)):
            try:
                self._binary_store.add_chunks_beside(copy, SPLIT_DEBUG, found.size, found.chunks)
            except (OverQuotaError, ChangedError, OSError) as error:
                self.uncaptured += 1
                self._explain(f"the split DWARF of {format_path(binary.path)} is lost: {error!r}")

    def _note_frames(self, copy: str) -> None:
        with suppress(FileNotFoundError), self._stored(copy, DEBUG).open("rb") as debug:
            has_frames = Headers.of_file(debug.fileno()).has(b".debug_frame")
            if has_frames and copy not in self.with_frames:
                self.with_frames.add(copy)
                self._on_frames()

    def _keep(self, binary: Binary, suffix: str, wanted: Wanted) -> bytes | None:
        """Stores the first candidate that matches, and returns where it was found."""
        if self._stored(binary.copy, suffix).exists():
            return None
        for path, candidate in self._candidates(binary, wanted):
            with candidate:
                if not candidate.apply(wanted.is_met_by):
                    self._explain(f"{format_path(path)} was skipped: it is of another build")
                    continue
                try:
                    self._binary_store.add_beside(binary.copy, suffix, candidate)
                except (OverQuotaError, ChangedError, OSError) as error:
                    self.uncaptured += 1
                    self._explain(f"{format_path(path)} could not be copied: {error!r}")
                    return None
                return path
        self._explain(f"no debug file was found for {format_path(binary.path)}")
        return None

    def _open_each(self, binary: Binary, paths: list[bytes]) -> Iterator[tuple[bytes, OpenFile]]:
        """Opens those that are in the process's root, and then those in the recorder's."""
        owners = _suppliers(binary)
        with Root() as own_root:
            for link in (root.link for root in (binary.root, own_root) if root):
                for path in paths:
                    try:
                        file = self._files.open(binary.device, open_in_root, link, path, owners)
                    except FileNotFoundError:
                        continue
                    yield path, file

    def _open(self, binary: Binary, path: bytes) -> OpenFile | None:
        return next((file for _, file in self._open_each(binary, [path])), None)

    def _candidates(self, binary: Binary, wanted: Wanted) -> Iterator[tuple[bytes, OpenFile]]:
        yield from self._open_each(binary, wanted.paths)
        builds = {self._builds.get((uid, wanted.build_id or b"")) for uid in _suppliers(binary)}
        for build in filter(None, builds - {binary.copy}):
            for suffix in (DEBUG, ""):
                if (kept := self._stored(build, suffix)).exists():
                    file = OpenFile(os.open(kept, os.O_RDONLY))
                    if self._is_damaged(build, suffix, file.fd):  # a new copy would pass for sound
                        file.close()
                    else:
                        yield b"/", file

    def _is_damaged(self, file: str, suffix: str, fd: int) -> bool:
        if suffix:
            return is_debug_file_damaged(self._binary_store.directory, file, suffix, fd)
        return check_copy(file, fd)()


def _suppliers(binary: Binary) -> set[int]:
    """Gives who may own a binary's debug files. Everyone who maps it gets the names in them."""
    return {owner_of(binary.copy), os.geteuid()}


def _follow(leads: Iterable[bytes], root: Root) -> Iterator[bytes]:
    for lead in leads:
        if lead.endswith(b"/"):
            yield from (lead + name for name in root.names_in(lead) if _LIKELY.search(name))
        else:
            yield lead
