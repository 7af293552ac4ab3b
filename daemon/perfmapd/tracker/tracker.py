"""Follows processes through fork, exec and exit, and routes each event to its address space."""

from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

from perfmapd.model import events
from perfmapd.model.bursts import Storm
from perfmapd.model.changes import Kind
from perfmapd.model.facts import (
    EVERY_SPACE,
    Bundle,
    Cause,
    Facts,
    InexactInterval,
    ProcfsRequests,
    ShortProgram,
)
from perfmapd.model.file_id import FileId
from perfmapd.model.inodes import Inodes
from perfmapd.model.machine import Machine
from perfmapd.model.mapping import EXECUTE, Mapping, is_anonymous
from perfmapd.model.signals import Trait
from perfmapd.tracker.commands import Commands
from perfmapd.tracker.identities import Identities
from perfmapd.tracker.process_table import LiveProcess, ProcessTable
from perfmapd.tracker.space_history import Detail, SpaceHistory

_MIN_BURST = 16
_LACKING = {Cause.UNREAD, Cause.LOSS}
_SPACE_HANDLERS: dict[type, Callable[[SpaceHistory, Any], None]] = {
    events.Mmap: SpaceHistory.on_mmap,
    events.Unmapped: SpaceHistory.on_unmapped,
    events.Moved: SpaceHistory.on_moved,
    events.Detached: SpaceHistory.on_detached,
    events.ImplicitUnmap: SpaceHistory.on_implicit_unmap,
    events.MapFixedBegin: SpaceHistory.on_map_fixed_begin,
    events.Advised: SpaceHistory.on_advised,
    events.DupMmap: SpaceHistory.on_dup_mmap,
    events.SyscallBegin: SpaceHistory.on_syscall_begin,
    events.Attaching: SpaceHistory.on_attaching,
}


