"""What is recorded: the machine, a cgroup, processes, or a command."""

import os
import shlex
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import structlog

from perfmapd.config import Config
from perfmapd.errors import PerfmapdError
from perfmapd.kernel import proc, system
from perfmapd.kernel.cgroup import Cgroup
from perfmapd.kernel.launch import Launch
from perfmapd.kernel.perf.plan import Plan
from perfmapd.kernel.perf.sampler import Sampler
from perfmapd.kernel.probe import Probe
from perfmapd.model.facts import ProcfsRequests
from perfmapd.recorder.procfs.reader import ProcfsReader
from perfmapd.recorder.targets.attachment import Attachment
from perfmapd.store.summary import TargetKind
from perfmapd.workers.pacing import Pace
from perfmapd.workers.polling import readable

_EMPTY_CGROUP_SECONDS = 5.0

log = structlog.get_logger()


class Tools(NamedTuple):
    """What a target is attached with."""

    sampler: Sampler
    probe: Probe | None
    procfs: ProcfsReader


class Target:
    """The whole machine, and the base of the narrower targets."""

    kind = TargetKind.MACHINE
    description = "the whole machine"
    cgroup: Cgroup | None = None
    launch: Launch | None = None
    has_task_events = False

    def __init__(self) -> None:
        self.wake_fds: list[int] = []  # readable when `is_over` may have changed
        self.detachments = 0
        self._needs_rescan = False
        self._recovery_pace = Pace(0.05, 0.1)

    @property
    def cgroup_fd(self) -> int | None:
        return self.cgroup.fd if self.cgroup else None

    def attach(self, tools: Tools) -> None:
        """Opens map events and then takes snapshots, so that no change falls between."""
        tools.sampler.attach_cpus(self.cgroup_fd)
        tools.procfs.discover(self._present(set()))

    def begin(self, tools: Tools) -> None:
        tools.sampler.enable()

    def attach_again(self, tools: Tools, live: set[int]) -> None:
        """Opens the events again, after they have all been closed."""
        tools.sampler.attach_cpus(self.cgroup_fd)

    def release(self, tools: Tools) -> None:
        """Lets go of a target that has been waiting for the recording to begin."""

    def _present(self, live: set[int]) -> set[int]:
        return set(proc.all_pids())

    def tend(self, tools: Tools, live: set[int], procfs_requests: ProcfsRequests) -> None:
        """Keeps up with who belongs to the target. It is called often, with the live pids."""
        self._needs_rescan |= procfs_requests.has_lost
        if self._needs_rescan:
            self._recovery_pace.run(lambda: self.rescan(tools, live))

    def rescan(self, tools: Tools, live: set[int]) -> None:
        """After a loss, scans /proc for processes whose fork was missed."""
        if self._needs_rescan:
            tools.procfs.discover(self._present(live) - live)
            self._needs_rescan = False

    @property
    def needs_polling(self) -> bool:
        """Whether `tend` or `is_over` should be called soon, though nothing else happens."""
        return self._needs_rescan

    def is_over(self) -> bool:
        return False


class CgroupTarget(Target):
    """A cgroup and all below it. The run ends when it is removed, or stays empty."""

    kind = TargetKind.CGROUP
    cgroup: Cgroup

    def __init__(self, cgroup: Cgroup) -> None:
        super().__init__()
        self.cgroup, self.description = cgroup, f"the cgroup {cgroup.name}"
        self._pace = Pace(0.002, 0.2)
        self._end: float | None = None
        self._rescan_ns = time.monotonic_ns()

    def _present(self, live: set[int]) -> set[int]:
        pids = self.cgroup.pids()
        if pids is None:
            self._end = 0.0
        elif pids:
            self._end = time.monotonic() + _EMPTY_CGROUP_SECONDS  # time enough for a restart
        self._is_empty = not pids
        return pids or set()

    def tend(self, tools: Tools, live: set[int], procfs_requests: ProcfsRequests) -> None:
        has_taken = self._pace.run(lambda: self.rescan(tools, live))
        self._needs_rescan = not (has_taken and tools.probe and tools.probe.has_wakeup_event)

    def rescan(self, tools: Tools, live: set[int]) -> None:
        """Finds who has joined or left. A cgroup-migration event says only that someone moved."""
        last_ns, self._rescan_ns = self._rescan_ns, time.monotonic_ns()
        present = self._present(live)
        tools.procfs.discover(present - live)
        for pid in live - present:
            is_alive = proc.is_alive(pid)
            tools.procfs.gone(pid, exited=not is_alive, unseen_ns=last_ns if is_alive else 0)

    @property
    def needs_polling(self) -> bool:
        return self._needs_rescan or (self._is_empty and self._end is not None)

    def is_over(self) -> bool:
        return self._is_empty and self._end is not None and time.monotonic() >= self._end


def _roots(pids: set[int]) -> list[int]:
    return [pid for pid in pids if proc.parent_of(pid) not in pids]


