"""The frames of a call tree, and which of them each named address stands for."""

from collections.abc import Iterator
from typing import NamedTuple

from perfmapd.model.frames import CUT_MARKER, KINDS_OF_CODE, FrameKind
from perfmapd.model.mapping import Mapping
from perfmapd.native.elf import Place
from perfmapd.native.query.call_tree import (
    FUNCTION_SITE,
    KERNEL_SITE,
    MARKER_SITE,
    SKIP,
    UNLESS_INNERMOST,
    UNLESS_OUTERMOST,
    USER_SITE,
    WHOLE_STACKS,
    Site,
)
from perfmapd.native.samples import UNSAMPLED_IP
from perfmapd.numbered import Numbered
from perfmapd.query.access import KernelAccess
from perfmapd.query.functions.names import is_called
from perfmapd.query.symbolize.file_names import FileNames
from perfmapd.query.symbolize.frame_filter import shows_truncation
from perfmapd.query.symbolize.names import NO_STACK, NOT_CODE, Name

SITE_KINDS = {
    USER_SITE: FrameKind.NATIVE,
    KERNEL_SITE: FrameKind.KERNEL,
    FUNCTION_SITE: FrameKind.NAMED,
}


class Detail(NamedTuple):
    """How finely stacks are told apart."""

    depth: int = WHOLE_STACKS  # 0 for no frames at all
    lines: bool = False
    addresses: bool = False
    backdating: bool = False
    kinds: frozenset[FrameKind] = KINDS_OF_CODE  # of the frames that are kept
    under: str | None = None  # a function that each stack must have
    inline: bool = False  # whether an inlined function is a frame
    locations: bool = False  # whether each frame has its `CodeLocation`
    unsplit: frozenset[str] = frozenset()  # the paths whose stripped functions are not told apart

    @property
    def is_filtered(self) -> bool:
        return self.kinds != KINDS_OF_CODE


class Module(NamedTuple):
    """The mapping of a binary that a frame lies in."""

    start: int
    end: int
    offset: int
    build_id: str | None


class CodeLocation(NamedTuple):
    """Where the instruction of a frame is to be found."""

    position: int  # in the copy, or else in memory
    copy: str | None = None  # in the binary store
    # Of JIT code: its run, its pid, and the start, size and time of its symbol.
    generated: tuple[int, ...] | None = None
    is_caller: bool = False  # then the position may be within the instruction, not at its start


class Frame(NamedTuple):
    """A named frame of the call tree. `Detail` decides which of the optional fields are set."""

    symbol: str | None
    path: str | None
    kind: FrameKind
    is_backdated: bool = False
    places: tuple[Place, ...] = ()
    address: int = 0
    module: Module | None = None
    # For a stripped function: what it goes by, and its binary's name in the binary store.
    label: str | None = None
    copy: str | None = None
    is_inlined: bool = False
    location: CodeLocation | None = None

    @property
    def name(self) -> str | None:
        """What its function goes by."""
        return self.symbol or self.label


# The root of every stack that ended early, so that its outermost frame does not pass for an entry.
# It also stands where native frames are missing below an interpreter's.
TRUNCATED = Frame(None, "[truncated]", FrameKind.MARKER)
# The whole stack of CPU time that was measured but not sampled. It has a period and no count.
UNSAMPLED = Frame("[unsampled]", "[unsampled]", FrameKind.MARKER)


class TreeFrames:
    """Makes the frames of one call tree, and numbers them."""

    def __init__(self, detail: Detail, access: KernelAccess) -> None:
        self._detail, self._access = detail, access
        self._frames: Numbered[Frame] = Numbered()
        self.in_order = self._frames.items_in_order
        self._modules: dict[tuple[object, ...], Module] = {}

    def is_sought(self, name: Name) -> bool:
        """Says whether a name is of the function that each stack must have."""
        if (under := self._detail.under) is None:
            return False
        inlined = (function for function, _, _ in name.places if self._detail.inline)
        return any(is_called(symbol, under) for symbol in (name.symbol or name.label, *inlined))

    def labels(
        self, site: Site, name: Name, mapping: Mapping | None, run: int, files: FileNames
    ) -> list[int]:
        """Gives the number of each frame that a site stands for, outermost first."""
        address, _, site_kind, is_caller = site
        detail = self._detail
        if site_kind == MARKER_SITE:
            is_shown = shows_truncation(detail.kinds, address == CUT_MARKER)
            return [self._frames[TRUNCATED] | UNLESS_INNERMOST if is_shown else SKIP]
        if address == UNSAMPLED_IP and not is_caller:
            return [SKIP if detail.is_filtered else self._frames[UNSAMPLED]]
        kind = name.kind_of(SITE_KINDS[site_kind])
        if kind not in detail.kinds or not self._access.shows_frame(kind, not is_caller):
            return [SKIP]
        is_backdated = detail.backdating and name.is_backdated and not is_caller
        frame = Frame(name.symbol, name.path, kind, is_backdated, name.places)
        if name.label and name.origin and name.path not in detail.unsplit:
            frame = frame._replace(label=name.label, copy=name.origin[0])
        has_address = site_kind != FUNCTION_SITE and name is not NO_STACK
        if detail.addresses and has_address and self._access.shows_address(address, kind):
            frame = frame._replace(address=address)
            if mapping:
                frame = self._placed(frame, name, mapping, files)
        if detail.locations and has_address and self._access.shows_address(address, kind):
            frame = frame._replace(location=_location(site, name, run))
        # Where a frame pointer is missing, what follows is rubbish, and mostly in no code.
        if name is NOT_CODE and is_caller:
            return [self._frames[frame] | UNLESS_OUTERMOST]
        # An address is one place in the code, so its inlined functions stay among its `places`.
        if detail.inline and frame.places and not detail.addresses:
            return [self._frames[own] for own in _with_inlined(frame, detail.lines)]
        return [self._frames[frame]]

    def _placed(self, frame: Frame, name: Name, mapping: Mapping, files: FileNames) -> Frame:
        """Adds the frame's module.

        A binary keeps the address at which it was first seen. With its real one in each process,
        no two processes would share a stack.
        """
        # Copied text, and an image in anonymous memory, lie at an offset of their own.
        file, offset = name.origin or (None, mapping.offset_of(frame.address))
        start = max(mapping.start, frame.address - offset)
        build_id = files.build_id(file) if file else None
        module = Module(start, mapping.end, offset - frame.address + start, build_id)
        if file:
            key = (file, frame.path, module.offset, module.end - start)
            module = self._modules.setdefault(key, module)
        return frame._replace(address=frame.address - start + module.start, module=module)


def _location(site: Site, name: Name, run: int) -> CodeLocation:
    address, pid, _, is_caller = site
    if name.origin:
        return CodeLocation(name.origin[1], name.origin[0], is_caller=bool(is_caller))
    generated = (run, pid, *name.function) if name.function else None
    return CodeLocation(address, None, generated, bool(is_caller))


def _with_inlined(frame: Frame, lines: bool) -> Iterator[Frame]:
    """Yields a frame, and one for each function that is inlined there, outermost first."""
    for depth, (function, file, line) in enumerate(reversed(frame.places)):
        yield frame._replace(
            symbol=function or "[inlined]" if depth else frame.symbol,
            is_inlined=depth > 0,
            is_backdated=frame.is_backdated and depth == len(frame.places) - 1,
            places=((None, file, line),) if lines else (),
        )
