"""Asks the ELF worker about the recording's files, once for each offset, and in batches."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from perfmapd.native.elf import VARIABLE, Answer
from perfmapd.query.context import Context
from perfmapd.query.symbolize.late_debug_files import DebugFiles
from perfmapd.query.symbolize.names import Name
from perfmapd.store.copies import check_copy, content_of
from perfmapd.symbols.elf import UnreadableError

_STRIPPED = "no symbol in the file covers it; the file may be stripped"
_DELETED = " (deleted)"


class FileNames:
    """Names offsets in captured files. The names are empty until `resolve_pending`."""

    def __init__(self, context: Context, with_lines: bool, debug_dirs: Iterable[str]) -> None:
        self._debug_dirs = list(map(os.fsencode, debug_dirs))
        self._context, self._with_lines = context, with_lines
        self._names: dict[tuple[object, ...], Name] = {}
        self._pending: dict[str, list[tuple[int, str, Name]]] = defaultdict(list)
        # The files for which each kind of debug file has been sought in vain.
        self._has_no_debug_file: set[str] = set()
        self._has_no_split_files: set[str] = set()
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
            with suppress(OSError, ValueError), self._context.headers_of(file) as headers:
                found = headers.build_id
            self._build_ids[file] = found.hex() if found else None
        return self._build_ids[file]

    def resolve_pending(self) -> None:
        """Asks the ELF worker about all the offsets that are waiting, a file at a time."""
        while self._pending:
            file, wanted = self._pending.popitem()
            answers, reason = [Answer()] * len(wanted), _STRIPPED
            _, _, first = wanted[0]
            path = (first.path or "").removesuffix(_DELETED)
            try:
                answers = self._ask(file, path, [offset for offset, _, _ in wanted])
            except UnreadableError as error:
                reason = f"the file gives no names: {error}"
                self._context.notes.append(f"{path or 'an image'} gives no names: {error}")
            for (_, source, name), answer in zip(wanted, answers, strict=True):
                if answer.symbol:
                    name.symbol, name.source, name.places = answer.symbol, source, answer.places
                    continue
                name.reason, name.is_backdated = reason, False
                if answer.start is not None:
                    name.label = f"{self._short_name(file, name.path or '')}+{answer.start:#x}"
            if any(answer.lacks_split_unit for answer in answers):
                self._context.notes.append(
                    f"some inlined functions of {path or 'an image'} are not shown: their .dwo "
                    "files were not found, or are of another build. Put those, or their .dwp "
                    "file, beside it, and ask again"
                )

    def _short_name(self, file: str, path: str) -> str:
        """Names a binary for a label. One that is not the first of its name gains its hash."""
        name = path.removesuffix(_DELETED).rpartition("/")[2] or "[anonymous]"
        first = self._context.labelled.setdefault(name, content_of(file))
        return name if first == content_of(file) else f"{name}@{content_of(file)[:8]}"

    def _ask(self, file: str, path: str, offsets: list[int]) -> list[Answer]:
        """Looks offsets up while the copy is checked, since each takes about as long."""
        copy = self._context.copy_path(file)
        with ExitStack() as stack:
            with suppress(OSError):  # the look-up says that it is lost
                is_damaged = check_copy(file, stack.enter_context(self._context.open_copy(file)).fd)
                stack.callback(_refuse_if, is_damaged, copy)
            debug = DebugFiles(self._context, file, os.fsencode(path), self._debug_dirs)
            return self._look_up(file, copy, offsets, stack.enter_context(debug))

    def _look_up(
        self, file: str, copy: Path, offsets: list[int], debug: DebugFiles
    ) -> list[Answer]:
        """Asks, and asks again whenever a debug file that the answers call for can be found."""
        elf, lines = self._context.elf, self._with_lines
        answers = elf.look_up(copy, offsets, debug.fds, lines)
        is_lacking = not all(answer.symbol and (answer.places or not lines) for answer in answers)
        if is_lacking and file not in self._has_no_debug_file:
            if debug.seek():
                answers = elf.look_up(copy, offsets, debug.fds, lines)
            else:
                self._has_no_debug_file.add(file)
        if any(a.lacks_split_unit for a in answers) and file not in self._has_no_split_files:
            if debug.seek_split():
                answers = elf.look_up(copy, offsets, debug.fds, lines)
            else:
                self._has_no_split_files.add(file)
        return answers


def _refuse_if(is_damaged: Callable[[], bool], path: Path) -> None:
    if is_damaged():
        raise UnreadableError(f"its copy is damaged; put the original at {path}")
