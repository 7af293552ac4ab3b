"""Opens a binary's debug files for a query: the recording's, and those that have come since."""

import os
import tempfile
from contextlib import ExitStack, suppress
from typing import Self

from perfmapd.errors import PerfmapdError
from perfmapd.kernel.files.roots import Root
from perfmapd.native import debuginfod
from perfmapd.open_file import OpenFile
from perfmapd.query.context import Context
from perfmapd.store.binary_store import OverQuotaError
from perfmapd.store.copies import (
    DEBUG,
    SHARED_DEBUG,
    SPLIT_DEBUG,
    ChangedError,
    is_debug_file_damaged,
    owner_of,
)
from perfmapd.symbols import debug_files
from perfmapd.symbols.debug_files import USUAL_FOLDER, Wanted
from perfmapd.symbols.elf import DebugFds
from perfmapd.symbols.elf_headers import Headers
from perfmapd.symbols.split_dwarf import SplitFiles, package_paths

_KINDS = {DEBUG: debug_files.debug_file, SHARED_DEBUG: debug_files.shared_file}


class DebugFiles:
    """The debug files of one copy in the binary store, open until the `with` ends.

    `path` is where its original was mapped from, and `folders` are the recorder's `debug_dir`.
    """

    def __init__(self, context: Context, file: str, path: bytes, folders: list[bytes]) -> None:
        self._context, self._file, self._path = context, file, path
        self._folders = list(dict.fromkeys([*folders, USUAL_FOLDER]))
        self._fds: dict[str, int] = {}  # by suffix
        self._opened = ExitStack()

    def __enter__(self) -> Self:
        for suffix in (DEBUG, SHARED_DEBUG, SPLIT_DEBUG):
            with suppress(OSError):
                self._open_stored(suffix)
        return self

    def __exit__(self, *_: object) -> None:
        self._opened.close()

    @property
    def fds(self) -> DebugFds:
        return DebugFds(*map(self._fds.get, (DEBUG, SHARED_DEBUG, SPLIT_DEBUG)))

    def _held(self, fd: int) -> int:
        self._opened.callback(os.close, fd)
        return fd

    def _open_stored(self, suffix: str) -> None:
        fd = self._held(self._context.open_copy(self._file, suffix).fd)
        if is_debug_file_damaged(self._context.recording.directory, self._file, suffix, fd):
            path = self._context.copy_path(self._file, suffix)
            self._context.notes.append(
                f"a debug file's copy is damaged; put the original at {path}"
            )
        else:
            self._fds[suffix] = fd

    def seek(self) -> bool:
        """Looks for a debug file on this machine and through debuginfod. Says if it found one."""
        if DEBUG in self._fds:
            return False
        with suppress(OSError, ValueError), self._context.headers_of(self._file) as headers:
            for suffix, kind in _KINDS.items():
                wanted = kind(headers, self._path, self._folders)
                if not wanted or (fd := self._find(wanted)) is None:
                    break
                self._keep(suffix, fd)
                headers = Headers.of_file(fd)  # the debug file names the shared one
        return DEBUG in self._fds

    def seek_split(self) -> bool:
        """Looks for .dwo and .dwp files on this machine. Says if it found any."""
        if SPLIT_DEBUG in self._fds:
            return False
        with suppress(OSError, ValueError), self._context.headers_of(self._file) as headers:
            skeletons = self._context.elf.skeletons(self._context.copy_path(self._file), self.fds)
            packages = package_paths(self._path, headers.build_id, self._folders)
            if found := SplitFiles(skeletons, self._path, packages, self._open):
                with tempfile.TemporaryFile() as archive:
                    archive.writelines(found.chunks())
                    archive.flush()
                    self._keep(SPLIT_DEBUG, self._held(os.dup(archive.fileno())))
        return SPLIT_DEBUG in self._fds

    def _keep(self, suffix: str, fd: int) -> None:
        self._fds[suffix] = fd
        if binary_store := self._context.binary_store:
            with suppress(OverQuotaError, ChangedError, OSError):
                binary_store.add_beside(self._file, suffix, OpenFile(fd))

    def _open(self, path: bytes) -> OpenFile | None:
        # A server that has hung would hold the query for ever, so only `debug_dir` may be on one.
        if not (path.startswith(tuple(self._folders)) or self._context.local_mounts.holds(path)):
            return None
        with Root() as root:
            fd = root.open(path, {os.geteuid(), owner_of(self._file)})
        return None if fd is None else OpenFile(fd)

    def _find(self, wanted: Wanted) -> int | None:
        for path in wanted.paths:
            if (file := self._open(path)) and wanted.is_met_by(self._held(file.fd)):
                return file.fd
        try:
            fd = debuginfod.fetch(wanted.build_id) if wanted.build_id else None
        except PerfmapdError as error:
            self._context.notes.append(str(error))
            return None
        return fd if fd and wanted.is_met_by(self._held(fd)) else None
