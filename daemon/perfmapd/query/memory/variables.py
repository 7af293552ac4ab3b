"""Finds the ELF file that a piece of data was loaded from, by where that file's code lies."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from perfmapd.model.file_id import FileId
from perfmapd.model.mapping import EXECUTE, Lifetime, Mapping
from perfmapd.model.procmaps import format_path
from perfmapd.query.context import Context
from perfmapd.query.symbolize.naming import Namer
from perfmapd.query.timeline import Timeline
from perfmapd.symbols.elf_headers import EXECUTABLE, ProgramHeader


class DataSegment(NamedTuple):
    """A loaded ELF segment that is not code."""

    start: int
    end: int
    bias: int  # from an address that the file states to where that is
    file: str  # in the binary store
    path: str


class _LoadedFile(NamedTuple):
    segment: ProgramHeader
    data: DataSegment
    file_id: FileId


class LoadSegments:
    """The PT_LOAD segments of the recording's files."""

    def __init__(self, context: Context, namer: Namer, page_size: int) -> None:
        self._context, self._namer, self._page_size = context, namer, page_size
        self._loads: dict[str, list[ProgramHeader]] = {}

    def _of(self, file: str) -> list[ProgramHeader]:
        if file not in self._loads:
            self._loads[file] = []
            with suppress(OSError, ValueError), self._context.headers_of(file) as headers:
                self._loads[file] = headers.loads
        return self._loads[file]

    def beside(self, code: Mapping) -> list[_LoadedFile]:
        """Lists where a loader would have put the rest of the file."""
        image = code.backing.inode and self._namer.image_of(code)
        if not image or not (file := image.file):
            return []
        page, path, found = self._page_size, format_path(code.backing.path), []
        for text in (loads := self._of(file)):
            if text.flags & EXECUTABLE and text.offset & -page <= code.offset < text.end:
                bias = code.start - code.offset + text.offset - text.address
                for segment in (load for load in loads if not load.flags & EXECUTABLE):
                    start = bias + segment.address
                    end = start + segment.size_in_memory + page - 1 & -page
                    data = DataSegment(start & -page, end, bias, file, path)
                    found.append(_LoadedFile(segment, data, FileId.of(code.backing)))
        return found


class DataLayout:
    """Where the ELF data segments lie in one address space."""

    def __init__(self, segments: LoadSegments, timeline: Timeline) -> None:
        self._loaded: dict[Lifetime, _LoadedFile] = {}
        for mapping, died_ns in timeline.lifetimes:
            if not mapping.perms & EXECUTE:
                continue
            for loaded in segments.beside(mapping):
                place = mapping._replace(start=loaded.data.start, end=loaded.data.end)
                self._loaded[Lifetime(place, died_ns)] = loaded
        self._places = Timeline(timeline.mm_binding, list(self._loaded), [])

    def data_at(
        self, address: int, time_ns: int, mapping_at: Callable[[int], Mapping | None]
    ) -> DataSegment | None:
        """Finds the segment at an address, if its file is mapped there or, for .bss, just below."""
        for life in self._places.holders(address):
            if life.mapping.born_ns <= time_ns < life.died_ns:
                segment, data, file_id = self._loaded[life]
                start = data.bias + segment.address
                here, last = mapping_at(address), start + segment.size - 1
                is_bss = here and not here.backing.device and address > last
                witness = mapping_at(last) if is_bss else here
                if (
                    witness
                    and FileId.of(witness.backing) == file_id
                    and witness.start - witness.offset == start - segment.offset
                ):
                    return data
        return None
