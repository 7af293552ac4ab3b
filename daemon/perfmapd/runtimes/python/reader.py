"""Tells the BPF program that reads Python's frames which files are CPython."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

import structlog

from perfmapd.kernel.probe import BpfProgram
from perfmapd.kernel.system import PAGE_SIZE
from perfmapd.model.file_id import FileId
from perfmapd.native.drain import Drain, Progress
from perfmapd.native.python import Build, BuildTable, Interpreter, Segment, Shortfall
from perfmapd.native.unwinder import Code
from perfmapd.runtimes.protocol import MappedBinary
from perfmapd.runtimes.python.builds import recognise
from perfmapd.store.totals import PYTHON_SHORTFALLS, Totals
from perfmapd.symbols.elf_headers import EXECUTABLE, Headers
from perfmapd.times import SECOND

_MOST_SEGMENTS = 4  # of code, in one file

log = structlog.get_logger()


def _segments(binary: MappedBinary, headers: Headers) -> Iterator[tuple[Segment, int]]:
    """Yields each way in which BPF may see the file's code, with the address stated for that."""
    found, seconds = binary.found, binary.found.st_mtime_ns // SECOND
    code = [load for load in headers.loads if load.flags & EXECUTABLE]
    for load in code[:_MOST_SEGMENTS]:
        within_page = load.offset % PAGE_SIZE
        for inode in (found.st_ino, 0):
            segment = Segment(inode, found.st_size, seconds, load.offset - within_page)
            yield segment, load.address - within_page


class PythonReader:
    """The `Runtime` of CPython."""

    def __init__(self, program: BpfProgram, drain: Drain) -> None:
        self._table = BuildTable(program.fds["builds"], program.fds["settings"], drain)
        self._lock = threading.Lock()
        self._images: dict[Segment, set[int]] = {}  # the ids of those that have each
        # By file and offset: the latest image's id, the address stated for that, and its build.
        self._builds: dict[tuple[FileId, int], tuple[int, int, Build]] = {}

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
                self._builds[binary.file_id, segment.offset] = binary.image_id, address, build

    def interpreter_in(self, code: Iterable[Code]) -> Interpreter | None:
        """Finds the CPython among a process's code. The program's own, the lowest, comes first."""
        for start, _, offset, inode, _, device, _, path_crc in code if self._builds else ():
            if found := self._builds.get((FileId(device, inode, path_crc), offset)):
                return Interpreter(start, *found[1:])
        return None

    def forget_binaries(self, is_in_use: Callable[[int], bool]) -> None:
        with self._lock:
            self._builds = {key: own for key, own in self._builds.items() if is_in_use(own[0])}
            for segment, ids in list(self._images.items()):
                ids -= {id for id in ids if not is_in_use(id)}
                if not ids:
                    del self._images[segment]
                    with suppress(FileNotFoundError):
                        self._table.remove(segment)

    def count(self, progress: Progress) -> Totals:
        stacks, shortfalls = progress.python
        lost = {kind.name.lower(): shortfalls[kind] for kind in Shortfall if kind}
        return Totals(python_stacks=stacks, lost_python_stacks=lost)
