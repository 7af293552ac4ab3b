"""A name, or the reason that there is none."""

from dataclasses import dataclass, fields

from perfmapd.model.frames import FrameKind
from perfmapd.native.elf import Place
from perfmapd.query.rows.frames import LineFields, PlaceRow


def place_fields(place: Place) -> PlaceRow:
    symbol, file, line = place
    return {"symbol": symbol, "file": file, "line": line}


@dataclass(slots=True, eq=False)
class Name:
    """What an address is called, or why it has no name.

    One that needs the ELF worker is filled in by `Namer.resolve_pending`.
    """

    path: str | None
    symbol: str | None = None
    source: str | None = None
    reason: str | None = None
    is_backdated: bool = False
    is_generated: bool = False  # it is code that only its runtime can name
    lacks_copy: bool = False  # its file was not captured, or has been written to since
    places: tuple[Place, ...] = ()  # innermost first; the last is in `symbol` itself
    origin: tuple[str, int] | None = None  # a file in the binary store, and the offset in it
    # Of a JIT's function: its start, its size, and when its symbol was seen.
    function: tuple[int, int, int] | None = None
    label: str | None = None  # of a stripped function: its binary's name, and its start there
    kind: FrameKind | None = None  # that of a function which its runtime has named

    def kind_of(self, raw: FrameKind) -> FrameKind:
        """Gives the kind of a frame that has this name."""
        return self.kind or (FrameKind.JIT if self.is_generated or self.function else raw)

    def become(self, other: "Name") -> None:
        for field in fields(self):
            setattr(self, field.name, getattr(other, field.name))

    def source_lines(self) -> LineFields:
        *inlined, (_, file, line) = self.places or [(None, None, None)]
        return {"file": file, "line": line, "inlined": list(map(place_fields, inlined))}


NOT_CODE = Name(None, reason="no executable mapping holds it")
GAP = Name("[truncated]")  # frames are missing between two that are known
NO_STACK = Name("[no stack]", "[no stack]")