class Tracker:
    """Turns the journal's events into facts about processes and their maps. It does no I/O."""

    def __init__(self, machine: Machine, inodes: Inodes | None = None) -> None:
        self._machine = machine
        self._process_table = ProcessTable(machine, inodes)
        self._live = self._process_table.live
        self._identities = Identities(self._process_table)
        self._commands = Commands(self._process_table)
        self.crash_count = 0
        self._code: list[events.Mmap] = []
        self._short_spaces: list[SpaceHistory] = []  # whose slices have yet to come
        self._handlers: dict[type, Callable[[Any], None]] = {
            Storm: self._on_storm,
            events.Forked: self._on_forked,
            events.ExecDone: self._on_exec_done,
            events.Fork: self._on_fork,
            events.Vfork: self._on_fork,
            events.Exit: self._on_exit,
            events.Exec: self._on_exec,
            events.ShortExec: self._on_short_exec,
            events.Slices: self._on_slices,
            events.Rename: self._on_rename,
            events.Seen: self._on_seen,
            events.Overflow: self._on_overflow,
            events.Budget: self._on_budget,
            events.SnapshotBegin: self._on_snapshot_begin,
            events.Snapshot: self._on_snapshot,
            events.Identified: self._on_identified,
            events.Observed: self._on_observed,
            events.Command: self._commands.on_command,
            events.Crashed: self._on_crashed,
            events.CgroupNamed: self._identities.on_cgroup_named,
            events.ClockSync: lambda event: self._process_table.facts.clock_syncs.append(event),
            events.Function: lambda event: self._process_table.facts.functions.append(event),
            events.Gone: self._on_gone,
            events.LostInterval: self._on_lost_interval,
            events.PfnsRead: lambda event: self._process_table.facts.pfn_readings.append(event),
        }

    def apply(self, stream: Iterable[events.Event]) -> None:
        """Applies events, which come in time order."""
        handler_of, pid, space = _SPACE_HANDLERS.get, 0, None
        event: Any
        for event in stream:
            if not (handler := handler_of(type(event))):
                self._handlers[type(event)](event)
                pid, space = 0, None
                continue
            if event[1] != pid or not space:  # a process's events tend to come in runs
                pid, space = event[1], self._space_for(event)
            if space:
                handler(space, event)

    def _space_for(self, event: events.Mmap | events.Report) -> SpaceHistory | None:
        if not (process := self._live.get(event[1])):
            # The probe may tell of a process that is not being recorded yet, or any longer.
            if not isinstance(event, events.Mmap):
                return None
            process = self._process_table.begin(event.pid, event.time_ns, Cause.UNREAD)
        self._process_table.changed_spaces.add(process.space)
        return process.space

    @property
    def process_count(self) -> int:
        return self._process_table.process_count

    @property
    def total_vm_mismatches(self) -> int:
        """How many changes were noticed but not explained."""
        return self._process_table.total_vm_mismatches

    def live_pids(self) -> set[int]:
        return set(self._live)

    def is_live(self, pid: int) -> bool:
        """Whether a process has not ended. Any thread may call this."""
        return pid in self._live

    def inexact_pids(self) -> set[int]:
        """Returns the pids whose maps should be read from /proc."""
        spaces = self._process_table.inexact_spaces()
        return {
            pid
            for space in spaces
            if space.inexact_intervals.want_snapshot
            for pid in space.mm_users
        }

    def is_inexact(self, pid: int) -> bool:
        """Whether /proc would bring a map nearer to the truth, if only for the moment."""
        if not (process := self._live.get(pid)):
            return False
        intervals = process.space.inexact_intervals
        return intervals.want_snapshot or bool(intervals.shedding)

    def mm_users(self, pid: int) -> list[int]:
        """Returns the pids that use this one's address space, the longest first."""
        return self._live[pid].space.mm_users if pid in self._live else []

    def has_mapped_since_snapshot(self, pid: int) -> bool:
        return pid in self._live and self._live[pid].space.is_unchecked

    def owned_pids(self, uid: int | None = None) -> set[int]:
        """Returns the pids that this user, or any ordinary one, could ptrace when last seen."""
        owners = ((pid, process.ownership) for pid, process in self._live.items())
        return {pid for pid, known in owners if known and uid in (None, known.uid)}

    def mapping_counts(self) -> dict[int, int]:
        """Counts the mappings of the processes that have many, by pid."""
        spaces = self._process_table.large_spaces()
        return {space.mm_users[0]: space.present.mappings.count() for space in spaces}

    def name_and_owner(self, pid: int) -> tuple[str | None, tuple[int, int] | None]:
        """Gives a process's name, and the uid and gid that could ptrace it when last seen."""
        process = self._live[pid]
        known = process.ownership
        return process.fact.comm, (known.uid, known.gid) if known else None

    def is_new_command(self, pid: int, words: bytes, time_ns: int) -> bool:
        """Whether a reading of a process's command line would be kept."""
        if not (process := self._live.get(pid)):
            return bool(words)
        return self._commands.is_news(process, words, time_ns)

    def mapped_files(self) -> set[FileId]:
        return set(map(FileId.of, self._process_table.mapped_now()))

    def live_code(self, files: Container[FileId]) -> Iterator[events.Mmap]:
        """Yields the executable mappings of these files."""
        wanted = {b for b in self._process_table.mapped_now() if FileId.of(b) in files}
        for pid, process in self._live.items() if wanted else ():
            if not wanted.isdisjoint(process.space.present.backings()):
                for mapping in filter(_is_code, process.space.present.mappings):
                    if mapping.backing in wanted:
                        yield events.Mmap(mapping.reported_ns, pid, pid, mapping)

    def whole_map(self, pid: int) -> Iterable[Mapping] | None:
        """Returns a process's mappings, or None if some may be missing."""
        space = self._live[pid].space
        return None if space.inexact_intervals.open.keys() & _LACKING else space.present.mappings

    def take_code(self) -> list[events.Mmap]:
        """Hands over the executable mappings that only /proc has shown."""
        code, self._code = self._code, []
        return code

    def take_procfs_requests(self) -> ProcfsRequests:
        procfs_requests = self._process_table.procfs_requests
        self._process_table.procfs_requests = ProcfsRequests()
        procfs_requests.cgroups = self._identities.unnamed_cgroups()
        return procfs_requests

    def take_facts(self) -> Facts:
        return self._process_table.take_facts()

    def checkpoint(self) -> None:
        """Makes the next facts include all that still holds, for a reader who saw none before."""
        self._process_table.checkpoint()

    def _on_storm(self, storm: Storm) -> None:
        """Applies a storm process by process, if nothing that one does can bear on another."""
        spaces = [self._live[b.pid].space for b in storm.bursts if b.pid in self._live]
        known = self._process_table.inodes.settled
        files = (backing for burst in storm.bursts for backing in burst.backings if backing.device)
        if len(set(spaces)) < len(storm.bursts) or any(known.get(f.inode) != f for f in files):
            self.apply(storm.events())
            return
        self._process_table.changed_spaces.update(spaces)
        for burst, space in zip(storm.bursts, spaces, strict=True):
            if burst.count < _MIN_BURST or not space.on_burst(burst):
                self.apply(burst.events())

    def _on_fork(self, event: events.Fork | events.Vfork) -> None:
        time_ns, pid, tid, parent_pid, parent_tid = event
        table = self._process_table
        parent = table.find_or_begin(parent_pid, time_ns) if parent_pid else None
        name = parent.threads.get(parent_tid) if parent else None
        if pid == parent_pid and parent:
            child = parent
            child.threads.setdefault(tid, None)
            child.note_thread_change(tid)
            child.space.forget_thread(parent_tid)
            table.facts.new_threads[child.space.owner] += 1
        else:
            if holder := self._live.get(pid):
                if holder.fact.ppid == parent_pid and not holder.space.inexact_intervals.open:
                    if type(event) is events.Vfork:
                        self._on_forked(events.Forked(time_ns, parent_pid, pid, shares=True))
                    return  # reported twice
                table.end(holder, time_ns)  # its EXIT was lost
            if parent and type(event) is events.Vfork:
                (space := parent.space).forget_fork(parent_tid, time_ns)
            else:
                origin = parent.space.fork(parent_tid, time_ns) if parent else Cause.UNREAD
                space = table.number(origin, time_ns)
            child = table.begin_child(pid, parent_pid, name.comm if name else None, time_ns, space)
            table.tell(child, time_ns, Kind.FORK)
            if parent:
                self._identities.inherit(child, parent, time_ns)
            if parent and type(event) is not events.Vfork:  # whose exec follows at once
                self._commands.inherit(child, parent)
        if name:
            table.name_thread(child, tid, time_ns, name.comm)

    def _on_forked(self, event: events.Forked) -> None:
        parent, child = self._live.get(event.pid), self._live.get(event.child)
        if not parent or not child or child.fact.ppid != event.pid:
            return
        if event.shares:
            self._process_table.changed_spaces.discard(child.space)
            child.space.mm_users.remove(event.child)
            self._process_table.rebind(child, parent.space, child.mm_binding.since_ns)
            self._process_table.tell(child, child.mm_binding.since_ns, Kind.FORK)
        else:
            child.space.on_forked(event)
            self._process_table.changed_spaces.add(child.space)
        if event.is_unprobed:
            child.space.mark_inexact(Cause.UNPROBED, event.time_ns, 0)

    def _on_exit(self, event: events.Exit) -> None:
        if not (process := self._live.get(event.pid)):
            return
        # An exec that gains privileges tells of an exit, and takes a task's own events off.
        is_detached = process.space.is_about_to_load
        if is_detached and not self._machine.has_task_events:
            return
        # The leader may go first; the process lasts as long as any thread.
        process.threads.pop(event.tid, None)
        process.space.forget_thread(event.tid)
        process.note_thread_change(event.tid)
        if not process.threads:
            if process.fact.ppid is None:
                self._process_table.amend(process, ppid=event.parent_pid)
            self._process_table.end(
                process, event.time_ns, kind=Kind.LEFT if is_detached else Kind.EXIT
            )
            self._process_table.procfs_requests.exited[event.pid] = event.time_ns

    def _on_exec(self, event: events.Exec | events.ShortExec, detail: Detail = Detail.ALL) -> None:
        time_ns = event.time_ns
        cause = None if detail is Detail.NONE else Cause.LOADING
        if process := self._live.get(event.pid):
            is_unprobed = Cause.UNPROBED in process.space.inexact_intervals.open
            time_ns = self._process_table.start_afresh(process, time_ns, cause)
            if is_unprobed:
                process.space.inexact_intervals.add(Cause.UNPROBED, time_ns)
        else:
            process = self._process_table.begin(event.pid, time_ns, cause, resumes=True)
        process.space.detail = detail
        self._process_table.tell(process, time_ns, Kind.EXEC)
        # Whichever thread called exec is now the only one, and has the leader's tid.
        process.threads, process.changed_tids = {}, None
        self._process_table.name_thread(process, event.pid, time_ns, event.comm)

    def _on_short_exec(self, event: events.ShortExec) -> None:
        self._on_exec(event, Detail.CODE if event.is_sampled else Detail.NONE)
        self._short_spaces.append(self._live[event.pid].space)

    def _on_slices(self, event: events.Slices) -> None:
        spaces, self._short_spaces = self._short_spaces, []
        stamp = self._process_table.inodes.stamp
        backings = [stamp(b, event.time_ns) if b.device else b for b in event.backings]
        programs = [
            ShortProgram(space.id, space.owner, space.detail is Detail.CODE, *slice)
            for space, slice in zip(spaces, event.slices, strict=True)
        ]
        self._process_table.facts.bundles.append(Bundle(backings, programs))

    def _on_exec_done(self, event: events.ExecDone) -> None:
        if not (process := self._live.get(event.pid)):
            return
        if process.space.is_loading:
            process.space.on_exec_done(event)
            self._process_table.changed_spaces.add(process.space)
        else:  # the exec began unseen
            time_ns = self._process_table.start_afresh(process, event.time_ns, Cause.UNREAD)
            self._process_table.tell(process, time_ns, Kind.EXEC)
            process.threads, process.changed_tids = {event.pid: None}, None

    def _on_rename(self, event: events.Rename) -> None:
        process = self._process_table.find_or_begin(event.pid, event.time_ns)
        self._process_table.name_thread(process, event.tid, event.time_ns, event.comm)
        process.note_thread_change(event.tid)

    def _on_seen(self, event: events.Seen) -> None:
        if process := self._process_table.unless_departed(event.pid, event.time_ns):
            self._process_table.procfs_requests.active.add(event.pid)
            if event.stack_pointer:
                space = process.space
                space.labels.see_stack_pointer(event.stack_pointer, space.met_ns)
                self._process_table.changed_spaces.add(space)

    def _on_overflow(self, event: events.Overflow) -> None:
        self._process_table.lossy_until_ns = max(self._process_table.lossy_until_ns, event.until_ns)
        self._process_table.procfs_requests.has_lost = True
        for process in self._live.values():
            process.space.mark_inexact(Cause.LOSS, event.time_ns, event.until_ns)
            # Word of its end may be among what was lost. If not, the drain will say so again.
            process.space.inexact_intervals.end_shedding(process.fact.pid, event.until_ns)
            self._process_table.changed_spaces.add(process.space)

    def _on_budget(self, event: events.Budget) -> None:
        if process := self._live.get(event.pid):
            if event.sheds_data and event.pid not in process.space.inexact_intervals.shedding:
                self._process_table.procfs_requests.over_budget.add(event.pid)
            process.space.on_budget(event)
            self._process_table.changed_spaces.add(process.space)

    def _on_lost_interval(self, event: events.LostInterval) -> None:
        # Spaces that have ended since then are inexact too.
        self._process_table.facts.inexact_intervals.append(
            InexactInterval(EVERY_SPACE, Cause.LOSS, event.since_ns, event.time_ns)
        )
        self._on_overflow(events.Overflow(event.since_ns, event.time_ns))

    def _on_snapshot_begin(self, event: events.SnapshotBegin) -> None:
        if event.resumed and event.pid not in self._live:
            self._process_table.begin(event.pid, event.time_ns, Cause.UNREAD, resumes=True)
        if process := self._process_table.unless_departed(event.pid, event.time_ns):
            process.space.begin_snapshot(event.time_ns)
            process.changed_tids, process.read_since_ns = set(), event.time_ns

    def _on_snapshot(self, event: events.Snapshot) -> None:
        process = self._live.get(event.pid)
        if process is None or process.changed_tids is None:
            return  # an exec came in between, so there is no telling which program it shows
        changed_tids, process.changed_tids = process.changed_tids, None
        process.snapshot_ns = process.read_since_ns
        for tid in event.threads.keys() - changed_tids:
            since_ns = event.time_ns if process.threads.get(tid) else process.fact.seen_ns
            self._process_table.name_thread(process, tid, since_ns, event.threads[tid])
        if process.space.inexact_intervals.open.keys() & _LACKING:
            self._process_table.procfs_requests.snapshotted.add(event.pid)
            for tid in process.threads.keys() - event.threads.keys() - changed_tids:
                del process.threads[tid]
        if self._correct_sharing(process, event):
            return
        added = process.space.reconcile(event, self._knows_mm_users(process.space))
        self._process_table.changed_spaces.add(process.space)
        tid = next(iter(event.threads), event.pid)
        for mapping in filter(_is_code, added):
            self._code.append(events.Mmap(mapping.reported_ns, event.pid, tid, mapping))
            self._process_table.procfs_requests.snapshotted.add(event.pid)

    def _knows_mm_users(self, space: SpaceHistory) -> bool:
        """Whether its users are certain. Only a snapshot shows that one left by a lost exec."""
        mm_users = (self._live[pid] for pid in space.mm_users)
        return Cause.LOSS not in space.inexact_intervals.open or all(
            max(mm_user.mm_binding.since_ns, mm_user.snapshot_ns)
            >= space.inexact_intervals.unsure_until_ns
            for mm_user in mm_users
        )

    def _correct_sharing(self, process: LiveProcess, event: events.Snapshot) -> bool:
        """Rebinds a process if the snapshot shows other sharing. Returns whether it did.

        Sharing may date from before we watched, or have ended in an exec that was lost.
        """
        host = self._live.get(event.shares_with or 0)
        space: SpaceHistory | None = None
        if host and host.space is not process.space and self._machine.hook:
            space = host.space
        elif event.shares_with and not host:
            process.space.inexact_intervals.add(Cause.SHARED, process.mm_binding.since_ns)
        elif event.shares_with == 0 and process.space.mm_users[0] != event.pid:
            space = self._process_table.number(Cause.UNREAD, event.time_ns)
        if space:
            process.space.abandon_snapshot()
            time_ns = self._process_table.unbind(process, event.time_ns)
            self._process_table.rebind(process, space, time_ns)
        return space is not None

    def _on_identified(self, event: events.Identified) -> None:
        if not (process := self._process_table.unless_departed(event.pid, event.time_ns)):
            return
        fact = process.fact
        if fact.started_ns is None:
            started_ns = min(event.started_ns, fact.seen_ns)
            self._process_table.amend(process, ppid=event.parent_pid, started_ns=started_ns)
        if fact.comm is None:
            self._process_table.amend(process, comm=event.comm)
        self._identities.on_identified(process, event)

    def _on_observed(self, event: events.Observed) -> None:
        if process := self._live.get(event.pid):
            self._identities.on_observed(process, event)

    def _on_crashed(self, event: events.Crashed) -> None:
        """Keeps a process's first crash, with the fault that the same thread had handled."""
        process, signal = self._live.get(event.pid), event.signal
        if not process or process.has_crashed or signal.time_ns < process.mm_binding.since_ns:
            return
        if Trait.HANDLED in signal.traits:
            process.handled_fault = signal
            return
        process.has_crashed = True
        self.crash_count += 1
        for each in (process.handled_fault, signal):
            if each and each.tid == signal.tid:
                self._process_table.facts.crashes.append((process.fact.id, each))

    def _on_gone(self, event: events.Gone) -> None:
        if process := self._live.get(event.pid):
            if event.unseen_ns:
                process.space.mark_inexact(Cause.UNEXPLAINED, event.unseen_ns, event.time_ns)
            self._process_table.end(process, event.time_ns, event.exited)


def _is_code(mapping: Mapping) -> bool:
    backing = mapping.backing
    return bool(mapping.perms & EXECUTE and (backing.inode or is_anonymous(backing)))
