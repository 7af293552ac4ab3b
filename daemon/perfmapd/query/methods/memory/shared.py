"""Answers `shared`: memory objects that several processes map, and who accessed them where."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from heapq import nsmallest
from operator import itemgetter
from typing import Generic, TypeVar

from perfmapd.errors import UsageError
from perfmapd.model.inodes import may_have_twins
from perfmapd.model.mapping import Backing, Mapping
from perfmapd.model.objects import MemoryObject, shared_object
from perfmapd.model.ranges import RangeUnion
from perfmapd.query.context import Context
from perfmapd.query.gaps import notes_on_thinning
from perfmapd.query.memory.data_samples import DataSamples, data_samples_of
from perfmapd.query.processes import Process
from perfmapd.query.rows.objects import AccessorRow, OffsetRow, SharedRow, TallyFields
from perfmapd.query.selection import Part, Selection
from perfmapd.query.symbolize.names import Name

_CACHE_LINE = 64
_USUAL_TOP = 20
_MAX_PLACES = 16  # for one process
_MAX_FUNCTIONS = 10

_Key = TypeVar("_Key")
_Group = TypeVar("_Group")
_DataSample = tuple[int, int, Name]  # offset, pid, code
_Places = dict[int, RangeUnion]  # by pid: the addresses at which it has ever had a shared object


class _Tally(Generic[_Key]):
    """Counts samples and adds up their periods, which is what they are ranked by."""

    def __init__(self) -> None:
        self.counts: Counter[_Key] = Counter()
        self.periods: Counter[_Key] = Counter()

    def add(self, key: _Key, count: int, period: int) -> None:
        self.counts[key] += count
        self.periods[key] += period

    def grouped(self, group_of: Callable[[_Key], _Group]) -> "_Tally[_Group]":
        groups: _Tally[_Group] = _Tally()
        for key, count in self.counts.items():
            groups.add(group_of(key), count, self.periods[key])
        return groups

    def fields(self, key: _Key) -> TallyFields:
        return {"samples": self.counts[key], "period": self.periods[key]}


@dataclass(slots=True)
class _Sharer:
    comm: str | None = None
    places: dict[int, tuple[int, int]] = field(default_factory=dict)  # by where offset 0 would be

    def add(self, base: int, start: int, end: int) -> None:
        if known := self.places.get(base):
            self.places[base] = min(start, known[0]), max(end, known[1])
        elif len(self.places) < _MAX_PLACES:
            self.places[base] = start, end


@dataclass(slots=True, eq=False)
class _Sharing:
    object: MemoryObject
    backing: Backing
    is_probed: bool  # with no probe, a System V segment's namespace may be out of date
    is_chosen: bool = False  # a process that the filters take has it mapped
    size: int = 0
    users: dict[int, _Sharer] = field(default_factory=lambda: defaultdict(_Sharer))  # by pid
    data_samples: _Tally[_DataSample] = field(default_factory=_Tally)

    def rank(self) -> tuple[int, bool, int, MemoryObject]:
        is_file = self.object.kind == "file"
        return -self.data_samples.periods.total(), is_file, -len(self.users), self.object


def _uses(part: Part) -> Iterator[tuple[Process, int, int, int]]:
    """Yields each process that may be seen, with a space and its first and last time in it."""
    for fact in part.segment.processes():
        for mm_binding in (process := Process(part.segment, fact)).mm_bindings:
            since_ns = max(part.since_ns, mm_binding.since_ns)
            last_ns = min(part.until_ns, mm_binding.until_ns - 1)
            for seen in part.access.intervals(fact.id, since_ns, last_ns):
                yield process, mm_binding.space, *seen


def _add_mappers(part: Part, sharings: dict[str, _Sharing], only: str | None) -> _Places:
    """Notes who maps what, and returns where."""
    segment, setup, places = part.segment, part.segment.summary.setup, defaultdict(set)
    # By backing and permissions. An object whose id needs the mount namespace is not kept.
    known: dict[tuple[Backing, int], _Sharing | None] = {}

    def sharing_of(mapping: Mapping, process: Process) -> _Sharing | None:
        object, sharing = shared_object(mapping, setup.boot_id, process.mount_namespace), None
        if object and only in (None, object.id) and not (sharing := sharings.get(object.id)):
            sharing = sharings[object.id] = _Sharing(
                object, mapping.backing, bool(setup.unmap_hook)
            )
        if not (object and may_have_twins(mapping.backing)):
            known[mapping.backing, mapping.perms] = sharing
        return sharing

    for process, space, since_ns, last_ns in _uses(part):
        pid, own = process.fact.pid, set()
        for mapping, died_ns in segment.history.lifetimes(space, False, since_ns, last_ns):
            start, end, offset, perms, backing, born_ns, _ = mapping
            if not backing.device or born_ns > last_ns or died_ns <= since_ns:
                continue
            key = backing, perms
            if sharing := known[key] if key in known else sharing_of(mapping, process):
                sharing.size = max(sharing.size, offset + end - start)
                sharing.users[pid].add(start - offset, start, end)
                own.add(sharing)
                if setup.data_events:
                    places[pid].add((start, end))
        is_chosen = part.takes_pid(pid) and part.takes_thread(process, pid, last_ns)
        comm = process.fact.comm if part.access.is_whole else process.comm(pid, last_ns)
        for sharing in own:
            sharing.is_chosen |= is_chosen
            sharing.users[pid].comm = comm
    return {pid: RangeUnion(ranges) for pid, ranges in places.items()}


def _add_data_samples(
    data_samples: DataSamples, places: _Places, sharings: dict[str, _Sharing], grain: int
) -> None:
    def may_be_shared(pid: int, address: int) -> bool:
        return pid in places and places[pid].overlaps(address, address + 1)

    name_of = data_samples.code
    for data_sample, region in data_samples.located(is_wanted=may_be_shared):
        time_ns, address, _, ip, period, pid, _, _, _, in_kernel, _ = data_sample
        if region and region.is_shared and (sharing := sharings.get(region.object.id)):
            code = name_of(region.process, ip, in_kernel, time_ns)
            sharing.data_samples.add((address - region.base & -grain, pid, code), 1, period)
            sharing.object = region.object  # which may have a name from prctl


def shared(
    context: Context,
    selection: Selection,
    by: str | None = None,
    top: int | None = None,
    object_id: str | None = None,
) -> Iterator[SharedRow]:
    if by not in (None, "page", "cacheline"):
        raise UsageError(f"offsets cannot be counted by {by!r}.\nChoose page or cacheline.")
    if top is not None and top < 0:
        raise UsageError(f"there cannot be {top} hottest offsets.\nAsk for 0 or more.")
    sharings: dict[str, _Sharing] = {}
    for data_samples in data_samples_of(context, selection, is_required=False):
        context.notes += notes_on_thinning(data_samples.part.segment.summary, context.viewer.user)
        places = _add_mappers(data_samples.part, sharings, object_id)
        page_size = data_samples.part.segment.summary.setup.page_size
        _add_data_samples(
            data_samples, places, sharings, _CACHE_LINE if by == "cacheline" else page_size
        )
    chosen = [
        s for s in sharings.values() if len(s.users) > 1 and (s.is_chosen or s.data_samples.counts)
    ]
    if object_id and not chosen:
        context.notes.append(
            f"no object {object_id} is shared there. `shared` lists those that are"
        )
    for sharing in sorted(chosen, key=_Sharing.rank):
        yield _row(sharing, _USUAL_TOP if top is None else top)


def _functions(data_samples: _Tally[Name]) -> list[AccessorRow]:
    functions = data_samples.grouped(lambda name: (name.symbol, name.path))
    return [
        {"symbol": symbol, "path": path, **functions.fields((symbol, path))}
        for (symbol, path), _ in functions.periods.most_common(_MAX_FUNCTIONS)
    ]


def _hottest(data_samples: _Tally[_DataSample], top: int) -> list[OffsetRow]:
    totals = data_samples.grouped(itemgetter(0))
    offsets = nsmallest(top, totals.periods, key=lambda offset: (-totals.periods[offset], offset))
    details: dict[int, tuple[set[int], _Tally[Name]]] = {o: (set(), _Tally()) for o in offsets}
    for data_sample, count in data_samples.counts.items():
        offset, pid, code = data_sample
        if offset in details:
            pids, codes = details[offset]
            pids.add(pid)
            codes.add(code, count, data_samples.periods[data_sample])
    return [
        {
            "object_offset": offset,
            **totals.fields(offset),
            "pids": sorted(pids),
            "functions": _functions(codes),
        }
        for offset, (pids, codes) in details.items()
    ]


def _row(sharing: _Sharing, top: int) -> SharedRow:
    by_pid = sharing.data_samples.grouped(itemgetter(1))
    by_code = sharing.data_samples.grouped(itemgetter(2))
    users = sorted(sharing.users.items(), key=lambda user: (-by_pid.periods[user[0]], user[0]))
    object, is_segment = sharing.object, sharing.object.kind == "sysv"
    return {
        "object_id": object.id,
        "kind": object.kind,
        "name": object.name,
        "pids": sorted(sharing.users),
        "samples": by_pid.counts.total(),
        "period": by_pid.periods.total(),
        "touched_by": sorted(by_pid.counts),
        "size": sharing.size,
        "shmid": sharing.backing.inode if is_segment else None,
        "ipc_namespace": sharing.backing.namespace if is_segment and sharing.is_probed else None,
        "processes": [
            {
                "pid": pid,
                "comm": user.comm,
                **by_pid.fields(pid),
                "mappings": [
                    {"start": hex(start), "end": hex(end), "object_offset": start - base}
                    for base, (start, end) in sorted(user.places.items())
                ],
            }
            for pid, user in users
        ],
        "functions": _functions(by_code),
        "hottest": _hottest(sharing.data_samples, top),
    }
