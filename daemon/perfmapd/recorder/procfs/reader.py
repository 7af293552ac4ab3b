"""Reads from /proc what events do not tell, and puts it into the journal among them."""

import re
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from graphlib import TopologicalSorter

from perfmapd.kernel import cgroup, proc
from perfmapd.kernel.files.inode_facts import InodeFacts
from perfmapd.model.facts import ProcfsRequests
from perfmapd.store import journal
from perfmapd.tracker.tracker import Tracker
from perfmapd.workers import heartbeat
from perfmapd.workers.pacing import Pace

_RETRY_REFUSED_SECONDS = 10.0
_NAMED = re.compile(rb"^(\S+) \S+ \S+ \S+ \S+ +(\[anon.*)$", re.MULTILINE)


class ProcfsReader:
    """Takes snapshots of maps and identities. For the tracker's thread."""

    def __init__(
        self,
        add_record: Callable[[bytes, bool], None],
        tracker: Tracker,
        has_probe: bool,
        seeks_names: bool,
        is_of_cgroup: bool,
    ) -> None:
        self.records_sent = self._cgroup_migrations = 0
        self.owes_a_rescan = False
        self._add_record, self._tracker, self._has_probe = add_record, tracker, has_probe
        self._inexact_pace = Pace(0.1, 0.03)
        self._move_pace = Pace(0.005, 0.03)
        self._rescan_pace = Pace(0.005, 0.25)
        # The probe of a cgroup does not hear of a move that is made from outside it.
        self._identity_pace = Pace(0.002, 5.0 if has_probe and not is_of_cgroup else 0.25)
        self._name_pace = Pace(0.002, 0.25) if seeks_names else None
        self._inode_facts = InodeFacts()
        self._active: set[int] = set()
        self._leaving: set[int] = set()  # said to have gone, which the tracker has yet to hear
        self._unsought: set[int] = set()  # sampled since they were last searched for names
        self._names: dict[int, int] = {}  # pid: a digest of them, if it has any
        self._refused: dict[int, float] = {}  # pid: when
        self._digests: dict[int, int] = {}  # pid: of its maps at the last snapshot

    def send(self, record: bytes, is_urgent: bool = True) -> None:
        heartbeat.beat()  # a scan of thousands of processes is long
        self.records_sent += 1
        self._add_record(record, is_urgent)

    def identify(self, pid: int) -> None:
        """Reads a process's credentials, cgroup, namespaces and command line."""
        if pid in self._leaving:
            return  # word of it would bring it back
        with suppress(ProcessLookupError, PermissionError):
            read_since_ns, who, stat = time.monotonic_ns(), proc.identity(pid), proc.stat(pid, pid)
            record = journal.identity_record(
                pid, read_since_ns, stat.parent_pid, stat.started_ns, stat.comm, who
            )
            self.send(record, is_urgent=False)
            if self._tracker.is_new_command(pid, words := proc.command_line(pid), read_since_ns):
                self.send(journal.command_record(pid, words, read_since_ns), is_urgent=False)

    def confirm_owners(self, uid: int | None = None) -> None:
        """Reads credentials again. A user sees a process only up to the latest reading."""
        for pid in self._tracker.owned_pids(uid):
            self.identify(pid)

    def gone(self, pid: int, exited: bool = True, unseen_ns: int = 0) -> None:
        if not exited:
            self._leaving.add(pid)
        self.send(journal.gone_record(pid, exited, unseen_ns))

    def report_lost_interval(self, since_ns: int) -> None:
        self.send(journal.lost_interval_record(since_ns))

    def take_snapshot(self, pid: int, resumed: bool = False) -> None:
        """Reads a process's maps. Unless its events are flowing already, there is a gap."""
        self.send(journal.snapshot_begin_record(pid, resumed))
        try:
            threads = proc.live_threads(pid)
            maps, stat = proc.maps(pid, list(threads))
        except ProcessLookupError:
            self.gone(pid)
        except PermissionError:
            self._refused[pid] = time.monotonic()
        else:
            sharing = self._sharing(pid, stat.parent_pid) if maps else None  # or a kernel thread
            is_known = self._tracker.is_live(pid) and self._tracker.whole_map(pid) is not None
            traits = self._inode_facts.read(next(iter(threads)), maps, not is_known)
            self.send(
                journal.snapshot_record(
                    pid, maps, threads, stat.heap, stat.stack_top, sharing, traits
                )
            )
            if not self._has_probe:
                self._digests[pid] = hash(maps)

    def _sharing(self, pid: int, parent_pid: int) -> int | None:
        """Gives a snapshot's `shares_with`, by trying its space's oldest user or its parent."""
        mm_users = self._tracker.mm_users(pid)
        other = mm_users[0] if mm_users and mm_users[0] != pid else parent_pid
        shares = proc.shares_space(pid, other) if other and self._has_probe else None
        if shares is None:
            return None
        return other if shares else 0

    def discover(self, pids: Iterable[int], resumed: bool = False) -> None:
        """Takes snapshots of new processes, parents first: a child may share its parent's space."""
        parents = {pid: [proc.parent_of(pid) or 0] for pid in pids}
        for pid in TopologicalSorter(parents).static_order():
            if pid in parents and proc.is_alive(pid):
                self._leaving.discard(pid)
                self.take_snapshot(pid, resumed)
                self.identify(pid)

    def inexact(self) -> set[int]:
        """Returns the pids that need a snapshot, but for those whose maps were lately refused."""
        recently = time.monotonic() - _RETRY_REFUSED_SECONDS
        self._refused = {pid: when for pid, when in self._refused.items() if when > recently}
        return self._tracker.inexact_pids() - self._refused.keys()

    def serve_requests(self, procfs_requests: ProcfsRequests) -> None:
        """Reads what the tracker has asked for, and does the periodic readings that are due."""
        self._active -= self._leaving
        self._leaving -= procfs_requests.ended
        for pid in procfs_requests.newcomers - procfs_requests.exited.keys():
            self.identify(pid)
        names = cgroup.names_by_id(procfs_requests.cgroups) if procfs_requests.cgroups else {}
        for id in procfs_requests.cgroups:
            self.send(journal.cgroup_record(id, names.get(id)))
        self._active |= procfs_requests.active
        self._active -= procfs_requests.exited.keys()
        self._identity_pace.run(self._identify_active)
        if self._name_pace:
            self._unsought |= procfs_requests.active
            self._name_pace.run(self._seek_all_names)
        if self.inexact():
            self._inexact_pace.run(self.snapshot_inexact)
        if not self._has_probe:
            self._rescan_pace.run(self._rescan_all)

    def on_cgroup_migrations(self, count: int) -> None:
        """Rereads every process's cgroup if the count has risen, since no event says who moved."""
        if count != self._cgroup_migrations and self._move_pace.run(self._identify_all):
            self._cgroup_migrations = count
        self.owes_a_rescan = count != self._cgroup_migrations

    def _identify_all(self) -> None:
        for pid in self._tracker.live_pids():
            self.identify(pid)

    def prepare_answer(self, pid: int) -> None:
        """Takes a snapshot of a process whose map a query is about to ask for, if it needs one."""
        if self._tracker.is_inexact(pid):
            for mm_user in self._tracker.mm_users(pid):
                self.take_snapshot(mm_user)
        elif not self._has_probe and self._tracker.is_live(pid):
            self._rescan(pid)
        if self._name_pace and self._tracker.is_live(pid):
            self._seek_names(pid)

    def snapshot_inexact(self, must_end: Callable[[], bool] = lambda: False) -> None:
        for pid in self.inexact():
            if must_end():
                return
            self.take_snapshot(pid)

    def _identify_active(self) -> None:
        while self._active:
            self.identify(self._active.pop())

    def _seek_all_names(self) -> None:
        self._names = {pid: d for pid, d in self._names.items() if self._tracker.is_live(pid)}
        while self._unsought:
            if self._tracker.is_live(pid := self._unsought.pop()):
                self._seek_names(pid)

    def _seek_names(self, pid: int) -> None:
        """Takes a snapshot if names of anonymous memory have changed, which makes no event."""
        with suppress(ProcessLookupError, PermissionError):
            maps, _ = proc.maps(pid, [pid])
            if b"[anon" in maps and (d := hash((*_NAMED.findall(maps),))) != self._names.get(pid):
                self._names[pid] = d
                self.take_snapshot(pid)

    def _rescan_all(self) -> None:
        live = self._tracker.live_pids()
        self._digests = {pid: digest for pid, digest in self._digests.items() if pid in live}
        for pid in live - self._refused.keys():
            self._rescan(pid)

    def _rescan(self, pid: int) -> None:
        """Takes a snapshot if the map may have changed. With no probe, only that shows an unmap."""
        if not self._tracker.has_mapped_since_snapshot(pid):
            with suppress(ProcessLookupError, PermissionError):
                if hash(proc.maps(pid, [pid])[0]) == self._digests.get(pid):
                    return
        self.take_snapshot(pid)
