"""The selected samples as a tree of named stacks. C walks them, and we name what it finds."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from perfmapd.model.frames import CUT_MARKER, KINDS_OF_CODE, FrameKind
from perfmapd.model.mapping import FOREVER, Mapping
from perfmapd.native.elf import Place
from perfmapd.native.query.call_tree import (
    FUNCTION_SITE,
    KERNEL_SITE,
    MARKER_SITE,
    SKIP,
    SOUGHT,
    STACKED_BYTES,
    UNLESS_INNERMOST,
    UNLESS_OUTERMOST,
    USER_SITE,
    WHOLE_STACKS,
    CallTreeBuilder,
    Site,
)
from perfmapd.native.samples import UNSAMPLED_IP, SampleBlock
from perfmapd.numbered import Numbered
from perfmapd.query.access import KernelAccess
from perfmapd.query.context import Context
from perfmapd.query.functions.names import is_called, no_such_function
from perfmapd.query.processes import Process
from perfmapd.query.selection import Part, Thread
from perfmapd.query.symbolize.advice import Adviser
from perfmapd.query.symbolize.frame_filter import note_on_frameless, shows_truncation
from perfmapd.query.symbolize.names import NO_STACK, NOT_CODE, Name
from perfmapd.query.symbolize.naming import Namer
from perfmapd.query.symbolize.renamings import Renamings
from perfmapd.query.symbolize.runtime_notes import RuntimeNotes
from perfmapd.query.symbolize.stripped import StrippedCode
from perfmapd.store.summary import TargetKind

_ADDRESS_WORDS = (2, 3)  # of a packed sample: its ip, and its data address
_KINDS = {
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
    origins: bool = False
    unsplit: frozenset[str] = frozenset()  # the paths whose stripped functions are not told apart


class Module(NamedTuple):
    """The mapping of a binary that a frame lies in."""

    start: int
    end: int
    offset: int
    build_id: str | None


class Origin(NamedTuple):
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
    origin: Origin | None = None

    @property
    def name(self) -> str | None:
        """What its function goes by."""
        return self.symbol or self.label


# The root of every stack that ended early, so that its outermost frame does not pass for an entry.
# It also stands where native frames are missing below an interpreter's.
TRUNCATED = Frame(None, "[truncated]", FrameKind.MARKER)
# The whole stack of CPU time that was measured but not sampled. It has a period and no count.
UNSAMPLED = Frame("[unsampled]", "[unsampled]", FrameKind.MARKER)


class Stacks:
    """Builds the call tree in rounds.

    Threads, frames and nodes keep their numbers from one round to the next.
    """

    def __init__(self, context: Context, detail: Detail) -> None:
        self._is_filtered = detail.kinds != KINDS_OF_CODE
        depth = WHOLE_STACKS if self._is_filtered or detail.under else detail.depth
        self.builder = CallTreeBuilder(depth, seeks=bool(detail.under))
        self._has_met_sought = False
        self._access = KernelAccess(context.viewer)
        self._context, self._detail = context, detail
        self._threads: Numbered[Thread] = Numbered()
        self._frames: Numbered[Frame] = Numbered()
        self.threads, self.frames = self._threads.items_in_order, self._frames.items_in_order
        self._modules: dict[tuple[object, ...], Module] = {}
        self._adviser, self._runtime_notes = Adviser(), RuntimeNotes(context)
        self._stripped = StrippedCode(context)
        # Of the latest round: by pid, start, size, time of the JIT symbol and name, when it held.
        self.functions: dict[tuple[int, int, int, int, str], tuple[int, int]] = {}
        self.blocks_read = self._run = 0

    def rounds(self, part: Part, with_data: bool) -> Iterator[None]:
        """Yields after each round, when the builder holds some more of the part's samples."""
        namer = Namer(self._context, part.segment, self._detail.lines or self._detail.inline)
        renamings = Renamings(namer, part.processes, part.segment.summary.tracked_ns)
        self._run = part.segment.summary.run
        blocks = map(self._counted, part.blocks())
        while self.builder.fill(blocks, part.since_ns, part.until_ns, with_data):
            self._label_threads(part)
            self._label_sites(part, namer, renamings)
            if self._detail.depth and not with_data:
                self._advise()
            yield

    def notes(self) -> Iterator[str]:
        """Yields what there is to say of the frames that the samples so far lack."""
        if self._detail.under and not self._has_met_sought:
            names = {frame.name or "" for frame in self.frames}
            yield no_such_function(self._detail.under, names)
        yield from self._adviser.advice()
        yield from self._stripped.advice()
        yield from self._runtime_notes.notes()
        yield from note_on_frameless(self.builder.frameless(), self._detail.kinds)

    def samples(self) -> bytes:
        """Gives the round's samples, packed, with 0 for each address that is not shown."""
        packed = self.builder.samples()
        if self._access.is_whole:
            return packed
        words, shows = array("Q", packed), self._access.shows_address
        for first in _ADDRESS_WORDS:
            column = slice(first, None, STACKED_BYTES // words.itemsize)
            words[column] = array("Q", [word if shows(word) else 0 for word in words[column]])
        return words.tobytes()

    def _counted(self, block: SampleBlock) -> SampleBlock:
        self.blocks_read += 1
        return block

    def _label_threads(self, part: Part) -> None:
        def label(time_ns: int, pid: int, tid: int, event: int) -> int:
            thread = part.thread(pid, tid, event, time_ns)
            return self._threads[thread] if thread else SKIP

        keys = self.builder.threads()
        cuts = {pid: part.changes(pid) for pid in {key[0] for key in keys}}
        pieces = self.builder.cut_threads(cuts[key[0]] for key in keys)
        self.builder.label_threads([label(time_ns, *keys[key]) for time_ns, key in pieces])

    def _label_sites(self, part: Part, namer: Namer, renamings: Renamings) -> None:
        sites = self.builder.sites()
        cuts = renamings.of(sites)
        named = []
        for time_ns, key in self.builder.cut_sites(cuts):
            address, pid, kind, _ = sites[key]
            process = part.processes.at(pid, time_ns) if kind == USER_SITE else None
            name, mapping = NOT_CODE, None
            if kind != MARKER_SITE:
                name, mapping = namer.locate(process, address, _KINDS[kind], time_ns)
            named.append((time_ns, key, process, name, mapping))
        namer.resolve_pending()
        self.functions, labels = {}, []
        unnamed: dict[int, tuple[Process, int]] = {}  # by pid, those in JIT code with no name
        for time_ns, key, process, name, mapping in named:
            own = self._labels(sites[key], name, mapping, namer.files.build_id)
            if self._is_sought(name):
                self._has_met_sought = True
                own[0] |= SOUGHT
            labels.append(own)
            if process and name.is_generated:
                unnamed.setdefault(process.fact.pid, (process, time_ns))
            elif name.function:
                self._note_function(sites[key][1], name, cuts[key], time_ns)
        self.builder.label_sites(labels)
        for process, time_ns in unnamed.values():
            is_alive = self._context.live is not None and process.fact.ended_ns is None
            self._adviser.note_runtime(process, time_ns, namer.has_jit_symbols(process), is_alive)
        self._runtime_notes.see(part.segment.summary.setup, [found[3] for found in named])

    def _is_sought(self, name: Name) -> bool:
        if (under := self._detail.under) is None:
            return False
        inlined = (function for function, _, _ in name.places if self._detail.inline)
        return any(is_called(symbol, under) for symbol in (name.symbol or name.label, *inlined))

    def _labels(
        self, site: Site, name: Name, mapping: Mapping | None, build_id: Callable[[str], str | None]
    ) -> list[int]:
        """Gives the number of each frame that a site stands for, outermost first."""
        address, _, site_kind, is_caller = site
        detail = self._detail
        if site_kind == MARKER_SITE:
            is_shown = shows_truncation(detail.kinds, address == CUT_MARKER)
            return [self._frames[TRUNCATED] | UNLESS_INNERMOST if is_shown else SKIP]
        if address == UNSAMPLED_IP and not is_caller:
            return [SKIP if self._is_filtered else self._frames[UNSAMPLED]]
        kind = name.kind_of(_KINDS[site_kind])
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
                frame = self._placed(frame, name, mapping, build_id)
        if detail.origins and has_address and self._access.shows_address(address, kind):
            frame = frame._replace(origin=self._origin(site, name))
        # Where a frame pointer is missing, what follows is rubbish, and mostly in no code.
        if name is NOT_CODE and is_caller:
            return [self._frames[frame] | UNLESS_OUTERMOST]
        # An address is one place in the code, so its inlined functions stay among its `places`.
        if detail.inline and frame.places and not detail.addresses:
            return [self._frames[own] for own in _with_inlined(frame, detail.lines)]
        return [self._frames[frame]]

    def _origin(self, site: Site, name: Name) -> Origin:
        address, pid, _, is_caller = site
        if name.origin:
            return Origin(name.origin[1], name.origin[0], is_caller=bool(is_caller))
        generated = (self._run, pid, *name.function) if name.function else None
        return Origin(address, None, generated, bool(is_caller))

    def _placed(
        self, frame: Frame, name: Name, mapping: Mapping, build_id: Callable[[str], str | None]
    ) -> Frame:
        """Adds the frame's module.

        A build lies where it was first met, or each process would have stacks of its own.
        """
        # Copied text, and an image in anonymous memory, lie at an offset of their own.
        file, offset = name.origin or (None, mapping.offset_of(frame.address))
        start = max(mapping.start, frame.address - offset)
        module = Module(start, mapping.end, offset - frame.address + start, file and build_id(file))
        if file:
            key = (file, frame.path, module.offset, module.end - start)
            module = self._modules.setdefault(key, module)
        return frame._replace(address=frame.address - start + module.start, module=module)

    def _note_function(self, pid: int, name: Name, cuts: Sequence[int], time_ns: int) -> None:
        if name.function and name.symbol:
            index = bisect_right(cuts, time_ns)
            since_ns = cuts[index - 1] if index else 0
            until_ns = cuts[index] if index < len(cuts) else FOREVER
            key = (pid, *name.function, name.symbol)
            earliest_ns, latest_ns = self.functions.get(key, (FOREVER, 0))
            self.functions[key] = min(since_ns, earliest_ns), max(until_ns, latest_ns)

    def _advise(self) -> None:
        for number, label, count, period in self.builder.leaves():
            leaf, thread = self.frames[label], self.threads[number]
            is_unnamed_jit = leaf.kind is FrameKind.JIT and not leaf.symbol
            self._adviser.note(thread.pid, thread.event, is_unnamed_jit, count, period)
            self._stripped.note(thread.event, leaf.copy, leaf.path or "", count, period)


def _with_inlined(frame: Frame, lines: bool) -> Iterator[Frame]:
    """Yields a frame, and one for each function that is inlined there, outermost first."""
    for depth, (function, file, line) in enumerate(reversed(frame.places)):
        yield frame._replace(
            symbol=function or "[inlined]" if depth else frame.symbol,
            is_inlined=depth > 0,
            is_backdated=frame.is_backdated and depth == len(frame.places) - 1,
            places=((None, file, line),) if lines else (),
        )


def wants_data(context: Context, part: Part) -> bool:
    """Says whether to take data samples, which needs their event to be asked for by name.

    Those of an import are what its user asked perf for.
    """
    if part.segment.summary.setup.target_kind is TargetKind.IMPORT:
        return bool(part.data_events)
    if part.data_events and not part.is_of_one_event:
        context.notes.append(
            "data samples are left out. `report --by object` has them, and so has "
            f"`report --event {part.events[min(part.data_events)]}`"
        )
    return bool(part.data_events) and part.is_of_one_event
