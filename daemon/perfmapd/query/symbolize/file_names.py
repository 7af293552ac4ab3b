"""Asks the ELF worker about the recording's files, once for each offset, and in batches."""

import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from perfmapd.errors import PerfmapdError
from perfmapd.kernel.files.roots import Root
from perfmapd.native import debuginfod
from perfmapd.native.elf import VARIABLE
from perfmapd.open_file import OpenFile
from perfmapd.query.context import Context
from perfmapd.query.symbolize.names import Name
from perfmapd.store.binary_store import (
    DEBUG,
    SHARED_DEBUG,
    ChangedError,
    OverQuotaError,
    binary_path,
    check_copy,
    is_debug_file_damaged,
)
from perfmapd.symbols import debug_files
from perfmapd.symbols.debug_files import USUAL_FOLDER, Wanted
from perfmapd.symbols.elf import Answer, UnreadableError
from perfmapd.symbols.elf_headers import Headers

_STRIPPED = "no symbol in the file covers it; the file may be stripped"


class FileNames:
    """Names offsets in captured files. The names are empty until `resolve_pending`."""

    def __init__(self, context: Context, with_lines: bool) -> None:
        self._context, self._with_lines = context, with_lines
        self._names: dict[tuple[object, ...], Name] = {}
        self._pending: dict[str, list[tuple[int, str, Name]]] = defaultdict(list)
        self._has_no_debug_file: set[str] = set()
        self._build_ids: dict[str, str | None] = {}

    def name(
        self, file: str, offset: int, path: str, source: str, is_backdated: bool = False
    ) -> Name:
        """Gives the name of an offset. Every process that maps this file shares the one lookup."""
        key = (file, offset, path, source, is_backdated)
        if key not in self._names:
            self._names[key] = name = Name(path, is_backdated=is_backdated, origin=(file, offset))
            self._pending[file].append((offset, source, name))
        return self._names[key]

    def variable(self, file: str, address: int, path: str) -> Name:
        """Gives the name of the variable at an address that the file states."""
        return self.name(file, VARIABLE | address, path, "elf")

    def build_id(self, file: str) -> str | None:
        if file not in self._build_ids:
            found = None
            with ExitStack() as stack, suppress(OSError, ValueError):
                fd = self._context.elf.open(binary_path(self._context.recording.directory, file))
                found = Headers.of_file(_held(stack, fd)).build_id
            self._build_ids[file] = found.hex() if found else None
        return self._build_ids[file]

    def resolve_pending(self) -> None:
        """Asks the ELF worker about all the offsets that are waiting, a file at a time."""
        while self._pending:
            file, wanted = self._pending.popitem()
            answers: list[Answer] = [(None, ())] * len(wanted)
            reason = _STRIPPED
            try:
                answers = self._ask(file, [offset for offset, _, _ in wanted])
            except UnreadableError as error:
                reason = f"the file gives no names: {error}"
                self._context.notes.append(
                    f"{wanted[0][2].path or 'an image'} gives no names: {error}"
                )
            for (_, source, name), (symbol, places) in zip(wanted, answers, strict=True):
                if symbol:
                    name.symbol, name.source, name.places = symbol, source, places
                else:
                    name.reason, name.is_backdated = reason, False

    def _ask(self, file: str, offsets: list[int]) -> list[Answer]:
        """Looks offsets up while the copy is checked, since each takes about as long."""
        path = binary_path(self._context.recording.directory, file)
        with ExitStack() as stack:
            with suppress(OSError):  # the look-up says that it is lost
                is_damaged = check_copy(file, _held(stack, self._context.elf.open(path)))
                stack.callback(_refuse_if, is_damaged, path)
            return self._look_up(file, path, offsets)

    def _look_up(self, file: str, path: Path, offsets: list[int]) -> list[Answer]:
        elf = self._context.elf
        with ExitStack() as stack:
            companions = self._open_debug_files(stack, file)
            answers = elf.look_up(path, offsets, companions, self._with_lines)
            is_lacking = not all(
                symbol and (places or not self._with_lines) for symbol, places in answers
            )
            if is_lacking and not companions and file not in self._has_no_debug_file:
                with suppress(OSError, ValueError):
                    self._seek(stack, file, _held(stack, elf.open(path)), companions)
                if companions:
                    return elf.look_up(path, offsets, companions, self._with_lines)
                self._has_no_debug_file.add(file)
            return answers

    def _open_debug_files(self, stack: ExitStack, file: str) -> list[int]:
        """Opens the recording's debug file and its shared DWARF, as far as they are sound."""
        directory, fds = self._context.recording.directory, []
        with suppress(OSError):
            for suffix in (DEBUG, SHARED_DEBUG):
                fd = _held(
                    stack, self._context.elf.open(path := binary_path(directory, file, suffix))
                )
                if is_debug_file_damaged(directory, file, suffix, fd):
                    note = f"a debug file's copy is damaged; put the original at {path}"
                    if note not in self._context.notes:
                        self._context.notes.append(note)
                    break
                fds.append(fd)
        return fds

    def _seek(self, stack: ExitStack, file: str, fd: int, found: list[int]) -> None:
        """Looks for missing debug files by build id, on this machine and through debuginfod."""
        for suffix, kind in (
            (DEBUG, debug_files.debug_file),
            (SHARED_DEBUG, debug_files.shared_file),
        ):
            wanted = kind(Headers.of_file(fd), b"", [USUAL_FOLDER])
            if not wanted or (fd := self._find(stack, wanted)) < 0:
                return
            found.append(fd)
            if binary_store := self._context.binary_store:
                with suppress(OverQuotaError, ChangedError, OSError):
                    binary_store.add_beside(file, suffix, OpenFile(fd))

    def _find(self, stack: ExitStack, wanted: Wanted) -> int:
        with Root() as root:
            for path in wanted.paths:
                if (fd := root.open(path, {os.geteuid()})) and wanted.is_met_by(_held(stack, fd)):
                    return fd
        try:
            fd = debuginfod.fetch(wanted.build_id) if wanted.build_id else None
        except PerfmapdError as error:
            self._context.notes.append(str(error))
            return -1
        return fd if fd and wanted.is_met_by(_held(stack, fd)) else -1


def _refuse_if(is_damaged: Callable[[], bool], path: Path) -> None:
    if is_damaged():
        raise UnreadableError(f"its copy is damaged; put the original at {path}")


def _held(stack: ExitStack, fd: int) -> int:
    stack.callback(os.close, fd)
    return fd