class _TaskTarget(Target):
    """Events on each thread, inherited by all that it starts."""

    has_task_events = True

    def is_over(self) -> bool:
        for fd in readable(self.wake_fds):
            self.wake_fds.remove(fd)
        return not self.wake_fds

    def attach_again(self, tools: Tools, live: set[int]) -> None:
        self._attach_trees(tools, _roots(live), {os.getpid()} - live, needs_roots=False)
        self._attach_filtered(tools)

    def _attach_filtered(self, tools: Tools) -> None:
        if tools.probe:
            tools.sampler.attach_filtered()

    def _present(self, live: set[int]) -> set[int]:
        return {pid for root in _roots(live) for pid in proc.descendants(root)} - {os.getpid()}

    def _attach_trees(
        self, tools: Tools, roots: list[int], leave_out: set[int], needs_roots: bool = True
    ) -> list[int]:
        attachment = Attachment(tools.sampler, tools.probe, roots, leave_out, needs_roots)
        if not attachment.complete():
            self.detachments += 1
            log.warning("threads start too fast to attach to them all. --cgroup would miss none")
        return attachment.pids()

    def tend(self, tools: Tools, live: set[int], procfs_requests: ProcfsRequests) -> None:
        super().tend(tools, live, procfs_requests)
        # An exec that gains privileges takes the events off, and reports that as an exit.
        for pid, time_ns in procfs_requests.exited.items():
            if pid in live:
                continue
            is_hidden = proc.is_hidden(pid)
            if is_hidden or proc.is_alive(pid, started_before_ns=time_ns):
                self.detachments += 1
                tools.sampler.close_finished()
                if is_hidden or not self._resume(tools, pid, live):
                    log.warning(f"pid {pid} has gained privileges, and is no longer recorded")

    def _resume(self, tools: Tools, pid: int, live: set[int]) -> bool:
        """Attaches again to a process that has lost its events. Returns False if it may not."""
        try:
            tools.procfs.discover(self._attach_trees(tools, [pid], live), resumed=True)
        except (PerfmapdError, OSError):
            return False
        return True


class PidTarget(_TaskTarget):
    """Running processes and their descendants."""

    kind = TargetKind.PIDS

    def __init__(self, pids: Iterable[int]) -> None:
        super().__init__()
        self._pids = list(dict.fromkeys(map(self._hold, pids)))
        self.description = "pid " + ", ".join(map(str, self._pids))

    def _hold(self, tid: int) -> int:
        """Returns the pid of a thread's process, and watches for its exit."""
        if proc.is_hidden(tid):
            raise PerfmapdError(
                f"cannot sample pid {tid}: /proc hides it from you, by the mount option hidepid.\n"
                "Run with sudo."
            )
        with suppress(ProcessLookupError):
            pid = proc.leader_of(tid)
            self.wake_fds.append(os.pidfd_open(pid))
            if proc.is_alive(pid):
                return pid
        raise PerfmapdError(
            f"there is no running process with pid {tid}.\nFind it with `pgrep NAME`."
        )

    def attach(self, tools: Tools) -> None:
        tools.procfs.discover(
            self._attach_trees(tools, self._pids, {os.getpid()} - set(self._pids))
        )
        self._attach_filtered(tools)


class CommandTarget(_TaskTarget):
    """A command that the recorder starts, and its descendants."""

    kind = TargetKind.COMMAND
    launch: Launch

    def __init__(self, config: Config, mask: Iterable[int]) -> None:
        super().__init__()
        self.launch = Launch(config.command, config.user, mask)
        self.wake_fds.append(self.launch.fd)
        words = (os.fsencode(word).decode(errors="backslashreplace") for word in config.command)
        self.description = f"the command {shlex.join(words)}"

    def attach(self, tools: Tools) -> None:
        if tools.probe:
            tools.probe.follow(self.launch.pid, from_exec=True)
        tools.sampler.attach_at_exec(self.launch.pid)
        self._attach_filtered(tools)

    def begin(self, tools: Tools) -> None:
        """Does nothing: the events have `enable_on_exec`."""

    def release(self, tools: Tools) -> None:
        # Told any sooner, the tracker would have this copy of the recorder read and captured.
        tools.procfs.identify(self.launch.pid)
        tools.sampler.drain.expect_launch()
        self.launch.release()


def choose_target(config: Config, plan: Plan, mask: Iterable[int]) -> Target:
    if config.command:
        return CommandTarget(config, mask)
    if config.pid:
        return PidTarget(config.pid)
    target = CgroupTarget(Cgroup(config.cgroup)) if config.cgroup else Target()
    if not plan.may_sample_cpus():
        raise PerfmapdError(
            f"cannot sample {target.description}: that needs privileges, unlike "
            f"`perfmapd -- COMMAND`.\n{system.AS_ROOT}"
        )
    return target
