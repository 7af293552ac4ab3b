"""Turns (process, time, data address) into a memory object and an offset."""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import NamedTuple

from perfmapd.model.facts import Label, SpaceFact
from perfmapd.model.mapping import FOREVER, Lifetime, Mapping
from perfmapd.model.memory import Origin, origin_in
from perfmapd.model.objects import MemoryObject, own_object, shared_object
from perfmapd.model.procmaps import format_path
from perfmapd.model.ranges import Ranges
from perfmapd.query.context import Context
from perfmapd.query.instant import Instant
from perfmapd.query.memory.forward_lookup import ForwardLookup
from perfmapd.query.memory.reverse_lookup import ReverseLookup
from perfmapd.query.memory.variables import DataLayout, DataSegment, LoadSegments
from perfmapd.query.processes import Process, Processes
from perfmapd.query.rows.objects import ObjectFields
from perfmapd.query.symbolize.names import Name
from perfmapd.query.symbolize.naming import Namer
from perfmapd.query.timeline import Sweep, Timeline
from perfmapd.store.segment import Segment
from perfmapd.tracker.labels import THREAD_STACK

_KEPT_SPACES = 1024  # such as parents, whose space each vfork uses


class Region(NamedTuple):
    """A range of addresses and times in which every address is in one object."""

    start: int
    end: int
    since_ns: int
    until_ns: int
    object: MemoryObject
    base: int  # the address of offset 0
    is_shared: bool
    data: DataSegment | None  # if it may hold global variables
    mapped_ns: int
    process: Process


def object_fields(region: Region | None, address: int, variable: Name | None) -> ObjectFields:
    return {
        "object_id": region.object.id if region else None,
        "object_offset": address - region.base if region else None,
        "object_kind": region.object.kind if region else None,
        "object_name": region.object.name if region else None,
        "variable": variable.symbol if variable else None,
    }


def _cut(region: Region, start: int, end: int) -> Region:
    return Region(start, end, *region[2:])


class _MmUser:
    """One process in one address space."""

    def __init__(
        self, segment: Segment, segments: LoadSegments, process: Process, timeline: Timeline
    ) -> None:
        self.process, self.timeline, self.mm_binding = process, timeline, timeline.mm_binding
        self.known: Ranges[Region] = Ranges()
        self._segment, self._segments = segment, segments

    @cached_property
    def _space(self) -> SpaceFact:
        return self._segment.history.lineage(self.mm_binding.space)[0]

    @cached_property
    def _layout(self) -> DataLayout:
        return DataLayout(self._segments, self.timeline)

    @cached_property
    def _labels(self) -> dict[tuple[int, int], list[Label]]:
        labels = defaultdict(list)
        for label in self._segment.history.labels(self.mm_binding.space):
            labels[label.born_ns, label.first].append(label)
        return labels

    @cached_property
    def sweep(self) -> Sweep:
        return Sweep(self.timeline.lifetimes)

    def region(
        self,
        address: int,
        time_ns: int,
        life: Lifetime,
        origin: Origin,
        span: tuple[int, int],
        holder: Callable[[int], Lifetime | None],
    ) -> Region | None:
        """Finds the region round an address. `span` is as far as the origin holds."""

        def mapping_at(other: int) -> Mapping | None:
            return found.mapping if (found := holder(other)) else None

        summary, mapping = self._segment.summary, life.mapping
        until_ns = min(self.timeline.trusted_until(life, time_ns), self.mm_binding.until_ns)
        if until_ns <= time_ns or self.timeline.has_expired:
            return None
        until_ns = min(until_ns, summary.tracked_ns + 1)
        start, end = max(span[0], mapping.start), min(span[1], mapping.end)
        if shared := shared_object(mapping, summary.setup.boot_id, self.process.mount_namespace):
            object, offset = shared, mapping.offset_of(address)
        else:
            object, offset = own_object(mapping, address, origin, summary.run, self._space)
        # Memory that was first seen in /proc may be .bss merged with the heap, or with a neighbour.
        edges = [self._space.heap]
        if data := self._layout.data_at(address, time_ns, mapping_at):
            edges += (data.start, data.end)
            if not shared and object.kind != "heap":
                object = object._replace(kind="global", name=data.path)
        elif below := self._layout.data_at(start, time_ns, mapping_at):
            edges.append(below.end)
        is_labelled = False
        for *_, low, high, name, seen_ns in self._labels.get((origin.born_ns, origin.first), ()):
            edges += (address - origin.offset + low, address - origin.offset + high)
            if low <= origin.offset < high:
                # A name is seen a while after it is given, so the first counts from the start.
                if is_labelled and seen_ns > time_ns:
                    until_ns = min(until_ns, seen_ns)
                else:
                    kind = "stack" if name == THREAD_STACK else object.kind
                    object, is_labelled = MemoryObject(object.id, kind, format_path(name)), True
        for edge in edges:
            if edge <= address:
                start = max(start, edge)
            else:
                end = min(end, edge)
        return Region(
            start=start,
            end=end,
            since_ns=time_ns,
            until_ns=until_ns,
            object=object,
            base=address - offset,
            is_shared=bool(shared),
            data=data,
            mapped_ns=origin.born_ns,
            process=self.process,
        )


