"""Builds the tree of the selected samples' named stacks.

C walks the samples and gathers their sites: each distinct address of each process. Python says when
a site may have changed its name, C finds which of those stretches were sampled, and Python names
each. C then builds the tree from the labels, which are the numbers of threads and frames.
"""

from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence

from perfmapd.model.frames import FrameKind
from perfmapd.model.mapping import FOREVER
from perfmapd.native.query.call_tree import (
    MARKER_SITE,
    SKIP,
    SOUGHT,
    STACKED_BYTES,
    USER_SITE,
    WHOLE_STACKS,
    CallTreeBuilder,
)
from perfmapd.native.samples import SampleBlock
from perfmapd.numbered import Numbered
from perfmapd.query.access import KernelAccess
from perfmapd.query.context import Context
from perfmapd.query.functions.names import no_such_function
from perfmapd.query.processes import Process
from perfmapd.query.selection import Part, Thread
from perfmapd.query.symbolize.advice import Adviser
from perfmapd.query.symbolize.frame_filter import note_on_frameless
from perfmapd.query.symbolize.names import NOT_CODE, Name
from perfmapd.query.symbolize.naming import Namer
from perfmapd.query.symbolize.renamings import Renamings
from perfmapd.query.symbolize.runtime_notes import RuntimeNotes
from perfmapd.query.symbolize.tree_frames import SITE_KINDS, Detail, TreeFrames
from perfmapd.query.symbolize.unnamed_files import UnnamedFiles
from perfmapd.store.summary import TargetKind

_ADDRESS_WORDS = (2, 3)  # of a packed sample: its ip, and its data address


class Stacks:
    """Builds the call tree in rounds.

    Threads, frames and nodes keep their numbers from one round to the next.
    """

    def __init__(self, context: Context, detail: Detail) -> None:
        depth = WHOLE_STACKS if detail.is_filtered or detail.under else detail.depth
        self.builder = CallTreeBuilder(depth, seeks=bool(detail.under))
        self._has_met_sought = False
        self._access = KernelAccess(context.viewer)
        self._context, self._detail = context, detail
        self._threads: Numbered[Thread] = Numbered()
        self._frames = TreeFrames(detail, self._access)
        self.threads, self.frames = self._threads.items_in_order, self._frames.in_order
        self._adviser, self._runtime_notes = Adviser(), RuntimeNotes(context)
        self._unnamed_files = UnnamedFiles(context)
        # The JIT functions of the latest round, each with the first and last time that it held.
        # The key is a pid, a start, a size, when the JIT symbol was seen, and the name.
        self.functions: dict[tuple[int, int, int, int, str], tuple[int, int]] = {}
        self.blocks_read = 0

    def rounds(self, part: Part, with_data: bool) -> Iterator[None]:
        """Yields after each round, when the builder holds some more of the part's samples."""
        namer = Namer(self._context, part.segment, self._detail.lines or self._detail.inline)
        renamings = Renamings(namer, part.processes, part.segment.summary.tracked_ns)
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
        yield from self._unnamed_files.advice()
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
                name, mapping = namer.locate(process, address, SITE_KINDS[kind], time_ns)
            named.append((time_ns, key, process, name, mapping))
        namer.resolve_pending()
        self.functions, labels, run = {}, [], part.segment.summary.run
        unnamed: dict[int, tuple[Process, int]] = {}  # by pid, those in JIT code with no name
        for time_ns, key, process, name, mapping in named:
            own = self._frames.labels(sites[key], name, mapping, run, namer.files)
            if self._frames.is_sought(name):
                self._has_met_sought = True
                own[0] |= SOUGHT
            labels.append(own)
            if process and name.is_generated:
                unnamed.setdefault(process.fact.pid, (process, time_ns))
            elif name.function:
                _, pid, _, _ = sites[key]
                self._note_function(pid, name, cuts[key], time_ns)
        self.builder.label_sites(labels)
        for process, time_ns in unnamed.values():
            is_alive = self._context.live is not None and process.fact.ended_ns is None
            self._adviser.note_runtime(process, time_ns, namer.has_jit_symbols(process), is_alive)
        names = [name for *_, name, _ in named]
        self._runtime_notes.see(part.segment.summary.setup, names)
        self._unnamed_files.see(names)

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
            self._unnamed_files.note(thread.event, leaf, count, period)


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
