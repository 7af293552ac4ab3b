"""Makes the samples of `live-bytes` and `mapped-bytes`: a map stack each, weighed by its bytes."""

import os
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from operator import itemgetter

from perfmapd.model.changes import BIRTHS, Change, Kind
from perfmapd.model.mapping import ACCESSIBLE, FOREVER
from perfmapd.model.units import LIVE_BYTES
from perfmapd.native.samples import NO_STACK_IP, Sample, SampleBlock, SampleStore
from perfmapd.numbered import Numbered
from perfmapd.query.access import Access
from perfmapd.query.context import Context
from perfmapd.query.gaps import notes_on_thinning
from perfmapd.query.instant import Instant
from perfmapd.query.makers.holders import holders
from perfmapd.query.makers.holdings import Holdings
from perfmapd.query.makers.map_stacks import MapStacks, StoredStack, why_not_recorded
from perfmapd.query.makers.space_history import SpaceHistory
from perfmapd.query.processes import Process
from perfmapd.query.selection import Part, Selection, Thread, thread_of
from perfmapd.store.blocks import scan_blocks
from perfmapd.store.segment import Segment

_MAPPINGS = BIRTHS - {Kind.FOUND}
_SCOPE_NOTE = (
    "this is what was taken from the kernel, and not each allocation. Reserved memory is left out"
)


def byte_parts(context: Context, selection: Selection) -> Iterator[Part]:
    """Yields the parts of a selection whose event is `live-bytes` or `mapped-bytes`."""
    context.notes.append(_SCOPE_NOTE)
    if not (setup := context.latest.summary.setup).has_map_stacks:
        context.notes.append(why_not_recorded(setup))
    return (_live if selection.event == LIVE_BYTES else _mapped)(context, selection)


@lru_cache(4096)
def _packed(callers: tuple[int, ...]) -> bytes:
    return array("Q", callers).tobytes()


class _WeighedPart(Part):
    """A part whose samples are made up from map stacks, and have been filtered already.

    A sample's pid is that of the process that mapped the memory, by which it is named. Its tid is
    the number of the thread that it counts for, which after a fork is another process's.
    """

    def __init__(
        self, context: Context, selection: Selection, segment: Segment, since_ns: int, until_ns: int
    ) -> None:
        super().__init__(selection, segment, Access(context, segment), since_ns, until_ns)
        self.events = [selection.event or ""]
        self._threads: Numbered[Thread] = Numbered()
        self._records: list[tuple[int, int, int, int, int, int, bytes]] = []

    def add(self, thread: Thread, sample: Sample, size: int) -> None:
        number, callers = self._threads[thread], _packed(sample.callers)
        self._records.append(
            (sample.time_ns, sample.pid, number, sample.cpu, size, sample.ip, callers)
        )

    def add_stackless(self, thread: Thread, time_ns: int, size: int) -> None:
        self._records.append(
            (time_ns, thread.pid, self._threads[thread], 0, size, NO_STACK_IP, b"")
        )

    def thread(self, pid: int, tid: int, event: int, time_ns: int) -> Thread:
        return self._threads.items_in_order[tid]

    def changes(self, pid: int) -> list[int]:
        return []

    def blocks(self) -> Iterator[SampleBlock]:
        with open(os.memfd_create("weighed"), "rb") as file:
            store = SampleStore(fd := file.fileno())
            self._records.sort(key=itemgetter(0))
            for time_ns, pid, number, cpu, size, ip, callers in self._records:
                store.add((time_ns, pid, number, cpu, 0, size, False, ip), callers)
            store.flush()
            for block in scan_blocks(fd, 0, os.fstat(fd).st_size):
                yield SampleBlock(block.read(fd) or bytearray())

    def samples(self) -> Iterator[tuple[Sample, Process | None]]:
        for sample in (sample for block in self.blocks() for sample in block):
            thread = self._threads.items_in_order[sample.tid]
            maker = self.processes.at(sample.pid, sample.time_ns)
            yield sample._replace(pid=thread.pid, tid=thread.tid), maker


