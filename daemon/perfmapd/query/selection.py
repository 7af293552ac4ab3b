"""Chooses samples by process, name, cgroup, event and time, among those that may be seen."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from operator import itemgetter
from pathlib import PurePosixPath

from perfmapd.errors import PerfmapdError
from perfmapd.native.samples import EVERY_PID, Sample, tally
from perfmapd.query import cgroups
from perfmapd.query.access import ONLY_OWN, Access
from perfmapd.query.context import Context
from perfmapd.query.naming import Namer
from perfmapd.query.processes import Process, Processes
from perfmapd.store.segment import Segment

_COMM_BYTES = 15  # the kernel keeps no more


@dataclass(frozen=True)
class Selection:
    pids: list[int] | None = None
    comm: str | None = None
    cgroup: str | None = None
    event: str | None = None
    since: str | None = None
    until: str | None = None
    unit: str | None = None
    container: str | None = None

    @property
    def is_by_cgroup(self) -> bool:
        return (self.cgroup, self.unit, self.container) != (None, None, None)

    def takes_cgroup(self, path: str) -> bool:
        cgroup, unit, container = self.cgroup, self.unit, self.container
        return (
            (cgroup is None or PurePosixPath(path).is_relative_to(cgroups.from_root(cgroup)))
            and (unit is None or cgroups.is_in_unit(path, unit))
            and (container is None or cgroups.is_in_container(path, container))
        )

    def parts(self, context: Context) -> Iterator["Part"]:
        recorded: dict[str, None] = {}
        if context.viewer.user:
            context.notes.append(ONLY_OWN)
        for segment, since_ns, until_ns in context.window(self.since, self.until):
            recorded |= dict.fromkeys(segment.summary.setup.events)
            yield Part(self, segment, Access(context, segment), since_ns, until_ns)
        if self.event is not None and recorded and self.event not in recorded:
            raise PerfmapdError(
                f"the event {self.event} was not recorded.\nChoose from: {', '.join(recorded)}."
            )


class Part:
    """What a selection takes of one segment."""

    def __init__(
        self, selection: Selection, segment: Segment, access: Access, since_ns: int, until_ns: int
    ) -> None:
        self.segment, self.since_ns, self.until_ns = segment, since_ns, until_ns
        self.access = access
        self.processes = Processes(segment, (since_ns, until_ns))
        self.events = segment.summary.setup.events
        data_events = segment.summary.setup.data_events
        # Those that it takes, by number.
        self.data_events = {
            self.events.index(e) for e in data_events if selection.event in (None, e)
        }
        self.takes_every_thread = (
            access.is_whole and selection.comm is None and not selection.is_by_cgroup
        )
        self._selection = selection
        self._comm = selection.comm and (
            selection.comm.encode(errors="surrogateescape")[:_COMM_BYTES]
        ).decode(errors="backslashreplace")
        self._takes_cgroup = cache(selection.takes_cgroup) if selection.is_by_cgroup else None

    def takes_pid(self, pid: int) -> bool:
        return not self._selection.pids or pid in self._selection.pids

    def takes_thread(self, process: Process | None, tid: int, time_ns: int) -> bool:
        if not self.access.is_whole and not (
            process and self.access.allows(process.fact.id, time_ns)
        ):
            return False
        if self._comm is not None and not (
            process and self._comm in (process.comm(t, time_ns) for t in (tid, process.fact.pid))
        ):
            return False
        if not self._takes_cgroup:
            return True
        known = (process and process.cgroup(time_ns), self.segment.summary.setup.cgroup)
        return any(path and self._takes_cgroup(path) for path in known)

    def _takes(self, sample: Sample) -> tuple[bool, Process | None]:
        if not self.takes_pid(sample.pid):
            return False, None
        process = self.processes.at(sample.pid, sample.time_ns)
        is_the_event = self._selection.event in (None, self.events[sample.event])
        return is_the_event and self.takes_thread(process, sample.tid, sample.time_ns), process

    def samples(self) -> Iterator[tuple[Sample, Process | None]]:
        for block in self.segment.sample_blocks(self.since_ns, self.until_ns):
            for sample in sorted(block, key=itemgetter(0)):
                if self.since_ns <= sample.time_ns <= self.until_ns:
                    taken, process = self._takes(sample)
                    if taken:
                        yield sample, process

    def groups(
        self, namer: Namer | None, with_data: bool
    ) -> Iterator[tuple[Sample, int, Process | None]]:
        """Samples sure to be named alike: the first, with all their period, and a count.

        With no `namer`, their stacks are not told apart.
        """
        by_stack, group = namer is not None, partial(self._tally, with_data)
        pids = {sample.pid for sample, _ in group([], by_stack=False)}
        processes = [p for pid in filter(self.takes_pid, pids) for p in self.processes.holders(pid)]
        cuts = {(p.fact.pid, time_ns) for p in processes for time_ns in p.changes(of_code=by_stack)}
        cuts |= {(p.fact.pid, ns) for p in processes for ns in self.access.changes(p.fact.id)}
        cuts.add((EVERY_PID, self.segment.summary.tracked_ns + 1))
        if namer:
            cuts |= {(EVERY_PID, time_ns) for time_ns in namer.kernel.changes()}
            if announcers := list(filter(namer.has_announcements, processes)):
                cuts.update(_renamings(namer, announcers, group([], by_stack=True)))
        for sample, count in group(cuts, by_stack):
            taken, process = self._takes(sample)
            if taken:
                yield sample, count, process

    def _tally(
        self, with_data: bool, cuts: Iterable[tuple[int, int]], by_stack: bool
    ) -> Iterator[tuple[Sample, int]]:
        blocks = self.segment.sample_blocks(self.since_ns, self.until_ns)
        return tally(blocks, cuts, by_stack, with_data, self.since_ns, self.until_ns)


def _renamings(
    namer: Namer, processes: list[Process], groups: Iterable[tuple[Sample, int]]
) -> Iterator[tuple[int, int]]:
    """Of the code that was sampled, which is a small part of all that a runtime names."""
    stacks: dict[int, list[Sample]] = {process.fact.pid: [] for process in processes}
    for sample, _ in groups:
        if sample.pid in stacks:
            stacks[sample.pid].append(sample)
    for process in processes:
        pid = process.fact.pid
        yield from ((pid, time_ns) for time_ns in namer.changes(process, stacks[pid]))
