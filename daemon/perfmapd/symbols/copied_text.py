"""Finds a file's text that has been copied in place, as programs do to put it on huge pages."""

from collections.abc import Iterator

from perfmapd.model.mapping import SMALLEST_PAGE_BITS, Mapping
from perfmapd.symbols.anon_elf import Piece, Read
from perfmapd.symbols.elf_headers import EXECUTABLE, ProgramHeader

PAGE = 1 << SMALLEST_PAGE_BITS
_LARGEST_PAGE = 1 << 16
_CHUNK = 1 << 20


def likely_places(loads: list[ProgramHeader], neighbour: Mapping, region: Mapping) -> list[Piece]:
    """Returns where in a region the text would be, going by another mapping of its file."""
    # lld's segments share file pages, so the neighbour may be any of several.
    biases = {
        neighbour.start - neighbour.offset + segment.offset - segment.address
        for segment in loads
        if segment.offset - _LARGEST_PAGE < neighbour.offset < segment.end
    }
    places = []
    for bias in sorted(biases):
        for segment in loads:
            home = bias + segment.address
            start, end = max(home, region.start), min(home + segment.size, region.end)
            if segment.flags & EXECUTABLE and start < end:
                places.append(Piece(start, end, segment.offset + start - home))
    return places


def pages_of(piece: Piece, read: Read) -> Iterator[tuple[Piece, bytes]]:
    """Yields a piece's part of each page, with its bytes. Parts of only zeros hold no code yet."""
    for low in range(piece.start & -PAGE, piece.end, _CHUNK):
        data = read(min(_CHUNK, piece.end - low), low)
        for page in range(low, low + len(data), PAGE):
            start, end = max(page, piece.start), min(page + PAGE, piece.end)
            if (content := data[start - low : end - low]).strip(b"\0"):
                yield Piece(start, end, piece.offset + start - piece.start), content


def confirmed(place: Piece, read_memory: Read, read_file: Read) -> list[Piece]:
    """Returns the pages that hold the file's own bytes."""
    return [
        page
        for page, content in pages_of(place, read_memory)
        if content == read_file(len(content), page.offset)
    ]


def joined(pieces: list[Piece]) -> list[Piece]:
    runs: list[Piece] = []
    for piece in sorted(pieces):
        if runs and runs[-1].end == piece.start == piece.offset + runs[-1].start - runs[-1].offset:
            runs[-1] = runs[-1]._replace(end=piece.end)
        else:
            runs.append(piece)
    return runs