def _live(context: Context, selection: Selection) -> Iterator[Part]:
    """Weighs each stack by how much of what it mapped is still there as the window ends."""
    parts: dict[int, _WeighedPart] = {}
    first = context.moment(selection.since) if selection.since else None

    def part_for(segment: Segment) -> _WeighedPart:
        if segment.number not in parts:
            since_ns = first.within(segment.summary) if first else 0
            parts[segment.number] = _WeighedPart(context, selection, segment, since_ns, FOREVER)
        return parts[segment.number]

    for instant in holders(context, selection):
        space_history, own = SpaceHistory(context, instant), part_for(instant.segment)
        sizes: Counter[int] = Counter()
        for holding in Holdings(space_history, instant):
            if not holding.is_reserved and holding.made_ns >= own.since_ns:
                sizes[holding.made_ns] += holding.end - holding.start
        for stretch, times in space_history.divide(sizes):
            stacks = MapStacks(context, stretch.segment)
            for stored in filter(stacks.may_show, stacks.of_space(stretch.space.id, times)):
                if size := sizes.pop(stored.sample.time_ns, 0):
                    part_for(stretch.segment).add(_holder(instant, stored), stored.sample, size)
        for size in sizes.values():
            own.add_stackless(_holder(instant), instant.time_ns, size)
    for _, part in sorted(parts.items()):
        yield part
        part.segment.close()


def _holder(instant: Instant, stored: StoredStack | None = None) -> Thread:
    """Gives the thread that some memory counts for: its maker's, unless it came through a fork."""
    process = instant.process
    is_own = stored and stored.process.fact.id == process.fact.id
    tid = stored.sample.tid if stored and is_own else process.fact.pid
    return thread_of(LIVE_BYTES, process, process.fact.pid, tid, instant.time_ns)


def _sizes_by_time(changes: Iterable[Change], first_ns: int, last_ns: int) -> Counter[int]:
    sizes: Counter[int] = Counter()
    for change in changes:
        is_new = change.kind in _MAPPINGS and (change.perms or 0) & ACCESSIBLE
        if (is_new or change.is_opening) and first_ns <= change.time_ns <= last_ns:
            sizes[change.time_ns] += change.end - change.start
    return sizes


def _mapped(context: Context, selection: Selection) -> Iterator[Part]:
    """Weighs each stack by all that it mapped or made accessible in the window."""
    event = selection.event or ""
    for part in replace(selection, event=None).parts(context):
        segment = part.segment
        context.notes += notes_on_thinning(segment.summary, context.viewer.user)
        weighed = _WeighedPart(context, selection, segment, part.since_ns, part.until_ns)
        stacks = MapStacks(context, segment)
        for process, space, first_ns, last_ns in _uses_of_spaces(part):
            pid = process.fact.pid
            changes = segment.history.changes_in_order(space, first_ns, last_ns)
            sizes = _sizes_by_time(changes, first_ns, last_ns)
            for stored in stacks.of_space(space, sorted(sizes)):
                time_ns, tid = stored.sample.time_ns, stored.sample.tid
                size = sizes.pop(time_ns, 0)
                if size and part.takes_thread(stored.process, tid, time_ns):
                    thread = thread_of(event, stored.process, stored.sample.pid, tid, time_ns)
                    weighed.add(thread, stored.sample, size)
            for time_ns, size in sizes.items():
                if part.takes_thread(process, pid, time_ns):
                    thread = thread_of(event, process, pid, pid, time_ns)
                    weighed.add_stackless(thread, time_ns, size)
        yield weighed


def _uses_of_spaces(part: Part) -> Iterator[tuple[Process, int, int, int]]:
    """Yields a process, a space and two times. A space that is shared comes only once."""
    done: dict[int, int] = {}  # by space: until when
    for process, binding, first_ns, last_ns in part.bindings():
        first_ns = max(first_ns, part.since_ns, done.get(binding.space, -1) + 1)
        if first_ns <= (last_ns := min(last_ns, part.until_ns)):
            done[binding.space] = last_ns
            yield process, binding.space, first_ns, last_ns
