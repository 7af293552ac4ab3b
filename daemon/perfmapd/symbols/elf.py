"""Names and unwind rules from ELF files, asked of the ELF worker."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from perfmapd.native.elf import Answer, Extent, Skeleton
from perfmapd.workers.asking import Asker, WorkerFailedError

_TIMEOUT_SECONDS = 20.0
_IDLE_SECONDS = 20


class DebugFds(NamedTuple):
    """The descriptors of a file's debug files."""

    own: int | None = None
    shared: int | None = None  # from dwz
    split: int | None = None  # an archive of .dwo and .dwp files


_ALONE = DebugFds()


def _answers(rows: Any, count: int) -> list[Answer]:
    """Checks the worker's answer, since the worker has read an untrusted file."""
    if len(rows) != count:
        raise ValueError
    return [
        Answer(
            str(symbol) if symbol else None,
            tuple((f and str(f), file and str(file), n and int(n)) for f, file, n in places),
            None if start is None else int(start),
            bool(lacks_split_unit),
        )
        for symbol, places, start, lacks_split_unit in rows
    ]


def _rules_in(answer: Any) -> bytes:
    with suppress(TypeError, ValueError):
        (text,) = answer
        return bytes.fromhex(text)
    return b""


class UnreadableError(Exception):
    """Says why a file gives no names."""


class ElfNamer(Asker):
    """Has the ELF worker read files, and checks what it answers."""

    def __init__(
        self,
        timeout_seconds: float = _TIMEOUT_SECONDS,
        idle_seconds: int = _IDLE_SECONDS,
        on_failure: Callable[[str], None] = lambda cause: None,
    ) -> None:
        super().__init__("perfmapd.symbols.elf_worker", timeout_seconds, idle_seconds, on_failure)

    @staticmethod
    def open(path: Path) -> int:
        """Opens a copy without blocking or following a link: a recording may come from anyone."""
        return os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)

    def look_up(
        self, path: Path, offsets: list[int], debug: DebugFds = _ALONE, lines: bool = False
    ) -> list[Answer]:
        """Names offsets in a file."""
        # A bad debug file, or bad DWARF, must not cost the names that there are without it.
        for some, with_lines in dict.fromkeys([(debug, lines), (_ALONE, False)]):
            with suppress(WorkerFailedError, TypeError, ValueError):
                rows = self._ask_of_path(path, some, "lines" if with_lines else "names", offsets)
                return _answers(rows, len(offsets))
        raise UnreadableError("reading its symbols failed or took too long")

    def name_in(self, fd: int, offset: int) -> str | None:
        """Names one offset of a file that is in no recording."""
        found = os.fstat(fd)
        with suppress(WorkerFailedError, TypeError, ValueError):
            key = f"{found.st_dev}:{found.st_ino}:{found.st_ctime_ns}"
            return _answers(self._ask(key, fd, _ALONE, "names", [offset]), 1)[0].symbol
        return None

    def extents(self, path: Path, offsets: list[int], debug: DebugFds) -> set[Extent]:
        """Gives the functions that hold these offsets, or none if the file cannot be read."""
        with suppress(UnreadableError, WorkerFailedError, TypeError, ValueError):
            rows = self._ask_of_path(path, debug, "extents", offsets)
            return {Extent._make(map(int, row)) for row in rows if row}
        return set()

    def skeletons(self, path: Path, debug: DebugFds) -> list[Skeleton]:
        """Lists a file's split units, or none if it cannot be read."""
        with suppress(UnreadableError, WorkerFailedError, TypeError, ValueError):
            rows = self._ask_of_path(path, debug, "skeletons", [])
            return [Skeleton(int(id) % 2**64, str(folder), str(file)) for id, folder, file in rows]
        return []

    def _ask_of_path(self, path: Path, debug: DebugFds, wanted: str, offsets: list[int]) -> Any:
        try:
            fd = self.open(path)
        except OSError as error:
            raise UnreadableError(f"its copy in the recording is lost: {error.strerror}") from None
        try:
            versions = [None if n is None else os.fstat(n).st_ctime_ns for n in (fd, *debug)]
            key = f"{path.parent.name}/{path.name}:{versions}"
            if isinstance(answer := self._ask(key, fd, debug, wanted, offsets), str):
                raise UnreadableError(answer)
            return answer
        finally:
            os.close(fd)

    def _ask(self, key: str, fd: int, debug: DebugFds, wanted: str, offsets: list[int]) -> Any:
        request = [key, offsets, wanted, [n is not None for n in debug]]
        return self.ask((key, wanted), request, [n for n in (fd, *debug) if n is not None])

    def rules(self, key: str, fd: int, sites: list[int], debug: DebugFds = _ALONE) -> bytes:
        """Returns the unwind rules at these sites, or none. Raises WorkerFailedError.

        `key` stands for what the descriptors hold.
        """
        return _rules_in(self._ask(key, fd, debug, "rules", sites))

    def generated_rules(self, key: str, fd: int, sites: list[int]) -> bytes:
        """Does what `rules` does, for a file that has a process's JIT code at its addresses."""
        return _rules_in(self._ask(key, fd, _ALONE, "generated", sites))

    def forget(self, key: str) -> None:
        """Has the worker unmap the file that `rules` gave it. A worker that fails is ended."""
        if self.has_worker:
            with suppress(WorkerFailedError, OSError):
                self.ask(key, key, ())

    def demangle(self, names: list[str]) -> list[str]:
        """Returns the names demangled or, if the worker fails, as they are."""
        try:
            answer = self.ask(hash(tuple(names)), names, ())
        except WorkerFailedError:
            return names
        is_sound = isinstance(answer, list) and len(answer) == len(names)
        return list(map(str, answer)) if is_sound else names
