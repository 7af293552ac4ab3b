"""Follows processes and threads through fork, exec, crash and exit."""

from perfmapd.model import events
from perfmapd.model.changes import Kind
from perfmapd.model.facts import (
    Bundle,
    Cause,
    ShortProgram,
)
from perfmapd.model.machine import Machine
from perfmapd.model.signals import Trait
from perfmapd.tracker.commands import Commands
from perfmapd.tracker.identities import Identities
from perfmapd.tracker.process_table import LiveProcess, ProcessTable
from perfmapd.tracker.space_history import Detail, SpaceHistory


class Lifecycle:
    """Begins and ends processes, and gives each the address space that a fork or exec leaves it."""

    def __init__(
        self, machine: Machine, table: ProcessTable, identities: Identities, commands: Commands
    ) -> None:
        self.crash_count = 0
        self._machine, self._table, self._live = machine, table, table.live
        self._identities, self._commands = identities, commands
        self._short_spaces: list[SpaceHistory] = []  # whose slices have yet to come

    def on_fork(self, event: events.Fork | events.Vfork) -> None:
        time_ns, pid, tid, parent_pid, parent_tid = event
        parent = self._table.find_or_begin(parent_pid, time_ns) if parent_pid else None
        name = parent.threads.get(parent_tid) if parent else None
        if pid == parent_pid and parent:  # a new thread
            process = parent
            process.threads.setdefault(tid, None)
            process.note_thread_change(tid)
            process.space.forget_thread(parent_tid)
            self._table.facts.new_threads[process.space.owner] += 1
        else:
            if holder := self._live.get(pid):
                if holder.fact.ppid == parent_pid and not holder.space.inexact_intervals.open:
                    if type(event) is events.Vfork:
                        self.on_forked(events.Forked(time_ns, parent_pid, pid, shares=True))
                    return  # reported twice
                self._table.end(holder, time_ns)  # its EXIT was lost
            process = self._begin_child(event, parent, name.comm if name else None)
        if name:
            self._table.name_thread(process, tid, time_ns, name.comm)

    def _begin_child(
        self, event: events.Fork, parent: LiveProcess | None, comm: str | None
    ) -> LiveProcess:
        time_ns, pid, _, parent_pid, parent_tid = event
        table, is_vfork = self._table, type(event) is events.Vfork
        if parent and is_vfork:
            (space := parent.space).forget_fork(parent_tid, time_ns)
        else:
            origin = parent.space.fork(parent_tid, time_ns) if parent else Cause.UNREAD
            space = table.register_space(origin, time_ns)
        child = table.begin_child(pid, parent_pid, comm, time_ns, space)
        table.log_change(child, time_ns, Kind.FORK)
        if parent:
            self._identities.inherit(child, parent, time_ns)
            if not is_vfork:  # whose exec follows at once
                self._commands.inherit(child, parent)
        return child

    def on_forked(self, event: events.Forked) -> None:
        parent, child = self._live.get(event.pid), self._live.get(event.child)
        if not parent or not child or child.fact.ppid != event.pid:
            return
        if event.shares:
            self._table.changed_spaces.discard(child.space)
            child.space.mm_users.remove(event.child)
            self._table.rebind(child, parent.space, child.mm_binding.since_ns)
            self._table.log_change(child, child.mm_binding.since_ns, Kind.FORK)
        else:
            child.space.on_forked(event)
            self._table.changed_spaces.add(child.space)
        if event.is_unprobed:
            child.space.mark_inexact(Cause.UNPROBED, event.time_ns, 0)

    def on_exit(self, event: events.Exit) -> None:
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
                self._table.amend(process, ppid=event.parent_pid)
            self._table.end(process, event.time_ns, kind=Kind.LEFT if is_detached else Kind.EXIT)
            self._table.procfs_requests.exited[event.pid] = event.time_ns

    def on_exec(self, event: events.Exec | events.ShortExec, detail: Detail = Detail.ALL) -> None:
        time_ns = event.time_ns
        cause = None if detail is Detail.NONE else Cause.LOADING
        if process := self._live.get(event.pid):
            is_unprobed = Cause.UNPROBED in process.space.inexact_intervals.open
            time_ns = self._table.start_afresh(process, time_ns, cause)
            if is_unprobed:
                process.space.inexact_intervals.add(Cause.UNPROBED, time_ns)
        else:
            process = self._table.begin(event.pid, time_ns, cause, resumes=True)
        process.space.detail = detail
        self._table.log_change(process, time_ns, Kind.EXEC)
        # Whichever thread called exec is now the only one, and has the leader's tid.
        process.threads, process.changed_tids = {}, None
        self._table.name_thread(process, event.pid, time_ns, event.comm)

    def on_short_exec(self, event: events.ShortExec) -> None:
        self.on_exec(event, Detail.CODE if event.is_sampled else Detail.NONE)
        self._short_spaces.append(self._live[event.pid].space)

    def on_slices(self, event: events.Slices) -> None:
        spaces, self._short_spaces = self._short_spaces, []
        stamp = self._table.inodes.stamp
        backings = [stamp(b, event.time_ns) if b.device else b for b in event.backings]
        programs = [
            ShortProgram(space.id, space.owner, space.detail is Detail.CODE, *slice)
            for space, slice in zip(spaces, event.slices, strict=True)
        ]
        self._table.facts.bundles.append(Bundle(backings, programs))

    def on_exec_done(self, event: events.ExecDone) -> None:
        if not (process := self._live.get(event.pid)):
            return
        if process.space.is_loading:
            process.space.on_exec_done(event)
            self._table.changed_spaces.add(process.space)
        else:  # the exec began unseen
            time_ns = self._table.start_afresh(process, event.time_ns, Cause.UNREAD)
            self._table.log_change(process, time_ns, Kind.EXEC)
            process.threads, process.changed_tids = {event.pid: None}, None

    def on_rename(self, event: events.Rename) -> None:
        process = self._table.find_or_begin(event.pid, event.time_ns)
        self._table.name_thread(process, event.tid, event.time_ns, event.comm)
        process.note_thread_change(event.tid)

    def on_crashed(self, event: events.Crashed) -> None:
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
                self._table.facts.crashes.append((process.fact.id, each))

    def on_gone(self, event: events.Gone) -> None:
        if process := self._live.get(event.pid):
            if event.unseen_ns:
                process.space.mark_inexact(Cause.UNEXPLAINED, event.unseen_ns, event.time_ns)
            self._table.end(process, event.time_ns, event.exited)
