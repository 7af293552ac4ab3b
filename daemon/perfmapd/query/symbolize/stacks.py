"""The selected samples as a tree of named stacks. C walks them, and we name what it finds."""

from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from perfmapd.model.frames import FrameKind, kind_of_code
from perfmapd.model.mapping import FOREVER, Mapping
from perfmapd.native.call_tree import (
    SKIP,
    STACKED_BYTES,
    UNLESS_OUTERMOST,
    WHOLE_STACKS,
    CallTreeBuilder,
    Site,
)
from perfmapd.native.elf import Place
from perfmapd.native.samples import ENDS_UNKNOWN, UNSAMPLED_IP, SampleBlock
from perfmapd.numbered import Numbered
from perfmapd.query.access import KernelAccess
from perfmapd.query.context import Context
from perfmapd.query.selection import Part
from perfmapd.query.symbolize.advice import Adviser
from perfmapd.query.symbolize.names import NOT_CODE, Name
from perfmapd.query.symbolize.naming import Namer
from perfmapd.query.symbolize.renamings import Renamings

_ADDRESS_WORDS = (2, 3)  # of a packed sample: its ip, and its data address


class Detail(NamedTuple):
    """How finely stacks are told apart."""

    depth: int = WHOLE_STACKS  # 0 for no frames at all
    lines: bool = False
    addresses: bool = False
    backdating: bool = False


class Thread(NamedTuple):
    """A thread under one name and cgroup, for one event."""

    event: str
    pid: int
    tid: int
    comm: str | None
    process: str | None  # its name
    cgroup: str | None
    holder: int | None  # the process's id


class Module(NamedTuple):
    """The mapping of a binary that a frame lies in."""

    start: int
    end: int
    offset: int
    build_id: str | None


class Frame(NamedTuple):
    """A named frame of the call tree. `Detail` decides which of the optional fields are set."""

    symbol: str | None
    path: str | None
    kind: FrameKind
    is_backdated: bool = False
    places: tuple[Place, ...] = ()
    address: int = 0
    module: Module | None = None


# The root of every stack that ended early, so that its outermost frame does not pass for an entry.
TRUNCATED = Frame(None, "[truncated]", FrameKind.MARKER)
# The whole stack of CPU time that was measured but not sampled. It has a period and no count.
UNSAMPLED = Frame("[unsampled]", "[unsampled]", FrameKind.MARKER)


class Stacks:
    """Builds the call tree in rounds.

    Threads, frames and nodes keep their numbers from one round to the next.
    """

    def __init__(self, context: Context, detail: Detail) -> None:
        self.builder = CallTreeBuilder(detail.depth)
        self._access = KernelAccess(context.viewer)
        self._context, self._detail = context, detail
        self._threads: Numbered[Thread] = Numbered()
        self._frames: Numbered[Frame] = Numbered()
        self.threads, self.frames = self._threads.items_in_order, self._frames.items_in_order
        self._modules: dict[tuple[object, ...], Module] = {}
        self.adviser = Adviser()
        # Of the latest round: by pid, start, size, time of the JIT symbol and name, when it held.
        self.functions: dict[tuple[int, int, int, int, str], tuple[int, int]] = {}
        self.blocks_read = 0

    def rounds(self, part: Part, with_data: bool) -> Iterator[None]:
        """Yields after each round, when the builder holds some more of the part's samples."""
        namer = Namer(self._context, part.segment, self._detail.lines)
        renamings = Renamings(namer, part.processes, part.segment.summary.tracked_ns)
        blocks = map(self._counted, part.segment.sample_blocks(part.since_ns, part.until_ns))
        while self.builder.fill(blocks, part.since_ns, part.until_ns, with_data):
            self._label_threads(part)
            self._label_sites(part, namer, renamings)
            if self._detail.depth and not with_data:
                self._advise()
            yield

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
            taken, process = part.takes(pid, tid, event, time_ns)
            if not (taken and process):
                blank = Thread(part.events[event], pid, tid, None, None, None, None)
                return self._threads[blank] if taken else SKIP
            names = process.comm(tid, time_ns), process.comm(pid, time_ns)
            cgroup = process.cgroup(time_ns)
            return self._threads[
                Thread(part.events[event], pid, tid, *names, cgroup, process.fact.id)
            ]

        keys = self.builder.threads()
        cuts = {pid: part.changes(pid) for pid in {key[0] for key in keys}}
        pieces = self.builder.cut_threads(cuts[key[0]] for key in keys)
        self.builder.label_threads([label(time_ns, *keys[key]) for time_ns, key in pieces])

    def _label_sites(self, part: Part, namer: Namer, renamings: Renamings) -> None:
        sites = self.builder.sites()
        cuts = renamings.of(sites)
        named = []
        for time_ns, key in self.builder.cut_sites(cuts):
            address, pid, in_kernel, _ = sites[key]
            process = None if in_kernel else part.processes.at(pid, time_ns)
            name, mapping = namer.locate(process, address, kind_of_code(in_kernel), time_ns)
            named.append((time_ns, key, process, name, mapping))
        namer.resolve_pending()
        self.functions, labels = {}, []
        for time_ns, key, process, name, mapping in named:
            labels.append(self._label(sites[key], name, mapping, namer.files.build_id))
            if process and name.is_generated:
                self.adviser.note_runtime(process, time_ns)
            elif name.function:
                self._note_function(sites[key][1], name, cuts[key], time_ns)
        self.builder.label_sites(labels)

    def _label(
        self, site: Site, name: Name, mapping: Mapping | None, build_id: Callable[[str], str | None]
    ) -> int:
        address, pid, in_kernel, is_caller = site
        if address == ENDS_UNKNOWN and not pid and not in_kernel:
            return self._frames[TRUNCATED]
        if address == UNSAMPLED_IP and not is_caller:
            return self._frames[UNSAMPLED]
        kind = FrameKind.JIT if name.is_generated or name.function else kind_of_code(in_kernel)
        if not self._access.shows_frame(kind, is_leaf=not is_caller):
            return SKIP
        is_backdated = self._detail.backdating and name.is_backdated and not is_caller
        frame = Frame(name.symbol, name.path, kind, is_backdated, name.places)
        if self._detail.addresses and self._access.shows_address(address, kind):
            frame = frame._replace(address=address)
            if mapping:
                frame = self._placed(frame, name, mapping, build_id)
        # Where a frame pointer is missing, what follows is rubbish, and mostly in no code.
        return self._frames[frame] | (UNLESS_OUTERMOST if name is NOT_CODE and is_caller else 0)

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
            self.adviser.note(thread.pid, thread.event, is_unnamed_jit, count, period)


def wants_data(context: Context, part: Part) -> bool:
    """Says whether to take data samples, which needs their event to be asked for by name."""
    if part.data_events and not part.is_of_one_event:
        context.notes.append(
            "data samples are left out. `report --by object` has them, and so has "
            f"`report --event {part.events[min(part.data_events)]}`"
        )
    return bool(part.data_events) and part.is_of_one_event
