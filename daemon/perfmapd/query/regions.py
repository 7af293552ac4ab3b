"""Turns (process, time, data address) into a memory object and an offset."""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from perfmapd.maps.facts import Label
from perfmapd.maps.labels import THREAD_STACK
from perfmapd.maps.mapping import FOREVER, Lifetime, Mapping
from perfmapd.maps.memory import Origin, origin_in
from perfmapd.maps.objects import MemoryObject, own_object, shared_object
from perfmapd.maps.procmaps import spell_path
from perfmapd.maps.ranges import Ranges
from perfmapd.query.context import Context, Row
from perfmapd.query.instant import Instant
from perfmapd.query.names import Name
from perfmapd.query.naming import Namer
from perfmapd.query.origins import Origins
from perfmapd.query.past import Past
from perfmapd.query.processes import Process, Processes
from perfmapd.query.timeline import Sweep, Timeline
from perfmapd.query.variables import Data, Layout, Segments
from perfmapd.store.segment import Segment


class Region(NamedTuple):
    """A rectangle in which every address is in one object."""

    start: int
    end: int
    since_ns: int
    until_ns: int
    object: MemoryObject
    base: int  # the address of offset 0
    is_shared: bool
    data: Data | None  # if it may hold global variables
    mapped_ns: int
    process: Process


def object_fields(region: Region | None, address: int, variable: Name | None) -> Row:
    return {
        "object_id": region.object.id if region else None,
        "object_offset": address - region.base if region else None,
        "object_kind": region.object.kind if region else None,
        "object_name": region.object.name if region else None,
        "variable": variable.symbol if variable else None,
    }


def _cut(region: Region, start: int, end: int) -> Region:
    return Region(start, end, *region[2:])


class _Tenant:
    """One process in one address space."""

    def __init__(
        self, segment: Segment, segments: Segments, process: Process, timeline: Timeline
    ) -> None:
        self.process, self.timeline, self.tenancy = process, timeline, timeline.tenancy
        self.known: Ranges[Region] = Ranges()
        self._segment, self._space = segment, segment.lineage(self.tenancy.space)[0]
        self._layout = Layout(segments, timeline)
        self._labels: dict[tuple[int, int], list[Label]] = defaultdict(list)
        for label in segment.labels(self._space.id):
            self._labels[label[:2]].append(label)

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
        """`span` is as far as the origin holds."""

        def mapping_at(other: int) -> Mapping | None:
            return found.mapping if (found := holder(other)) else None

        summary, mapping = self._segment.summary, life.mapping
        until_ns = min(self.timeline.trusted_until(life, time_ns), self.tenancy.until_ns)
        if until_ns <= time_ns:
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
            edges += data[:2]
            if not shared and object.kind != "heap":
                object = object._replace(kind="global", name=data.path)
        elif below := self._layout.data_at(start, time_ns, mapping_at):
            edges.append(below.end)
        is_labelled = False
        for *_, low, high, name, seen_ns in self._labels.get(origin[:2], ()):
            edges += (address - origin.offset + low, address - origin.offset + high)
            if low <= origin.offset < high:
                # A name is seen a while after it is given, so the first counts from the start.
                if is_labelled and seen_ns > time_ns:
                    until_ns = min(until_ns, seen_ns)
                else:
                    kind = "stack" if name == THREAD_STACK else object.kind
                    object, is_labelled = MemoryObject(object.id, kind, spell_path(name)), True
        for edge in edges:
            start, end = (max(start, edge), end) if edge <= address else (start, min(end, edge))
        return Region(
            *(start, end, time_ns, until_ns, object, address - offset),
            *(bool(shared), data, origin.born_ns, self.process),
        )


class Regions:
    """For one segment. `at` is quick if times come in order, and right in any case."""

    def __init__(self, context: Context, segment: Segment, namer: Namer) -> None:
        self._segment, self._namer = segment, namer
        self._segments = Segments(context, namer, segment.summary.setup.page_size)
        self._tenants: dict[int, _Tenant] = {}  # by pid

    @cached_property
    def _origins(self) -> Origins:
        return Origins(self._segment)

    def variable(self, region: Region | None, address: int) -> Name | None:
        """It is filled in by Namer.settle."""
        if not region or not (data := region.data):
            return None
        return self._namer.files.variable(data.file, address - data.bias, data.path)

    def of_instant(self, instant: Instant, past: Past, addresses: list[int]) -> list[Region | None]:
        tenant = _Tenant(self._segment, self._segments, instant.process, instant.timeline)
        return [_trace(tenant, past, address, instant.time_ns) for address in addresses]

    def at(self, processes: Processes, pid: int, time_ns: int, address: int) -> Region | None:
        tenant = self._tenants.get(pid)
        if not (tenant and tenant.tenancy.since_ns <= time_ns < tenant.tenancy.until_ns):
            process = processes.at(pid, time_ns)
            if not process or not (tenancy := process.tenancy_at(time_ns)):
                return None
            self._forget(pid)
            timeline = process.timeline(tenancy, False, *processes.window)
            tenant = self._tenants[pid] = _Tenant(self._segment, self._segments, process, timeline)
        region = tenant.known.find(address)
        if region and region.since_ns <= time_ns < region.until_ns:
            return region
        if time_ns > self._segment.summary.tracked_ns:
            return None
        if tenant.sweep.advance(time_ns):
            if not (life := tenant.sweep.holder(address)):
                return None
            if extent := self._origins.extent(tenant.tenancy.space, address, time_ns):
                origin, holder = origin_in(extent, address), tenant.sweep.holder
                if region := tenant.region(address, time_ns, life, origin, extent[:2], holder):
                    tenant.known.swap(region.start, region.end, region, _cut)
                return region
        past = Past(Instant(self._segment, tenant.process, tenant.timeline, time_ns))
        return _trace(tenant, past, address, time_ns)

    def _forget(self, pid: int) -> None:
        if tenant := self._tenants.pop(pid, None):
            space, until_ns = tenant.tenancy.space, tenant.tenancy.until_ns
            if until_ns < FOREVER and not self._segment.tenants(space, until_ns + 1, FOREVER):
                self._origins.forget(space)

    def forget_ended(self, time_ns: int) -> None:
        for pid in [pid for pid, t in self._tenants.items() if t.tenancy.until_ns < time_ns]:
            self._forget(pid)


def _trace(tenant: _Tenant, past: Past, address: int, time_ns: int) -> Region | None:
    def holder(other: int) -> Lifetime | None:
        return tenant.timeline.holder(other, time_ns)

    if not (life := holder(address)) or not (origin := past.origin(address)):
        return None
    return tenant.region(address, time_ns, life, origin, (address, address + 1), holder)
