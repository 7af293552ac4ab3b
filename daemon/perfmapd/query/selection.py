"""Chooses samples by process, name, cgroup, event and time, among those that may be seen."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from operator import itemgetter
from pathlib import PurePosixPath
from typing import NamedTuple

from perfmapd.errors import PerfmapdError, UsageError
from perfmapd.model.commands import program_of
from perfmapd.model.facts import MmBinding
from perfmapd.model.frames import KINDS_OF_CODE, FrameKind, kinds_named
from perfmapd.model.units import BYTE_EVENTS, WAIT_EVENTS
from perfmapd.native.samples import UNSAMPLED_IP, Sample, SampleBlock
from perfmapd.query import cgroups
from perfmapd.query.access import ONLY_OWN, Access
from perfmapd.query.context import Context
from perfmapd.query.processes import Process, Processes
from perfmapd.store.segment import Segment

_COMM_BYTES = 15  # the kernel keeps no more


@dataclass(frozen=True)
class Selection:
    """The filters of a query."""

    pids: list[int] | None = None
    tids: list[int] | None = None
    comm: str | None = None
    program: str | None = None  # a process's name, with any script's
    cgroup: str | None = None
    event: str | None = None
    since: str | None = None
    until: str | None = None
    segment: int | None = None  # the number of the only one to read
    unit: str | None = None
    container: str | None = None
    frames: list[str] | None = None  # the kinds that are kept in each stack
    under: str | None = None  # a function that each stack must have
    states: list[str] | None = None
    idle_threads: bool | None = None  # whether to keep those that slept throughout
    uncut: bool | None = None  # whether a wait is whole in the window in which it ends

    @property
    def is_by_cgroup(self) -> bool:
        return (self.cgroup, self.unit, self.container) != (None, None, None)

    @property
    def is_by_thread(self) -> bool:
        """Says whether it takes only some of the threads of its pids."""
        return self.is_by_cgroup or bool(self.tids) or (self.comm, self.program) != (None, None)

    @property
    def kept_comm(self) -> str | None:
        """As much of its `comm` as the kernel would keep."""
        if self.comm is None:
            return None
        try:
            encoded = self.comm.encode(errors="surrogateescape")
        except UnicodeEncodeError:  # JSON can carry half of a surrogate pair
            raise UsageError(
                f"the name {self.comm!a} is not valid text.\nGive it as `ps` prints it."
            ) from None
        return encoded[:_COMM_BYTES].decode(errors="backslashreplace")

    @cached_property
    def kinds(self) -> frozenset[FrameKind]:
        """The kinds of frame that it keeps."""
        return kinds_named(self.frames) if self.frames else KINDS_OF_CODE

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
        for segment, since_ns, until_ns in context.window(self.since, self.until, self.segment):
            recorded |= dict.fromkeys(
                [*segment.summary.setup.events, *segment.summary.setup.event_units]
            )
            yield Part(self, segment, Access(context, segment), since_ns, until_ns)
        if recorded and self.event not in (None, *recorded, *BYTE_EVENTS, *WAIT_EVENTS):
            raise PerfmapdError(
                f"the event {self.event} was not recorded.\n"
                f"Choose from: {', '.join([*recorded, *BYTE_EVENTS])}."
            )


class Thread(NamedTuple):
    """A thread under one name and cgroup, for one event."""

    event: str
    pid: int
    tid: int
    comm: str | None
    process: str | None  # its name
    cgroup: str | None
    holder: int | None  # the process's id
    cmdline: str | None = None
    state: str | None = None  # for the events of waiting
    is_timed: bool = False  # each of its samples is a wait that lasted for its period

    @property
    def program(self) -> str | None:
        return program_of(self.process, self.cmdline)


def thread_of(event: str, process: Process | None, pid: int, tid: int, time_ns: int) -> Thread:
    if not process:
        return Thread(event, pid, tid, None, None, None, None)
    names = process.comm(tid, time_ns), process.comm(pid, time_ns)
    cgroup, command = process.cgroup(time_ns), process.command(time_ns)
    return Thread(event, pid, tid, *names, cgroup, process.fact.id, command)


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
        # The numbers of the data events that are selected.
        self.data_events = {
            self.events.index(e) for e in data_events if selection.event in (None, e)
        }
        self.is_of_one_event = selection.event is not None
        self.takes_every_thread = access.is_whole and not selection.is_by_thread
        self._selection = selection
        self._comm = selection.kept_comm
        self._takes_cgroup = cache(selection.takes_cgroup) if selection.is_by_cgroup else None

    def event_of(self, number: int) -> str:
        return self.events[number]

    def takes_pid(self, pid: int) -> bool:
        return not self._selection.pids or pid in self._selection.pids

    def takes_thread(self, process: Process | None, tid: int, time_ns: int) -> bool:
        """Says whether a thread passes the access rule and every filter but that of pids."""
        if not self.access.is_whole and not (
            process and self.access.allows(process.fact.id, time_ns)
        ):
            return False
        if (tids := self._selection.tids) and tid not in tids:
            return False
        if (program := self._selection.program) is not None and not (
            process and process.program(time_ns) == program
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

    def takes(self, pid: int, tid: int, event: int, time_ns: int) -> tuple[bool, Process | None]:
        """Says whether a sample is selected, and gives its process."""
        if not self.takes_pid(pid):
            return False, None
        process = self.processes.at(pid, time_ns)
        is_the_event = self._selection.event in (None, self.event_of(event))
        return is_the_event and self.takes_thread(process, tid, time_ns), process

    def thread(self, pid: int, tid: int, event: int, time_ns: int) -> Thread | None:
        """Describes a sample's thread, if the sample is taken."""
        taken, process = self.takes(pid, tid, event, time_ns)
        return thread_of(self.event_of(event), process, pid, tid, time_ns) if taken else None

    def bindings(self) -> Iterator[tuple[Process, MmBinding, int, int]]:
        """Yields each selected pid's use of a space, with two times in which it may be seen."""
        for fact in self.segment.processes():
            if not self.takes_pid(fact.pid):
                continue
            process = Process(self.segment, fact)
            for binding in process.mm_bindings:
                for first_ns, last_ns in self.access.parts_of(binding):
                    yield process, binding, first_ns, last_ns

    def blocks(self) -> Iterator[SampleBlock]:
        """Yields the blocks that may have samples from the part's window."""
        return self.segment.sample_blocks(self.since_ns, self.until_ns)

    def changes(self, pid: int) -> list[int]:
        """Lists, sorted, when a pid's threads may change in name, cgroup or visibility."""
        holders = self.processes.holders(pid) if self.takes_pid(pid) else []
        times = {ns for process in holders for ns in process.changes(of_code=False)}
        return sorted(times.union(*(self.access.changes(process.fact.id) for process in holders)))

    def samples(self) -> Iterator[tuple[Sample, Process | None]]:
        return self._samples_in(self.blocks())

    def _samples_in(self, blocks: Iterator[SampleBlock]) -> Iterator[tuple[Sample, Process | None]]:
        for block in blocks:
            for sample in sorted(block, key=itemgetter(0)):
                if self.since_ns <= sample.time_ns <= self.until_ns and sample.ip != UNSAMPLED_IP:
                    taken, process = self.takes(
                        sample.pid, sample.tid, sample.event, sample.time_ns
                    )
                    if taken:
                        yield sample, process
