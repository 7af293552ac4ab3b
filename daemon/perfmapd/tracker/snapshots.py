"""Corrects a process from a snapshot of /proc: its threads, who shares its space, and its map."""

from perfmapd.model import events
from perfmapd.model.facts import (
    Cause,
)
from perfmapd.model.machine import Machine
from perfmapd.model.mapping import EXECUTE, Mapping, is_anonymous
from perfmapd.tracker.process_table import LiveProcess, ProcessTable
from perfmapd.tracker.space_history import SpaceHistory


class Snapshots:
    """Applies the two records of each snapshot: one from before /proc was read, and one after."""

    def __init__(self, machine: Machine, table: ProcessTable) -> None:
        self._machine, self._table, self._live = machine, table, table.live
        self._code: list[events.Mmap] = []

    def take_code(self) -> list[events.Mmap]:
        """Hands over the executable mappings that only /proc has shown."""
        code, self._code = self._code, []
        return code

    def on_snapshot_begin(self, event: events.SnapshotBegin) -> None:
        if event.resumed and event.pid not in self._live:
            self._table.begin(event.pid, event.time_ns, Cause.UNREAD, resumes=True)
        if process := self._table.find_unless_departed(event.pid, event.time_ns):
            process.space.begin_snapshot(event.time_ns)
            process.changed_tids, process.read_since_ns = set(), event.time_ns

    def on_snapshot(self, event: events.Snapshot) -> None:
        process = self._live.get(event.pid)
        if process is None or process.changed_tids is None:
            return  # an exec came in between, so there is no telling which program it shows
        changed_tids, process.changed_tids = process.changed_tids, None
        process.snapshot_ns = process.read_since_ns
        for tid in event.threads.keys() - changed_tids:
            since_ns = event.time_ns if process.threads.get(tid) else process.fact.seen_ns
            self._table.name_thread(process, tid, since_ns, event.threads[tid])
        if process.space.inexact_intervals.may_lack_mappings:
            self._table.procfs_requests.snapshotted.add(event.pid)
            for tid in process.threads.keys() - event.threads.keys() - changed_tids:
                del process.threads[tid]
        if self._correct_sharing(process, event):
            return
        added = process.space.reconcile(event, self._knows_mm_users(process.space))
        self._table.changed_spaces.add(process.space)
        tid = next(iter(event.threads), event.pid)
        for mapping in filter(is_code, added):
            self._code.append(events.Mmap(mapping.reported_ns, event.pid, tid, mapping))
            self._table.procfs_requests.snapshotted.add(event.pid)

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
            space = self._table.register_space(Cause.UNREAD, event.time_ns)
        if space:
            process.space.abandon_snapshot()
            time_ns = self._table.unbind(process, event.time_ns)
            self._table.rebind(process, space, time_ns)
        return space is not None


def is_code(mapping: Mapping) -> bool:
    """Says whether a mapping is executable, and is not the kernel's own, as the vDSO is."""
    backing = mapping.backing
    return bool(mapping.perms & EXECUTE and (backing.inode or is_anonymous(backing)))
