"""Finds the code that a perf.data ran. A path proves nothing; a build id does."""

import os
import re
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from itertools import groupby
from pathlib import Path

from perfmapd.importer.description import Description, padded
from perfmapd.importer.sideband import KERNEL_TEXT, Sideband
from perfmapd.kernel import system
from perfmapd.kernel.files.remote_files import Files
from perfmapd.kernel.files.roots import ANYONE, Root
from perfmapd.model.events import Event, Mmap
from perfmapd.model.file_id import FileId
from perfmapd.model.mapping import EXECUTE, FOREVER, Backing, is_anonymous
from perfmapd.model.procmaps import format_path
from perfmapd.open_file import OpenFile
from perfmapd.recorder.binaries.debug_finder import Binary, DebugFinder
from perfmapd.recorder.binaries.images import ImageBook
from perfmapd.recorder.binaries.kernel_symbols import KernelSymbols
from perfmapd.store.binary_store import BinaryStore
from perfmapd.store.copies import ChangedError
from perfmapd.store.index import VDSO_KEY, kernel_key
from perfmapd.store.summary import Summary
from perfmapd.symbols import kallsyms
from perfmapd.symbols.debug_files import USUAL_FOLDER
from perfmapd.symbols.elf_headers import MAGIC, Headers, build_id_among

KERNEL = "the kernel"  # among the paths that are missing
_VDSO = b"[vdso]"
_COARSE_CLOCK_NS = 10_000_000  # by which files are dated
_OVERWRITTEN = "the file was written to after it had been mapped"


def _build_id(fd: int) -> bytes | None:
    with suppress(ValueError, OSError):
        return (found := Headers.of_file(fd).build_id) and padded(found)
    return None


def _in_perfs_cache(build_id: bytes) -> Iterator[bytes]:
    """Yields where perf's cache may have a build: a folder, or in old caches the file itself."""
    top = os.environ.get("PERF_BUILDID_DIR") or os.path.expanduser("~/.debug")
    for length in (20, 16, 8):
        if not build_id[length:].strip(b"\0"):
            yield os.fsencode(f"{top}/.build-id/{build_id[:1].hex()}/{build_id[1:length].hex()}")


def _moved(text: bytes, shift: int) -> bytes:
    """Shifts the kernel addresses in a kallsyms text, as KASLR does from boot to boot."""

    def move(match: re.Match[bytes]) -> bytes:
        return b"%016x" % (int(match[0], 16) + shift & 2**64 - 1) if match[0] >= b"8" else match[0]

    return re.sub(rb"(?m)^[0-9a-f]{16}", move, text) if shift else text