class Regions:
    """Finds regions in one segment. `at` is quick if times come in order, and right in any case."""

    def __init__(self, context: Context, segment: Segment, namer: Namer) -> None:
        self._segment, self._namer = segment, namer
        self._segments = LoadSegments(context, namer, segment.summary.setup.page_size)
        self._mm_users: dict[int, _MmUser] = {}  # by pid
        self._last_use = lru_cache(_KEPT_SPACES)(segment.last_use)

    @cached_property
    def _forward_lookup(self) -> ForwardLookup:
        return ForwardLookup(self._segment)

    def variable(self, region: Region | None, address: int) -> Name | None:
        """Names the global variable at an address. `Namer.resolve_pending` fills it in."""
        if not region or not (data := region.data):
            return None
        return self._namer.files.variable(data.file, address - data.bias, data.path)

    def of_instant(
        self, instant: Instant, lookup: ReverseLookup, addresses: list[int]
    ) -> list[Region | None]:
        mm_user = _MmUser(self._segment, self._segments, instant.process, instant.timeline)
        return [_trace(mm_user, lookup, address, instant.time_ns) for address in addresses]

    def at(self, processes: Processes, pid: int, time_ns: int, address: int) -> Region | None:
        mm_user = self._mm_users.get(pid)
        if not (mm_user and mm_user.mm_binding.since_ns <= time_ns < mm_user.mm_binding.until_ns):
            process = processes.at(pid, time_ns)
            if not process or not (mm_binding := process.mm_binding_at(time_ns)):
                return None
            self._forget(pid)
            timeline = process.timeline(mm_binding, False, *processes.window)
            mm_user = self._mm_users[pid] = _MmUser(
                self._segment, self._segments, process, timeline
            )
        region = mm_user.known.find(address)
        if region and region.since_ns <= time_ns < region.until_ns:
            return region
        if time_ns > self._segment.summary.tracked_ns:
            return None
        if mm_user.sweep.advance(time_ns):
            if not (life := mm_user.sweep.holder(address)):
                return None
            if extent := self._forward_lookup.extent(mm_user.mm_binding.space, address, time_ns):
                origin, holder = origin_in(extent, address), mm_user.sweep.holder
                if region := mm_user.region(address, time_ns, life, origin, extent[:2], holder):
                    mm_user.known.swap(region.start, region.end, region, _cut)
                return region
        lookup = ReverseLookup(Instant(self._segment, mm_user.process, mm_user.timeline, time_ns))
        return _trace(mm_user, lookup, address, time_ns)

    def _forget(self, pid: int) -> None:
        if mm_user := self._mm_users.pop(pid, None):
            space, until_ns = mm_user.mm_binding.space, mm_user.mm_binding.until_ns
            if until_ns < FOREVER and self._last_use(space) <= until_ns:
                self._forward_lookup.forget(space)

    def forget_ended(self, time_ns: int) -> None:
        for pid in [pid for pid, t in self._mm_users.items() if t.mm_binding.until_ns < time_ns]:
            self._forget(pid)


def _trace(mm_user: _MmUser, lookup: ReverseLookup, address: int, time_ns: int) -> Region | None:
    def holder(other: int) -> Lifetime | None:
        return mm_user.timeline.holder(other, time_ns)

    if not (life := holder(address)) or not (origin := lookup.origin(address)):
        return None
    return mm_user.region(address, time_ns, life, origin, (address, address + 1), holder)
