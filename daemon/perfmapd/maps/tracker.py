"""Follows processes through fork, exec and exit, and routes each event to its address space."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from perfmapd.maps import events
from perfmapd.maps.changes import EVERYTHING, Kind
from perfmapd.maps.facts import (
    EVERY_SPACE,
    Cause,
    Doubt,
    Errands,
    Facts,
    IdentityFact,
    ProcessFact,
    Tenancy,
    ThreadName,
)
from perfmapd.maps.history import Machine, SpaceHistory
from perfmapd.maps.mapping import EXECUTE, FOREVER, Mapping

# A process is sampled for a while after its EXIT, and a setuid exec goes on living after one.
_AFTERLIFE_NS = 5_000_000_000

_SPACE_HANDLERS: dict[type, Callable[[SpaceHistory, Any], None]] = {
    events.Mmap: SpaceHistory.on_mmap,
    events.Unmapped: SpaceHistory.on_unmapped,
    events.Moved: SpaceHistory.on_moved,
    events.Detached: SpaceHistory.on_detached,
    events.Shrank: SpaceHistory.on_shrank,
    events.Expecting: SpaceHistory.on_expecting,
    events.Advised: SpaceHistory.on_advised,
    events.Copying: SpaceHistory.on_copying,
    events.Calling: SpaceHistory.on_calling,
}


@dataclass(eq=False)
class _Process:
    fact: ProcessFact
    space: SpaceHistory
    tenancy: Tenancy
    threads: dict[int, ThreadName | None]
    identity: IdentityFact | None = None
    # While a snapshot is being read: the threads of which events have told since it began.
    stirred: set[int] | None = None

    def stir(self, tid: int) -> None:
        if self.stirred is not None:
            self.stirred.add(tid)


class Tracker:
    def __init__(self, machine: Machine) -> None:
        self.process_count = 0
        self.surprises = 0  # changes that were noticed but not explained
        self._machine = machine
        self._space_count = 0
        self._live: dict[int, _Process] = {}
        self._departed: OrderedDict[int, tuple[int, ProcessFact]] = OrderedDict()  # by pid
        self._lossy_until_ns = 0
        self._changed_spaces: set[SpaceHistory] = set()
        self._facts = Facts()
        self._errands = Errands()
        self._code: list[events.Mmap] = []
        self._handlers: dict[type, Callable[[Any], None]] = {
            events.Forked: self._on_forked,
            events.Loaded: self._on_loaded,
            events.Fork: self._on_fork,
            events.Exit: self._on_exit,
            events.Exec: self._on_exec,
            events.Rename: self._on_rename,
            events.Seen: self._on_seen,
            events.Overflow: self._on_overflow,
            events.Looking: self._on_looking,
            events.Snapshot: self._on_snapshot,
            events.Identified: self._on_identified,
            events.Gone: self._on_gone,
            events.Blind: self._on_blind,
        }

    def apply(self, stream: Iterable[events.Event]) -> None:
        """Events come in time order."""
        handler_of, pid, space = _SPACE_HANDLERS.get, 0, None
        for event in stream:
            if not (handler := handler_of(type(event))):
                self._handlers[type(event)](event)
                pid, space = 0, None
                continue
            if event[1] != pid or not space:  # a process's events tend to come in runs
                pid, space = event[1], self._space_for(event)
            if space:
                handler(space, event)

    def _space_for(self, event: events.Event) -> SpaceHistory | None:
        if not (process := self._live.get(event[1])):
            # The probe may tell of a process that is not being recorded yet, or any longer.
            if not isinstance(event, events.Mmap):
                return None
            process = self._begin(event.pid, event.time_ns, Cause.UNREAD)
        self._changed_spaces.add(process.space)
        return process.space

    def live_pids(self) -> set[int]:
        return set(self._live)

    def doubted_pids(self) -> set[int]:
        """Those whose maps should be read from /proc."""
        return {
            pid
            for pid, process in self._live.items()
            if (causes := process.space.doubts.open) and causes.keys() != {Cause.UNPROBED}
        }

    def tenants(self, pid: int) -> list[int]:
        """The pids that use this one's address space, the longest first."""
        return self._live[pid].space.tenants if pid in self._live else []

    def has_mapped_since_snapshot(self, pid: int) -> bool:
        return pid in self._live and self._live[pid].space.is_unchecked

    def live_code(self) -> Iterator[Mapping]:
        for process in self._live.values():
            yield from filter(_is_code, process.space.space.mappings)

    def take_code(self) -> list[events.Mmap]:
        """The executable file mappings of which only /proc has told."""
        code, self._code = self._code, []
        return code

    def take_errands(self) -> Errands:
        errands, self._errands = self._errands, Errands()
        return errands

    def take_facts(self) -> Facts:
        facts, self._facts = self._facts, Facts()
        for space in self._changed_spaces:
            space.report(facts)
            self.surprises, space.surprises = self.surprises + space.surprises, 0
        self._changed_spaces.clear()
        return facts

    def checkpoint(self) -> None:
        """Make the next facts tell all that still holds, for a reader who saw none before."""
        for process in self._live.values():
            self._facts.processes.append(process.fact)
            self._facts.thread_names += filter(None, process.threads.values())
            self._facts.identities += filter(None, [process.identity])
            self._facts.tenancies.append(process.tenancy)
            process.space.stand_alone()
            self._changed_spaces.add(process.space)

    def _number(self, origin: SpaceHistory | Cause, time_ns: int) -> SpaceHistory:
        if isinstance(origin, Cause):
            origin = SpaceHistory.fresh(self._machine, time_ns, origin)
        self._space_count += 1
        origin.fact = origin.fact._replace(id=self._space_count)
        if time_ns <= self._lossy_until_ns:
            origin.doubt(Cause.LOSS, time_ns, self._lossy_until_ns)
        return origin

    def _move_in(self, fact: ProcessFact, space: SpaceHistory, time_ns: int) -> Tenancy:
        space.tenants.append(fact.pid)
        self._changed_spaces.add(space)
        self._facts.tenancies.append(tenancy := Tenancy(fact.id, time_ns, space.fact.id, FOREVER))
        return tenancy

    def _move_out(self, process: _Process, time_ns: int) -> int:
        time_ns = process.space.tick(time_ns)
        process.space.tenants.remove(process.fact.pid)
        for tid in process.threads:
            process.space.forget_thread(tid)
        self._facts.tenancies.append(process.tenancy._replace(until_ns=time_ns))
        return time_ns

    def _rehouse(self, process: _Process, space: SpaceHistory, time_ns: int) -> None:
        process.space, process.tenancy = space, self._move_in(process.fact, space, time_ns)

    def _tell(self, process: _Process, time_ns: int, kind: Kind) -> None:
        process.space.space.tell(time_ns, kind, *EVERYTHING, process.fact.pid)
        self._changed_spaces.add(process.space)

    def _begin(
        self, pid: int, time_ns: int, origin: SpaceHistory | Cause, resumes: bool = False
    ) -> _Process:
        departed = self._departed.pop(pid, None)
        if resumes and departed:
            fact = departed[1]._replace(ended_ns=None)
        else:
            self.process_count += 1
            fact = ProcessFact(self.process_count, pid, None, None, time_ns, None, None)
        space = self._number(origin, time_ns)
        process = _Process(fact, space, self._move_in(fact, space, time_ns), {pid: None})
        self._live[pid] = process
        self._facts.processes.append(fact)
        self._errands.newcomers.add(pid)
        return process

    def _find_or_begin(self, pid: int, time_ns: int) -> _Process:
        return self._live.get(pid) or self._begin(pid, time_ns, Cause.UNREAD)

    def _unless_departed(self, pid: int, time_ns: int) -> _Process | None:
        departed = self._departed.get(pid)
        if departed and time_ns - departed[0] < _AFTERLIFE_NS and departed[1].ended_ns:
            return None
        return self._find_or_begin(pid, time_ns)

    def _end(self, process: _Process, time_ns: int, exited: bool = True) -> None:
        self._tell(process, self._move_out(process, time_ns), Kind.EXIT if exited else Kind.LEFT)
        if exited:
            self._amend(process, ended_ns=time_ns)
        del self._live[process.fact.pid]
        self._departed[process.fact.pid] = (time_ns, process.fact)
        while time_ns - next(iter(self._departed.values()))[0] > _AFTERLIFE_NS:
            self._departed.popitem(last=False)

    def _amend(self, process: _Process, **changes: Any) -> None:
        if (fact := process.fact._replace(**changes)) != process.fact:
            process.fact = fact
            self._facts.processes.append(fact)

    def _name_thread(self, process: _Process, tid: int, time_ns: int, comm: str) -> None:
        known = process.threads.get(tid)
        if known is None or known.comm != comm:
            process.threads[tid] = name = ThreadName(process.fact.id, tid, time_ns, comm)
            self._facts.thread_names.append(name)
        if tid == process.fact.pid:
            self._amend(process, comm=comm)

    def _identify(self, process: _Process, identity: IdentityFact) -> None:
        process.identity = identity
        self._facts.identities.append(identity)

    def _on_fork(self, event: events.Fork) -> None:
        time_ns = event.time_ns
        is_thread = event.pid == event.parent_pid
        parent = self._find_or_begin(event.parent_pid, time_ns) if event.parent_pid else None
        if is_thread and parent:
            child = parent
            child.threads.setdefault(event.tid, None)
            child.stir(event.tid)
            child.space.forget_thread(event.parent_tid)
        else:
            if holder := self._live.get(event.pid):
                if holder.fact.ppid == event.parent_pid and not holder.space.doubts.open:
                    return  # reported twice
                self._end(holder, time_ns)  # its EXIT was lost
            origin = parent.space.fork(event.parent_tid, time_ns) if parent else Cause.UNREAD
            child = self._begin(event.pid, time_ns, origin)
            self._amend(child, ppid=event.parent_pid, started_ns=time_ns)
            self._tell(child, time_ns, Kind.FORK)
            if parent and parent.identity:
                inherited = IdentityFact(child.fact.id, time_ns, parent.identity.identity, True)
                self._identify(child, inherited)
        if parent and (name := parent.threads.get(event.parent_tid)):
            self._name_thread(child, event.tid, time_ns, name.comm)

    def _on_forked(self, event: events.Forked) -> None:
        parent, child = self._live.get(event.pid), self._live.get(event.child)
        if not parent or not child or child.fact.ppid != event.pid:
            return
        if event.shares:
            self._changed_spaces.discard(child.space)
            self._rehouse(child, parent.space, child.tenancy.since_ns)
            self._tell(child, child.tenancy.since_ns, Kind.FORK)
        else:
            child.space.on_forked(event)
            self._changed_spaces.add(child.space)
        if event.is_unprobed:
            child.space.doubt(Cause.UNPROBED, event.time_ns, 0)

    def _on_exit(self, event: events.Exit) -> None:
        if not (process := self._live.get(event.pid)):
            return
        # The leader may go first; the process lasts as long as any thread. If the leader's tid
        # goes again, the one thread that was left has taken it, in an exec.
        if event.tid == event.pid and event.tid not in process.threads:
            process.threads.clear()
        process.threads.pop(event.tid, None)
        process.space.forget_thread(event.tid)
        process.stir(event.tid)
        if not process.threads:
            if process.fact.ppid is None:
                self._amend(process, ppid=event.parent_pid)
            self._end(process, event.time_ns)
            self._errands.exited[event.pid] = event.time_ns

    def _on_exec(self, event: events.Exec) -> None:
        time_ns = event.time_ns
        if process := self._live.get(event.pid):
            is_unprobed = Cause.UNPROBED in process.space.doubts.open
            time_ns = self._move_out(process, time_ns)
            self._rehouse(process, self._number(Cause.LOADING, time_ns), time_ns)
            if is_unprobed:
                process.space.doubts.add(Cause.UNPROBED, time_ns)
            self._errands.newcomers.add(event.pid)
        else:
            process = self._begin(event.pid, time_ns, Cause.LOADING, resumes=True)
        self._tell(process, time_ns, Kind.EXEC)
        # Whichever thread called exec is now the only one, and has the leader's tid.
        process.threads, process.stirred = {}, None
        self._name_thread(process, event.pid, time_ns, event.comm)

    def _on_loaded(self, event: events.Loaded) -> None:
        if not (process := self._live.get(event.pid)):
            return
        if process.space.is_loading:
            process.space.on_loaded(event)
            self._changed_spaces.add(process.space)
        else:  # the exec began unseen
            time_ns = self._move_out(process, event.time_ns)
            self._rehouse(process, self._number(Cause.UNREAD, time_ns), time_ns)
            self._tell(process, time_ns, Kind.EXEC)
            process.threads, process.stirred = {event.pid: None}, None
            self._errands.newcomers.add(event.pid)

    def _on_rename(self, event: events.Rename) -> None:
        process = self._find_or_begin(event.pid, event.time_ns)
        self._name_thread(process, event.tid, event.time_ns, event.comm)
        process.stir(event.tid)

    def _on_seen(self, event: events.Seen) -> None:
        if self._unless_departed(event.pid, event.time_ns):
            self._errands.active.add(event.pid)

    def _on_overflow(self, event: events.Overflow) -> None:
        self._lossy_until_ns = max(self._lossy_until_ns, event.until_ns)
        self._errands.has_lost = True
        for process in self._live.values():
            process.space.doubt(Cause.LOSS, event.time_ns, event.until_ns)
            self._changed_spaces.add(process.space)

    def _on_blind(self, event: events.Blind) -> None:
        # Spaces that have ended since then are in doubt too.
        self._facts.doubts.append(Doubt(EVERY_SPACE, Cause.LOSS, event.since_ns, event.time_ns))
        self._on_overflow(events.Overflow(event.since_ns, event.time_ns))

    def _on_looking(self, event: events.Looking) -> None:
        if event.resumed and event.pid not in self._live:
            self._begin(event.pid, event.time_ns, Cause.UNREAD, resumes=True)
        if process := self._unless_departed(event.pid, event.time_ns):
            process.space.begin_looking(event.time_ns)
            process.stirred = set()

    def _on_snapshot(self, event: events.Snapshot) -> None:
        process = self._live.get(event.pid)
        if process is None or process.stirred is None:
            return  # an exec came in between, so there is no telling which program it shows
        stirred, process.stirred = process.stirred, None
        for tid in event.threads.keys() - stirred:
            since_ns = event.time_ns if process.threads.get(tid) else process.fact.seen_ns
            self._name_thread(process, tid, since_ns, event.threads[tid])
        if process.space.doubts.open.keys() & {Cause.UNREAD, Cause.LOSS}:
            for tid in process.threads.keys() - event.threads.keys() - stirred:
                del process.threads[tid]
        if self._correct_sharing(process, event):
            return
        added = process.space.reconcile(event)
        self._changed_spaces.add(process.space)
        tid = next(iter(event.threads), event.pid)
        self._code += [
            events.Mmap(mapping.reported_ns, event.pid, tid, mapping)
            for mapping in filter(_is_code, added)
        ]

    def _correct_sharing(self, process: _Process, event: events.Snapshot) -> bool:
        """Sharing may date from before we watched, or have ended in an exec that was lost."""
        host = self._live.get(event.shares_with or 0)
        space: SpaceHistory | None = None
        if host and host.space is not process.space and self._machine.hook:
            space = host.space
        elif event.shares_with == 0 and process.space.tenants[0] != event.pid:
            space = self._number(Cause.UNREAD, event.time_ns)
        if space:
            process.space.stop_looking()
            self._rehouse(process, space, self._move_out(process, event.time_ns))
        return space is not None

    def _on_identified(self, event: events.Identified) -> None:
        if not (process := self._unless_departed(event.pid, event.time_ns)):
            return
        fact = process.fact
        if fact.started_ns is None:
            started_ns = min(event.started_ns, fact.seen_ns)
            self._amend(process, ppid=event.parent_pid, started_ns=started_ns)
        if fact.comm is None:
            self._amend(process, comm=event.comm)
        known = process.identity
        is_current = known and not known.inherited and known.since_ns > process.tenancy.since_ns
        if not (known and is_current and known.identity == event.identity):
            self._identify(process, IdentityFact(fact.id, event.time_ns, event.identity, False))
        self._errands.newcomers.discard(event.pid)

    def _on_gone(self, event: events.Gone) -> None:
        if process := self._live.get(event.pid):
            if event.unseen_ns:
                process.space.doubt(Cause.UNEXPLAINED, event.unseen_ns, event.time_ns)
            self._end(process, event.time_ns, event.exited)


def _is_code(mapping: Mapping) -> bool:
    return bool(mapping.perms & EXECUTE and mapping.backing.inode)
