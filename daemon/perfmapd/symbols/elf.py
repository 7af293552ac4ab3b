"""Names and unwind rules from ELF files, asked of the ELF worker."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from perfmapd.native.elf import Place
from perfmapd.workers.asking import Asker, WorkerFailedError

_TIMEOUT_SECONDS = 20.0
_IDLE_SECONDS = 20

Answer = tuple[str | None, tuple[Place, ...]]


def _answers(rows: Any, count: int) -> list[Answer]:
    """Checks the worker's answer, since the worker has read an untrusted file."""
    if len(rows) != count:
        raise ValueError
    return [
        (
            str(symbol) if symbol else None,
            tuple((f and str(f), file and str(file), n and int(n)) for f, file, n in places),
        )
        for symbol, places in rows
    ]


class UnreadableError(Exception):
    """Says why a file gives no names."""


class ElfNamer(Asker):
    """Asks the ELF worker."""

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
        self, path: Path, offsets: list[int], debug_fds: Sequence[int] = (), lines: bool = False
    ) -> list[Answer]:
        """Names offsets in a file. `debug_fds` are its debug file, then its shared DWARF."""
        try:
            fd = self.open(path)
        except OSError as error:
            raise UnreadableError(f"its copy in the recording is lost: {error.strerror}") from None
        try:
            # A bad debug file, or bad DWARF, must not cost the names that there are without it.
            for fds, with_lines in dict.fromkeys([((fd, *debug_fds), lines), ((fd,), False)]):
                key = f"{path.parent.name}/{path.name}:{[os.fstat(n).st_ctime_ns for n in fds]}"
                wanted = "lines" if with_lines else "names"
                with suppress(WorkerFailedError, TypeError, ValueError):
                    answer = self.ask((key, wanted), [key, offsets, wanted], fds)
                    if isinstance(answer, str):
                        raise UnreadableError(answer)
                    return _answers(answer, len(offsets))
        finally:
            os.close(fd)
        raise UnreadableError("reading its symbols failed or took too long")

    def rules(self, key: str, fds: Sequence[int], sites: list[int]) -> bytes:
        """Returns the unwind rules at these sites, or none. Raises WorkerFailedError.

        `key` stands for what the descriptors hold.
        """
        return self._ask_for_rules("rules", key, fds, sites)

    def generated_rules(self, key: str, fd: int, sites: list[int]) -> bytes:
        """Does what `rules` does, for a file that has a process's JIT code at its addresses."""
        return self._ask_for_rules("generated", key, [fd], sites)

    def _ask_for_rules(self, wanted: str, key: str, fds: Sequence[int], sites: list[int]) -> bytes:
        with suppress(TypeError, ValueError):
            (text,) = self.ask((key, wanted), [key, sites, wanted], fds)
            return bytes.fromhex(text)
        return b""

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
