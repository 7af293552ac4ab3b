"""One visit to a program's memory, in search of ELF images and of copies of its files' text."""

import os
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import filterfalse, islice

from perfmapd.kernel import proc
from perfmapd.kernel.files.mapped_files import open_mapped
from perfmapd.kernel.files.remote_files import Files
from perfmapd.kernel.files.roots import Root
from perfmapd.kernel.process_memory import ProcessMemory
from perfmapd.model.events import Mmap
from perfmapd.model.mapping import EXECUTE, SHARED, WRITE, Backing, Mapping, is_anonymous
from perfmapd.model.symbols.jit_symbols import ANON_ELF, COPIED_TEXT
from perfmapd.open_file import OpenFile
from perfmapd.recorder.binaries.debug_finder import Binary
from perfmapd.recorder.binaries.debug_search import DebugSearch
from perfmapd.recorder.jit.findings import FoundImage
from perfmapd.recorder.jit.programs import Program
from perfmapd.store.binary_store import BinaryStore, OverQuotaError
from perfmapd.store.copies import ChangedError
from perfmapd.symbols import anon_elf, copied_text
from perfmapd.symbols.anon_elf import MemoryImage, Piece, Read
from perfmapd.symbols.copied_text import PAGE
from perfmapd.symbols.elf_headers import MAGIC, Headers, ProgramHeader

_WIDEST_GAP = 2 << 20  # between an image's segments
_NEAR = 1 << 20  # how much is searched of the memory below code
_MAX_NEIGHBOURS = 8
_MAX_HEADERS = 64  # in one block
_MAX_LAYOUTS = 4096


def _within(pieces: Iterable[Piece], region: Mapping) -> list[Piece]:
    return sorted(
        Piece(start, end, piece.offset + start - piece.start)
        for piece in pieces
        if (start := max(piece.start, region.start)) < (end := min(piece.end, region.end))
    )


class FinderTools:
    """What all visits share."""

    def __init__(self, files: Files, binary_store: BinaryStore, debug_search: DebugSearch) -> None:
        self.files, self.binary_store, self.debug_search = files, binary_store, debug_search
        self.layouts: dict[Backing, list[ProgramHeader]] = {}  # only a guide to where to compare
        self.uncaptured = 0


