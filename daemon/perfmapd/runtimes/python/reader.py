"""Tells the BPF program that reads Python's frames which files are CPython."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import structlog

from perfmapd.kernel.probe import BpfProgram
from perfmapd.native.drain import Drain, Progress
from perfmapd.native.runtimes.python import Build, BuildTable, Interpreter, Segment
from perfmapd.native.unwinder import Code
from perfmapd.runtimes.builds import Builds, code_segments
from perfmapd.runtimes.protocol import MappedBinary
from perfmapd.runtimes.python.builds import recognise
from perfmapd.store.totals import PYTHON_SHORTFALLS, Totals
from perfmapd.symbols.elf_headers import Headers
from perfmapd.times import SECOND

log = structlog.get_logger()


def _segments(binary: MappedBinary, headers: Headers) -> Iterator[tuple[Segment, int]]:
    """Yields each way in which BPF may see the file's code, with the address stated for that."""
    found, seconds = binary.found, binary.found.st_mtime_ns // SECOND
    for offset, address in code_segments(headers):
        for inode in (found.st_ino, 0):
            yield Segment(inode, found.st_size, seconds, offset), address


class PythonReader:
    """The `Runtime` of CPython."""

    def __init__(self, program: BpfProgram, drain: Drain) -> None:
        self._table = BuildTable(program.fds["builds"], program.fds["settings"], drain)
        self._lock = threading.Lock()
        self._images: dict[Segment, set[int]] = {}  # the ids of those that have each
        self._builds: Builds[Build] = Builds()

    def note_binary(self, binary: MappedBinary) -> None:
        try:
            if recognised := recognise(binary.file.read):
                self._add(binary, *recognised)
        except OSError as error:
            log.warning(f"if {binary.path} is CPython, its frames are not read: {error.strerror}")

    def _add(self, binary: MappedBinary, build: Build, headers: Headers) -> None:
        if build.shortfall:
            why = PYTHON_SHORTFALLS[build.shortfall.name.lower()].meaning
            log.debug(f"the frames of {binary.path} are not read. {why}")
        else:
            log.debug(f"{binary.path} is CPython 3.{build.minor}")
        with self._lock:
            for segment, address in _segments(binary, headers):
                self._table.add(segment, address, build)
                self._images.setdefault(segment, set()).add(binary.image_id)
        self._builds.add(binary, headers, build)

    def interpreter_in(self, code: Iterable[Code]) -> Interpreter | None:
        found = self._builds.among(code)
        return Interpreter(*found) if found else None

    def forget_binaries(self, is_in_use: Callable[[int], bool]) -> None:
        self._builds.keep(is_in_use)
        with self._lock:
            for segment, ids in list(self._images.items()):
                ids -= {id for id in ids if not is_in_use(id)}
                if not ids:
                    del self._images[segment]
                    with suppress(FileNotFoundError):
                        self._table.remove(segment)

    def discover(self, pids: Iterable[int], deadline: float) -> bool:
        return False  # BPF finds each process's interpreter at its first sample

    def names_code_of(self, pid: int) -> bool:
        return False

    def answer(self) -> bool:
        return False

    def close(self) -> None:
        """Does nothing: it has no helper."""

    def count(self, progress: Progress) -> Totals:
        lost = progress.python.lost(PYTHON_SHORTFALLS)
        return Totals(python_stacks=progress.python.stacks, lost_python_stacks=lost)