class BinaryFinder:
    """Copies the binaries that a perf.data ran into the binary store.

    With `trusts_paths`, one that has no build id is taken from its path, if it has the inode.
    """

    def __init__(
        self,
        description: Description,
        sideband: Sideband,
        binary_store: BinaryStore,
        beside: Path | None,
        trusts_paths: bool,
    ) -> None:
        self.images = ImageBook()
        self.missing: set[str] = set()  # the paths of those that have a build id
        self.unidentified: set[str] = set()  # and of those that have none
        self.overwritten: set[str] = set()  # and of those that changed after they were mapped
        self.unnamed_modules: set[str] = set()
        self._description, self._sideband, self._binary_store = description, sideband, binary_store
        self._beside, self.trusts_paths = beside, trusts_paths
        self._kernel_id = sideband.kernel_build_id or self._listed(KERNEL_TEXT)
        self._debug_finder = DebugFinder(Files(), binary_store, [Path(os.fsdecode(USUAL_FOLDER))])
        self._capture = cache(self._find)

    def _listed(self, path: bytes) -> bytes | None:
        """Gives the build id that perf has listed for a path, if it has listed just one."""
        ids = self._description.build_ids.get(path, set())
        return next(iter(ids)) if len(ids) == 1 else None

    def capture(self, events: Iterable[Event], summary: Summary) -> None:
        """Stores every file that was mapped as code, the vDSO and the kernel's symbols."""
        reports: dict[FileId, list[tuple[Backing, int]]] = defaultdict(list)
        latest: dict[bytes, Backing] = {}
        for event in events:
            if isinstance(event, Mmap) and event.mapping.perms & EXECUTE:
                backing = event.mapping.backing
                if backing.device and not is_anonymous(backing):
                    reports[FileId.of(backing)].append((backing, event.time_ns))
                    latest[backing.path] = backing
        for file, found in reports.items():
            for backing, run in groupby(found, lambda report: report[0]):
                # perf lists the build id of what was at the path when it ended.
                listed = self._listed(backing.path) if latest[backing.path] == backing else None
                build_id = self._sideband.build_ids.get(backing, listed)
                times = [time_ns for _, time_ns in run]
                if stale := bisect_left(times, self._written_ns(backing, build_id, summary)):
                    self.overwritten.add(format_path(backing.path))
                    self.images.add(file.key, times[0], times[stale - 1], None, _OVERWRITTEN)
                if stale < len(times):
                    build_id = build_id or self._unlisted_id(backing, times[stale], summary)
                    outcome = self._capture(backing.path, build_id, backing.inode)
                    self.images.add(file.key, times[stale], times[-1], *outcome)
        self._capture_vdso()
        self._capture_kernel()
        self._capture_modules()
        symbols = KernelSymbols(self.images, 0)
        for symbol_event in sorted(self._sideband.kernel_symbols):
            symbols.take(symbol_event)

    def _unlisted_id(self, backing: Backing, mapped_ns: int, summary: Summary) -> bytes | None:
        """Gives the build id of a file that is here and has not changed since it was mapped.

        perf lists only the files in which a sample fell, and not those of its callers.
        """
        is_here = self._description.host == os.uname().nodename and self._is_this_kernel
        if not (is_here and self._description.build_ids):
            return None
        # A copy of the perf.data makes the first too late, and a reboot the second.
        offset_ns = min(summary.clock_syncs[0].wall_offset_ns, time.time_ns() - time.monotonic_ns())
        with Root() as root:
            if (fd := root.open(backing.path, ANYONE)) is None:
                return None
        with open(fd, "rb"):
            found = os.fstat(fd)
            is_same = found.st_ino == backing.inode and found.st_ctime_ns < mapped_ns + offset_ns
            return _build_id(fd) if is_same else None

    def _written_ns(self, backing: Backing, build_id: bytes | None, summary: Summary) -> int:
        """Gives when the file was overwritten, by perf's clock, if its build id hides that.

        One in a mapping's own record hides nothing, nor does a listed one after perf has ended.
        """
        if backing in self._sideband.build_ids or not (build_id or self.trusts_paths):
            return 0
        with suppress(OSError):
            found = os.stat(backing.path)
            written_ns = (
                found.st_mtime_ns - summary.clock_syncs[0].wall_offset_ns - _COARSE_CLOCK_NS
            )
            if found.st_ino == backing.inode and (not build_id or written_ns < summary.ended_ns):
                return written_ns
        return 0

    def _find(
        self, path: bytes, build_id: bytes | None, inode: int
    ) -> tuple[str | None, str | None]:
        """Returns a file in the binary store, or else why there is none."""
        places = [path] if build_id or self.trusts_paths else []
        if build_id:
            if self._beside:
                places.append(os.fsencode(self._beside) + b"/" + path.rpartition(b"/")[2])
            ends = (b"/elf", b"/vdso", b"")
            places += (folder + end for folder in _in_perfs_cache(build_id) for end in ends)
        with Root() as root:
            for place in places:
                if (fd := root.open(place, ANYONE)) is None:
                    continue
                with open(fd, "rb"), suppress(ChangedError):
                    found = os.fstat(fd)
                    is_elf = os.pread(fd, len(MAGIC), 0) == MAGIC
                    has_inode = is_elf and found.st_ino == inode
                    if (_build_id(fd) == build_id) if build_id else has_inode:
                        file = self._binary_store.add_file(OpenFile(fd), found)
                        self._debug_finder.capture(Binary(file, place))
                        return file, None
        if not build_id:
            self.unidentified.add(format_path(path))
            return None, "the perf.data has no build id for it"
        self.missing.add(format_path(path))
        return None, "no file with its build id was found when it was imported"

    @cached_property
    def _is_this_kernel(self) -> bool:
        if not self._kernel_id:
            here, there = os.uname(), self._description
            is_same = (here.nodename, here.release) == (there.host, there.release)
            return self.trusts_paths and is_same
        with suppress(OSError):
            notes = Path("/sys/kernel/notes").read_bytes()
            return padded(build_id_among(notes, "=") or b"") == self._kernel_id
        return False

    def _capture_vdso(self) -> None:
        build_id, own = self._listed(_VDSO), system.read_vdso()
        found = Headers(lambda size, at: own[at : at + size]).build_id if own else None
        if own and (padded(found or b"") == build_id or self._is_this_kernel):
            self.images.add(
                VDSO_KEY, 0, FOREVER, self._binary_store.add(0, len(own), lambda: [own])
            )
        elif build_id:
            self.images.add(VDSO_KEY, 0, FOREVER, *self._find(_VDSO, build_id, 0))

    def _symbol_lists(self) -> Iterator[bytes]:
        with suppress(OSError):
            if self._is_this_kernel:
                yield system.read_kallsyms()
        if not self._kernel_id:
            return
        for folder in _in_perfs_cache(self._kernel_id):
            with suppress(OSError):
                yield Path(os.fsdecode(folder), "kallsyms").read_bytes()

    def _capture_kernel(self) -> None:
        """Stores the symbols of the kernel's own text, moved to where that boot had it."""
        symbol, then = self._sideband.kernel_landmark or (b"", 0)
        symbol_lists = self._symbol_lists() if then else ()  # with no landmark, none can be moved
        for text in symbol_lists:
            line = re.search(rb"(?m)^([0-9a-f]{16}) \w %s$" % re.escape(symbol), text)
            now = int(line[1], 16) if line else 0
            if now and (table := kallsyms.core_table(_moved(text, then - now))):
                key = kernel_key(table.name, table.start, table.end)
                self.images.add(key, 0, FOREVER - 1, self._binary_store.add_table(table.text))
                return
        if self._kernel_id:
            self.missing.add(KERNEL)

    def _capture_modules(self) -> None:
        """Stores the symbols of the modules that this kernel has still, at the same addresses."""
        loaded = system.loaded_modules() if self._is_this_kernel else set()
        here = {name for name, at in loaded if (name, int(at, 16)) in self._sideband.modules}
        text = system.read_kallsyms() if here else b""
        for table in kallsyms.module_tables(text, here, system.PAGE_SIZE):
            key = kernel_key(table.name, table.start, table.end)
            self.images.add(key, 0, FOREVER - 1, self._binary_store.add_table(table.text))
        self.unnamed_modules = {name for name, _ in self._sideband.modules} - here