class Finder:
    """Searches one program's memory, given its mappings as they are now."""

    def __init__(
        self,
        tools: FinderTools,
        program: Program,
        memory: ProcessMemory,
        mappings: list[Mapping],
        own_files: set[tuple[int, int]],
    ) -> None:
        self._tools, self._program, self._memory = tools, program, memory
        self._mappings, self._own_files = mappings, own_files
        self._entered: dict[Mapping, OpenFile | None] = {}

    def is_memory(self, mapping: Mapping) -> bool:
        """Tells whether a mapping may hold generated code, as opposed to a captured binary's."""
        return is_anonymous(mapping.backing) or mapping.backing.device_and_inode in self._own_files

    def regions(self, start: int, end: int) -> list[Mapping]:
        """Returns the executable memory in a range."""
        first = bisect_left(self._mappings, start + 1, key=lambda mapping: mapping.end)
        last = bisect_left(self._mappings, end, key=lambda mapping: mapping.start)
        return [m for m in self._mappings[first:last] if m.perms & EXECUTE and self.is_memory(m)]

    def enter(self, region: Mapping) -> None:
        """Prepares a region for reading: one that has a file is read through that too."""
        if region.backing.device_and_inode in self._own_files and region not in self._entered:
            self._entered[region] = None
            with suppress(OSError):
                self._entered[region] = file = self._open(region)
                self._memory.add_view(region, file)

    def _neighbours_below(self, region: Mapping) -> list[Mapping]:
        """Returns the few mappings below a region, the nearest first."""
        index = bisect_left(self._mappings, region)
        return self._mappings[max(index - _MAX_NEIGHBOURS, 0) : index][::-1]

    def below(self, region: Mapping) -> list[tuple[int, int]]:
        """Returns where an image's header may be, if its code is at the start of the region."""
        spans, floor = [], region.start
        for mapping in self._neighbours_below(region):
            if not self.is_memory(mapping) or floor - mapping.end > _WIDEST_GAP:
                break
            floor = mapping.start
            spans.append((floor, floor + PAGE))
            if (start := max(floor + PAGE, region.start - _NEAR)) < mapping.end:
                spans.append((start, mapping.end))
        return spans

    def headers_in(self, start: int, end: int) -> Iterator[int]:
        for low, high in self._memory.populated(start, end):
            data, at = self._memory.read(high - low, low), -1
            for _ in range(_MAX_HEADERS):
                if (at := data.find(MAGIC, at + 1)) < 0:
                    break
                yield low + at

    def image_at(self, base: int) -> FoundImage | None:
        if not (image := anon_elf.recognise(self._memory.read, base)):
            return None
        code = [
            part
            for piece in image.code
            for region in self.regions(piece.start, piece.end)
            for part in _within([piece], region)
        ]
        capture = partial(self._capture_image, image, self._memory.read)
        found = FoundImage(
            (ANON_ELF, base), sorted(code), image.identity, image.ends, b"image", capture
        )
        return found if code else None

    def member_of(self, region: Mapping) -> FoundImage | None:
        """Finds the ELF file whose code a region shows, if that lies inside the region's file.

        Its loader need not have mapped its header, and will not have mapped its symbols.
        """
        if region.perms & (WRITE | SHARED) or not (file := self._entered.get(region)):
            return None

        def read(size: int, offset: int) -> bytes:
            return file.read(size, offset).ljust(size, b"\0")

        shift = region.start - region.offset
        for base in self._likely_members(region, file):
            if not (image := anon_elf.recognise(read, base)):
                continue
            moved = (Piece(p.start + shift, p.end + shift, p.offset) for p in image.code)
            if code := _within(moved, region):
                capture = partial(self._capture_image, image, read)
                return FoundImage(
                    (ANON_ELF, code[0].start), code, image.identity, [], b"image", capture
                )
        return None

    def _likely_members(self, region: Mapping, file: OpenFile) -> Iterator[int]:
        """Yields offsets in the region's file: of headers just before it, and of its neighbours."""
        floor = max(region.offset - _NEAR, 0)
        at = len(data := file.read(region.offset + PAGE - floor, floor))
        for _ in range(_MAX_HEADERS):
            if (at := data.rfind(MAGIC, 0, at)) < 0:
                break
            yield floor + at
        inode = region.backing.device_and_inode
        for mapping in self._neighbours_below(region):
            if mapping.backing.device_and_inode == inode and mapping.offset < floor:
                yield mapping.offset

    def _capture_image(self, image: MemoryImage, read: Read) -> str | None:
        program, tools = self._program, self._tools
        try:
            file = tools.binary_store.add(program.owner, image.size, partial(image.chunks, read))
        except (OverQuotaError, OSError):
            tools.uncaptured += 1
            return None
        leads = proc.files_at_hand(program.pid, program.tid)
        tools.debug_search.request(
            Binary(file, b"", Root.of(program.pid, program.tid), leads=leads)
        )
        return file

    def copies_in(self, region: Mapping, files: ExitStack) -> list[FoundImage]:
        """Finds copied text of the files mapped on either side. They stay open in `files`."""
        index = bisect_left(self._mappings, region)
        above = self._mappings[index + 1 : index + 1 + _MAX_NEIGHBOURS]
        claims = {
            (neighbour.backing, place): neighbour
            for side in (self._neighbours_below(region), above)
            for neighbour in islice(filterfalse(self.is_memory, side), 2)
            for place in copied_text.likely_places(self._layout(neighbour), neighbour, region)
        }
        found = [self._compare(neighbour, place, files) for (_, place), neighbour in claims.items()]
        # Padding matches under a wrong guess too.
        best: list[FoundImage] = []
        for one in sorted(filter(None, found), key=lambda f: sum(p.start - p.end for p in f.code)):
            start, end = one.code[0].start, one.code[-1].end
            if all(end <= other.code[0].start or other.code[-1].end <= start for other in best):
                best.append(one)
        return best

    def _open(self, mapping: Mapping) -> OpenFile:
        event = Mmap(mapping.reported_ns, self._program.pid, self._program.tid, mapping)
        return self._tools.files.open(mapping.backing.device, open_mapped, event)

    def _layout(self, mapping: Mapping) -> list[ProgramHeader]:
        layouts = self._tools.layouts
        if mapping.backing.inode and mapping.backing not in layouts:
            if len(layouts) >= _MAX_LAYOUTS:
                layouts.clear()
            layouts[mapping.backing] = []
            with suppress(OSError, ValueError), self._open(mapping) as file:
                layouts[mapping.backing] = Headers(file.read).loads
        return layouts.get(mapping.backing, [])

    def _compare(self, neighbour: Mapping, place: Piece, files: ExitStack) -> FoundImage | None:
        try:
            file = files.enter_context(self._open(neighbour))
            pages = copied_text.confirmed(place, self._memory.read, file.read)
            found, path = file.stat(), neighbour.backing.path
        except ProcessLookupError:
            raise
        except OSError:
            return None
        if not pages:
            return None
        identity = found.st_ino, found.st_size, found.st_mtime_ns, place.start - place.offset
        capture = partial(self._capture_file, file, found, neighbour.backing)
        return FoundImage(
            (COPIED_TEXT, place.start), copied_text.joined(pages), identity, [], path, capture
        )

    def _capture_file(self, file: OpenFile, found: os.stat_result, backing: Backing) -> str | None:
        try:
            copy = self._tools.binary_store.add_file(file, found)
        except (OverQuotaError, ChangedError, OSError):
            self._tools.uncaptured += 1
            return None
        root = Root.of(self._program.pid, self._program.tid)
        self._tools.debug_search.request(Binary(copy, backing.path, root, backing.device))
        return copy
