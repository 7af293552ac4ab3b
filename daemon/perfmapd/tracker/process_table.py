"""Keeps the live processes, their address spaces, and the facts that wait to be stored."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from perfmapd.model.changes import EVERYTHING, Kind
from perfmapd.model.facts import (
    Cause,
    CommandFact,
    Facts,
    IdentityFact,
    MmBinding,
    Ownership,
    ProcessFact,
    ProcfsRequests,
    ThreadName,
)
from perfmapd.model.inodes import Inodes
from perfmapd.model.machine import Machine
from perfmapd.model.mapping import FOREVER, Backing
from perfmapd.model.signals import Signal
from perfmapd.tracker.space_history import SpaceHistory
from perfmapd.tracker.working_set import WorkingSet

# A process is sampled for a while after its EXIT, and a setuid exec goes on living after one.
_AFTERLIFE_NS = 5_000_000_000


@dataclass(eq=False, slots=True)
class LiveProcess:
    """A process that has not ended, with its address space, threads and credentials."""

    fact: ProcessFact
    space: SpaceHistory
    mm_binding: MmBinding
    threads: dict[int, ThreadName | None]
    identity: IdentityFact | None = None
    ownership: Ownership | None = None
    command: CommandFact | None = None
    command_read_ns: int = 0
    # As of the probe's latest reading of it:
    observed_ns: int = 0
    cgroup_id: int = 0
    is_ending: bool = False  # its program was about to exit or exec
    # While a snapshot is being read: the threads that events have named since it began.
    changed_tids: set[int] | None = None
    read_since_ns: int = 0  # when the latest snapshot began
    snapshot_ns: int = 0  # and the latest that was read to its end
    handled_fault: Signal | None = None
    has_crashed: bool = False

    def note_thread_change(self, tid: int) -> None:
        if self.changed_tids is not None:
            self.changed_tids.add(tid)


class ProcessTable:
    """Begins and ends processes, and binds each to an address space."""

    def __init__(self, machine: Machine, inodes: Inodes | None = None) -> None:
        self.live: dict[int, LiveProcess] = {}  # by pid
        self.changed_spaces: set[SpaceHistory] = set()
        self.facts, self.procfs_requests = Facts(), ProcfsRequests()
        self.process_count = self.total_vm_mismatches = 0
        self.lossy_until_ns = 0  # a space that begins before this is inexact
        self._machine = machine
        self.inodes = inodes or Inodes(self.mapped_now)
        self._space_count = 0
        self._inexact_spaces: set[SpaceHistory] = set()
        self._large_spaces: set[SpaceHistory] = set()
        self._working_set = WorkingSet()
        self._departed: OrderedDict[int, tuple[int, ProcessFact]] = OrderedDict()  # by pid

    def mapped_now(self) -> set[Backing]:
        found: set[Backing] = set()
        for process in self.live.values():
            found |= process.space.present.backings()
        return found

    def inexact_spaces(self) -> set[SpaceHistory]:
        """Returns the live spaces that have an inexact interval open."""
        candidates = self._inexact_spaces | self.changed_spaces
        self._inexact_spaces = {s for s in candidates if s.mm_users and s.inexact_intervals.open}
        return self._inexact_spaces

    def large_spaces(self) -> set[SpaceHistory]:
        """Returns the live spaces that have many mappings."""
        candidates = self._large_spaces | self.changed_spaces
        self._large_spaces = {s for s in candidates if s.mm_users and s.present.mappings.is_large}
        return self._large_spaces

    def take_facts(self) -> Facts:
        facts, self.facts = self.facts, Facts()
        for space in self.changed_spaces:
            space.add_facts_to(facts)
            self.total_vm_mismatches += space.total_vm_mismatches
            space.total_vm_mismatches = 0
        self.inexact_spaces()  # which would miss these changes afterwards
        self.large_spaces()  # likewise
        self._working_set.update(self.changed_spaces)
        self.changed_spaces.clear()
        return facts

    def checkpoint(self) -> None:
        self.inodes.forget_unmapped()
        for process in self.live.values():
            self.facts.processes.append(process.fact)
            self.facts.thread_names += filter(None, process.threads.values())
            self.facts.identities += filter(None, [process.identity])
            self.facts.commands += filter(None, [process.command])
            self.facts.ownerships += filter(None, [process.ownership])
            self.facts.mm_bindings.append(process.mm_binding)
            process.space.stand_alone()
            self.changed_spaces.add(process.space)

    def register_space(self, origin: SpaceHistory | Cause | None, time_ns: int) -> SpaceHistory:
        """Gives an id to a fork's copy, or to a new space that starts inexact for this cause."""
        if not isinstance(origin, SpaceHistory):
            origin = SpaceHistory.fresh(self._machine, self.inodes, time_ns, origin)
        self._space_count += 1
        origin.id = self._space_count
        if time_ns <= self.lossy_until_ns:
            origin.mark_inexact(Cause.LOSS, time_ns, self.lossy_until_ns)
        return origin

    def _bind(self, fact: ProcessFact, space: SpaceHistory, time_ns: int) -> MmBinding:
        space.mm_users.append(fact.pid)
        self.changed_spaces.add(space)
        mm_binding = MmBinding(fact.id, time_ns, space.id, FOREVER)
        self.facts.mm_bindings.append(mm_binding)
        return mm_binding

    def unbind(self, process: LiveProcess, time_ns: int) -> int:
        """Ends its use of its space, and returns the moment at which that happened."""
        time_ns = process.space.tick(time_ns)
        process.space.mm_users.remove(process.fact.pid)
        self.changed_spaces.add(process.space)
        process.space.inexact_intervals.end_shedding(process.fact.pid, time_ns)
        for tid in process.threads:
            process.space.forget_thread(tid)
        self.facts.mm_bindings.append(MmBinding(*process.mm_binding[:3], time_ns))
        return time_ns

    def rebind(self, process: LiveProcess, space: SpaceHistory, time_ns: int) -> None:
        space.backings.namespace = process.space.backings.namespace
        space.owner = process.space.owner
        process.space, process.mm_binding = space, self._bind(process.fact, space, time_ns)
        process.command = None

    def start_afresh(self, process: LiveProcess, time_ns: int, cause: Cause | None) -> int:
        """Moves it to an empty space, as exec does, and returns the moment of the move."""
        time_ns = self.unbind(process, time_ns)
        self.disown(process, time_ns - 1)
        self.rebind(process, self.register_space(cause, time_ns), time_ns)
        self.procfs_requests.newcomers.add(process.fact.pid)
        return time_ns

    def log_change(self, process: LiveProcess, time_ns: int, kind: Kind) -> None:
        """Adds its fork, exec or end to the change log of its space."""
        process.space.present.log_change(time_ns, kind, *EVERYTHING, process.fact.pid)
        self.changed_spaces.add(process.space)

    def begin(
        self, pid: int, time_ns: int, origin: SpaceHistory | Cause | None, resumes: bool = False
    ) -> LiveProcess:
        """Begins a process whose fork was not seen. One that `resumes` has outlived its EXIT."""
        departed = self._departed.pop(pid, None)
        if resumes and departed:
            fact = departed[1]._replace(ended_ns=None)
        else:
            self.process_count += 1
            fact = ProcessFact(self.process_count, pid, None, None, time_ns, None, None)
        return self._add(fact, self.register_space(origin, time_ns), time_ns)

    def begin_child(
        self, pid: int, ppid: int, comm: str | None, time_ns: int, space: SpaceHistory
    ) -> LiveProcess:
        """Begins a process whose fork was seen, in a space that has its id."""
        self._departed.pop(pid, None)
        self.process_count += 1
        fact = ProcessFact(self.process_count, pid, ppid, comm, time_ns, time_ns, None)
        return self._add(fact, space, time_ns)

    def _add(self, fact: ProcessFact, space: SpaceHistory, time_ns: int) -> LiveProcess:
        process = LiveProcess(fact, space, self._bind(fact, space, time_ns), {fact.pid: None})
        self.live[fact.pid] = process
        self.facts.processes.append(fact)
        self.procfs_requests.newcomers.add(fact.pid)
        return process

    def find_or_begin(self, pid: int, time_ns: int) -> LiveProcess:
        return self.live.get(pid) or self.begin(pid, time_ns, Cause.UNREAD)

    def find_unless_departed(self, pid: int, time_ns: int) -> LiveProcess | None:
        """Finds or begins a process, unless one with that pid has just exited."""
        departed = self._departed.get(pid)
        if departed and time_ns - departed[0] < _AFTERLIFE_NS and departed[1].ended_ns:
            return None
        return self.find_or_begin(pid, time_ns)

    def end(
        self, process: LiveProcess, time_ns: int, exited: bool = True, kind: Kind = Kind.EXIT
    ) -> None:
        last_ns = self.unbind(process, time_ns)
        self.log_change(process, last_ns, kind if exited else Kind.LEFT)
        self.disown(process, last_ns if exited else 0)
        if exited:
            self._restate(process, ProcessFact(*process.fact[:-1], time_ns))
        del self.live[process.fact.pid]
        self.procfs_requests.ended.add(process.fact.pid)
        self._departed[process.fact.pid] = (time_ns, process.fact)
        while time_ns - next(iter(self._departed.values()))[0] > _AFTERLIFE_NS:
            self._departed.popitem(last=False)

    def amend(self, process: LiveProcess, **changes: Any) -> None:
        if (fact := process.fact._replace(**changes)) != process.fact:
            self._restate(process, fact)

    def _restate(self, process: LiveProcess, fact: ProcessFact) -> None:
        process.fact = fact
        self.facts.processes.append(fact)

    def name_thread(self, process: LiveProcess, tid: int, time_ns: int, comm: str) -> None:
        known = process.threads.get(tid)
        if known is None or known.comm != comm:
            process.threads[tid] = name = ThreadName(process.fact.id, tid, time_ns, comm)
            self.facts.thread_names.append(name)
        if tid == (fact := process.fact).pid and comm != fact.comm:
            self._restate(process, ProcessFact(*fact[:3], comm, *fact[4:]))

    def disown(self, process: LiveProcess, ended_ns: int = 0) -> None:
        """Closes its ownership, which lasts to `ended_ns` only if the probe saw that end coming."""
        if known := process.ownership:
            is_whole = ended_ns and process.is_ending and known.until_ns > self.lossy_until_ns
            until_ns = ended_ns if is_whole else known.until_ns
            closed = Ownership(known.process, known.since_ns, until_ns, known.uid, known.gid, False)
            self.facts.ownerships.append(closed)
        process.ownership, process.is_ending = None, False
