"""Follows processes through fork, exec and exit, and routes each event to its address space."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from perfmapd.maps import events
from perfmapd.maps.facts import Cause, Errands, Facts, IdentityFact, ProcessFact, ThreadName
from perfmapd.maps.history import Machine, SpaceHistory
from perfmapd.maps.mapping import EXECUTE, Mapping

# A process is sampled for a while after its EXIT, and a setuid exec goes on living after one.
_AFTERLIFE_NS = 5_000_000_000


@dataclass(eq=False)
class _Process:
    fact: ProcessFact
    space: SpaceHistory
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
            events.Mmap: self._on_mmap,
            events.Munmap: self._on_call,
            events.Brk: self._on_call,
            events.Mremap: self._on_call,
            events.Shmdt: self._on_call,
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
        }

    def apply(self, stream: Iterable[events.Event]) -> None:
        """Events come in time order. One that is repeated at once changes nothing more."""
        handlers = self._handlers
        for event in stream:
            handlers[type(event)](event)

    def live_pids(self) -> set[int]:
        return set(self._live)

    def doubted_pids(self) -> set[int]:
        """Those whose maps should be read from /proc."""
        return {pid for pid, process in self._live.items() if process.space.doubts}

    def has_mapped_since_snapshot(self, pid: int) -> bool:
        return pid in self._live and self._live[pid].space.is_unchecked

    def live_code(self) -> Iterator[Mapping]:
        for process in self._live.values():
            yield from filter(_is_code, process.space.mappings)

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
        self._changed_spaces.clear()
        return facts

    def checkpoint(self) -> None:
        """Make the next facts tell all that still holds, for a reader who saw none before."""
        for process in self._live.values():
            self._facts.processes.append(process.fact)
            self._facts.thread_names += filter(None, process.threads.values())
            self._facts.identities += filter(None, [process.identity])
            process.space.stand_alone()
            self._changed_spaces.add(process.space)

    def _new_space(self, process: int, time_ns: int, origin: SpaceHistory | Cause) -> SpaceHistory:
        self._space_count += 1
        if isinstance(origin, Cause):
            space = SpaceHistory(self._space_count, process, time_ns, self._machine, origin)
        else:
            space = origin.fork(self._space_count, process, time_ns)
        if time_ns <= self._lossy_until_ns:
            space.doubt(Cause.LOSS, time_ns, self._lossy_until_ns)
        self._changed_spaces.add(space)
        return space

    def _begin(
        self, pid: int, time_ns: int, origin: SpaceHistory | Cause, resumes: bool = False
    ) -> _Process:
        departed = self._departed.pop(pid, None)
        if resumes and departed:
            fact = departed[1]._replace(ended_ns=None)
        else:
            self.process_count += 1
            fact = ProcessFact(self.process_count, pid, None, None, time_ns, None, None)
        process = _Process(fact, self._new_space(fact.id, time_ns, origin), {pid: None})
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
        process.space.end(time_ns)
        self._changed_spaces.add(process.space)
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

    def _on_mmap(self, event: events.Mmap) -> None:
        space = self._find_or_begin(event.pid, event.time_ns).space
        space.map(event.mapping)
        self._changed_spaces.add(space)

    def _on_call(self, event: events.Call) -> None:
        if process := self._live.get(event.pid):
            process.space.call(event)
            self._changed_spaces.add(process.space)

    def _on_fork(self, event: events.Fork) -> None:
        time_ns = event.time_ns
        is_thread = event.pid == event.parent_pid
        parent = self._find_or_begin(event.parent_pid, time_ns) if event.parent_pid else None
        if is_thread and parent:
            child = parent
            child.threads.setdefault(event.tid, None)
            child.stir(event.tid)
        else:
            if holder := self._live.get(event.pid):
                if holder.fact.ppid == event.parent_pid and Cause.LOSS not in holder.space.doubts:
                    return  # reported twice
                self._end(holder, time_ns)  # its EXIT was lost
            child = self._begin(event.pid, time_ns, parent.space if parent else Cause.UNREAD)
            self._amend(child, ppid=event.parent_pid, started_ns=time_ns)
            if parent and parent.identity:
                inherited = IdentityFact(child.fact.id, time_ns, parent.identity.identity, True)
                self._identify(child, inherited)
        if parent and (name := parent.threads.get(event.parent_tid)):
            self._name_thread(child, event.tid, time_ns, name.comm)

    def _on_exit(self, event: events.Exit) -> None:
        if not (process := self._live.get(event.pid)):
            return
        # The leader may go first; the process lasts as long as any thread.
        process.threads.pop(event.tid, None)
        process.stir(event.tid)
        if not process.threads:
            if process.fact.ppid is None:
                self._amend(process, ppid=event.parent_pid)
            self._end(process, event.time_ns)
            self._errands.exited[event.pid] = event.time_ns

    def _on_exec(self, event: events.Exec) -> None:
        if process := self._live.get(event.pid):
            process.space.end(event.time_ns)
            self._changed_spaces.add(process.space)
            process.space = self._new_space(process.fact.id, event.time_ns, Cause.LOADING)
            self._errands.newcomers.add(event.pid)
        else:
            process = self._begin(event.pid, event.time_ns, Cause.LOADING, resumes=True)
        # Whichever thread called exec is now the only one, and has the leader's tid.
        process.threads, process.stirred = {}, None
        self._name_thread(process, event.pid, event.time_ns, event.comm)

    def _on_rename(self, event: events.Rename) -> None:
        process = self._find_or_begin(event.pid, event.time_ns)
        self._name_thread(process, event.tid, event.time_ns, event.comm)
        process.stir(event.tid)

    def _on_seen(self, event: events.Seen) -> None:
        if self._unless_departed(event.pid, event.time_ns):
            self._errands.active.add(event.pid)

    def _on_overflow(self, event: events.Overflow) -> None:
        self._lossy_until_ns = max(self._lossy_until_ns, event.until_ns)
        for process in self._live.values():
            process.space.doubt(Cause.LOSS, event.time_ns, event.until_ns)
            self._changed_spaces.add(process.space)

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
        if Cause.UNREAD in process.space.doubts or Cause.LOSS in process.space.doubts:
            for tid in process.threads.keys() - event.threads.keys() - stirred:
                del process.threads[tid]
        added = process.space.reconcile(event.mappings, event.time_ns)
        self._changed_spaces.add(process.space)
        tid = next(iter(event.threads), event.pid)
        self._code += [
            events.Mmap(mapping.reported_ns, event.pid, tid, mapping)
            for mapping in filter(_is_code, added)
        ]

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
        is_current = known and not known.inherited and known.since_ns > process.space.born_ns
        if not (known and is_current and known.identity == event.identity):
            self._identify(process, IdentityFact(fact.id, event.time_ns, event.identity, False))
        self._errands.newcomers.discard(event.pid)

    def _on_gone(self, event: events.Gone) -> None:
        if process := self._live.get(event.pid):
            self._end(process, event.time_ns, event.exited)


def _is_code(mapping: Mapping) -> bool:
    return bool(mapping.perms & EXECUTE and mapping.backing.inode)
