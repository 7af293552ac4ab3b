"""Routes each event to the part that handles it, and answers the recorder's questions."""

from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any

from perfmapd.model import events
from perfmapd.model.bursts import Storm
from perfmapd.model.facts import (
    EVERY_SPACE,
    Cause,
    Facts,
    InexactInterval,
    ProcfsRequests,
)
from perfmapd.model.file_id import FileId
from perfmapd.model.inodes import Inodes
from perfmapd.model.machine import Machine
from perfmapd.model.mapping import Mapping
from perfmapd.tracker.commands import Commands
from perfmapd.tracker.identities import Identities
from perfmapd.tracker.lifecycle import Lifecycle
from perfmapd.tracker.process_table import ProcessTable
from perfmapd.tracker.snapshots import Snapshots, is_code
from perfmapd.tracker.space_history import SpaceHistory

_MIN_BURST = 16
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
        self._table = ProcessTable(machine, inodes)
        self._live = self._table.live
        self._identities = Identities(self._table)
        self._commands = Commands(self._table)
        self._snapshots = Snapshots(machine, self._table)
        lifecycle = Lifecycle(machine, self._table, self._identities, self._commands)
        self._lifecycle = lifecycle
        self._handlers: dict[type, Callable[[Any], None]] = {
            Storm: self._on_storm,
            events.Forked: lifecycle.on_forked,
            events.ExecDone: lifecycle.on_exec_done,
            events.Fork: lifecycle.on_fork,
            events.Vfork: lifecycle.on_fork,
            events.Exit: lifecycle.on_exit,
            events.Exec: lifecycle.on_exec,
            events.ShortExec: lifecycle.on_short_exec,
            events.Slices: lifecycle.on_slices,
            events.Rename: lifecycle.on_rename,
            events.Seen: self._on_seen,
            events.Overflow: self._on_overflow,
            events.Budget: self._on_budget,
            events.SnapshotBegin: self._snapshots.on_snapshot_begin,
            events.Snapshot: self._snapshots.on_snapshot,
            events.Identified: self._on_identified,
            events.Observed: self._on_observed,
            events.Command: self._commands.on_command,
            events.Crashed: lifecycle.on_crashed,
            events.CgroupNamed: self._identities.on_cgroup_named,
            events.ClockSync: lambda event: self._table.facts.clock_syncs.append(event),
            events.Function: lambda event: self._table.facts.functions.append(event),
            events.Gone: lifecycle.on_gone,
            events.LostInterval: self._on_lost_interval,
            events.PfnsRead: lambda event: self._table.facts.pfn_readings.append(event),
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
            process = self._table.begin(event.pid, event.time_ns, Cause.UNREAD)
        self._table.changed_spaces.add(process.space)
        return process.space

    @property
    def process_count(self) -> int:
        return self._table.process_count

    @property
    def total_vm_mismatches(self) -> int:
        """How many changes were noticed but not explained."""
        return self._table.total_vm_mismatches

    @property
    def crash_count(self) -> int:
        return self._lifecycle.crash_count

    def live_pids(self) -> set[int]:
        return set(self._live)

    def is_live(self, pid: int) -> bool:
        """Whether a process has not ended. Any thread may call this."""
        return pid in self._live

    def inexact_pids(self) -> set[int]:
        """Returns the pids whose maps should be read from /proc."""
        spaces = self._table.inexact_spaces()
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
        spaces = self._table.large_spaces()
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
        return set(map(FileId.of, self._table.mapped_now()))

    def live_code(self, files: Container[FileId]) -> Iterator[events.Mmap]:
        """Yields the executable mappings of these files."""
        wanted = {b for b in self._table.mapped_now() if FileId.of(b) in files}
        if not wanted:
            return
        for pid, process in self._live.items():
            if not wanted.isdisjoint(process.space.present.backings()):
                for mapping in filter(is_code, process.space.present.mappings):
                    if mapping.backing in wanted:
                        yield events.Mmap(mapping.reported_ns, pid, pid, mapping)

    def whole_map(self, pid: int) -> Iterable[Mapping] | None:
        """Returns a process's mappings, or None if some may be missing."""
        space = self._live[pid].space
        return None if space.inexact_intervals.may_lack_mappings else space.present.mappings

    def take_code(self) -> list[events.Mmap]:
        """Hands over the executable mappings that only /proc has shown."""
        return self._snapshots.take_code()

    def take_procfs_requests(self) -> ProcfsRequests:
        procfs_requests = self._table.procfs_requests
        self._table.procfs_requests = ProcfsRequests()
        procfs_requests.cgroups = self._identities.unnamed_cgroups()
        return procfs_requests

    def take_facts(self) -> Facts:
        return self._table.take_facts()

    def checkpoint(self) -> None:
        """Makes the next facts include all that still holds, for a reader who saw none before."""
        self._table.checkpoint()

    def _on_storm(self, storm: Storm) -> None:
        """Applies a storm process by process, if nothing that one does can bear on another."""
        spaces = [self._live[b.pid].space for b in storm.bursts if b.pid in self._live]
        known = self._table.inodes.settled
        files = (backing for burst in storm.bursts for backing in burst.backings if backing.device)
        if len(set(spaces)) < len(storm.bursts) or any(known.get(f.inode) != f for f in files):
            self.apply(storm.events())
            return
        self._table.changed_spaces.update(spaces)
        for burst, space in zip(storm.bursts, spaces, strict=True):
            if burst.count < _MIN_BURST or not space.on_burst(burst):
                self.apply(burst.events())

    def _on_seen(self, event: events.Seen) -> None:
        if process := self._table.find_unless_departed(event.pid, event.time_ns):
            self._table.procfs_requests.active.add(event.pid)
            if event.stack_pointer:
                space = process.space
                space.labels.see_stack_pointer(event.stack_pointer, space.met_ns)
                self._table.changed_spaces.add(space)

    def _on_overflow(self, event: events.Overflow) -> None:
        self._table.lossy_until_ns = max(self._table.lossy_until_ns, event.until_ns)
        self._table.procfs_requests.has_lost = True
        for process in self._live.values():
            process.space.mark_inexact(Cause.LOSS, event.time_ns, event.until_ns)
            # Word of its end may be among what was lost. If not, the drain will say so again.
            process.space.inexact_intervals.end_shedding(process.fact.pid, event.until_ns)
            self._table.changed_spaces.add(process.space)

    def _on_budget(self, event: events.Budget) -> None:
        if process := self._live.get(event.pid):
            if event.sheds_data and event.pid not in process.space.inexact_intervals.shedding:
                self._table.procfs_requests.over_budget.add(event.pid)
            process.space.on_budget(event)
            self._table.changed_spaces.add(process.space)

    def _on_lost_interval(self, event: events.LostInterval) -> None:
        # Spaces that have ended since then are inexact too.
        self._table.facts.inexact_intervals.append(
            InexactInterval(EVERY_SPACE, Cause.LOSS, event.since_ns, event.time_ns)
        )
        self._on_overflow(events.Overflow(event.since_ns, event.time_ns))

    def _on_identified(self, event: events.Identified) -> None:
        if not (process := self._table.find_unless_departed(event.pid, event.time_ns)):
            return
        fact = process.fact
        if fact.started_ns is None:
            started_ns = min(event.started_ns, fact.seen_ns)
            self._table.amend(process, ppid=event.parent_pid, started_ns=started_ns)
        if fact.comm is None:
            self._table.amend(process, comm=event.comm)
        self._identities.on_identified(process, event)

    def _on_observed(self, event: events.Observed) -> None:
        if process := self._live.get(event.pid):
            self._identities.on_observed(process, event)
