"""The two ways to follow waits. Each can store those that go on, of which no event tells."""

import os
import re
import time
from contextlib import ExitStack, suppress
from itertools import groupby
from operator import attrgetter
from typing import Protocol

from perfmapd.kernel import proc
from perfmapd.kernel.perf.plan import Plan
from perfmapd.kernel.probe import BpfProgram
from perfmapd.kernel.process_memory import ProcessMemory
from perfmapd.model.mapping import FOREVER
from perfmapd.model.units import DISK, RUNNABLE, SLEEPING, STATES
from perfmapd.native import syscalls, waits
from perfmapd.native.drain import Drain
from perfmapd.native.unwinder import CodeReader
from perfmapd.native.waits import Resting, Scheduler, Settings, StackReader
from perfmapd.runtimes.java.reader import JavaReader
from perfmapd.runtimes.python.reader import PythonReader
from perfmapd.times import SECOND
from perfmapd.workers import heartbeat

_MIN_STACKS, _MAX_STACKS = 200, 5000  # a second
_UNWINDING_SECONDS = 0.02
_LOCKS = b"__mutex_lock", b"rwsem_down_read_slowpath", b"rwsem_down_write_slowpath"
_STATES = {"D": DISK, "R": RUNNABLE}


def _price_ns(plan: Plan) -> int:
    """Prices a wait's stack, to allow about as many as the CPUs would have samples if busy."""
    rate = (plan.frequency or 0) * len(plan.cpus)
    return SECOND // min(max(rate, _MIN_STACKS), _MAX_STACKS)


def find_scheduler(kallsyms: bytes) -> Scheduler:
    """Finds the scheduler's code. What is hidden or missing is 0."""

    def address_and_next(name: bytes) -> tuple[int, int]:
        end = kallsyms.find(b" %s\n" % name)
        if end < 0:  # a compiler may add to a name
            end = kallsyms.find(b" %s." % name)
        start = kallsyms.rfind(b"\n", 0, end) + 1
        lines = kallsyms[start : start + 4096] if end > 0 else b""
        found = [int(text, 16) for text in re.findall(rb"^([0-9a-f]+) ", lines, re.MULTILINE)]
        own = found[0] if found else 0
        return own, next((address for address in found if address > own), own)

    start, end = (address_and_next(b"__sched_text_" + edge)[0] for edge in (b"start", b"end"))
    locks = tuple(map(address_and_next, _LOCKS))
    return Scheduler(start, end, *address_and_next(b"try_to_wake_up"), locks)


class Scanner(Protocol):
    """Follows waits. `lost` is for any thread, and the rest for one at a time."""

    source: str

    def begin(self, pids: set[int]) -> None:
        """Starts, and takes in these processes' threads that are waiting already."""

    def scan(self, shortest_ns: int) -> None:
        """Stores every wait that has lasted so long, up to now."""

    def end(self) -> None: ...

    def lost(self) -> int: ...


class BpfScanner:
    """Has the BPF program list the waiting threads, and reads their stacks from outside."""

    source = "bpf"

    def __init__(
        self,
        program: BpfProgram,
        drain: Drain,
        plan: Plan,
        scheduler: Scheduler,
        cgroup_fd: int | None,
        python: PythonReader | None,
        java: JavaReader,
    ) -> None:
        self._fds, self._drain, self._python, self._java = program.fds, drain, python, java
        self._code = CodeReader(drain)
        self._stack_bytes = plan.probe_stack_size or 0
        cgroup_id = 0 if cgroup_fd is None else os.fstat(cgroup_fd).st_ino
        self._settings = Settings(_price_ns(plan), cgroup_id=cgroup_id, own_pid=os.getpid())
        waits.take_waits(drain, scheduler)

    def begin(self, pids: set[int]) -> None:
        self.scan(FOREVER)

    def scan(self, shortest_ns: int) -> None:
        settings = self._settings._replace(since_ns=time.monotonic_ns(), shortest_ns=shortest_ns)
        settings.store(self._fds["wait_settings"])
        reader = StackReader(self._drain, self._fds["places"])
        for batch in waits.resting_threads(self._fds["hook:scanning"]):
            self._drain.glance()
            for pid, threads in groupby(batch, attrgetter("pid")):
                self._read(reader, pid, list(threads))
                heartbeat.beat()

    def _read(self, reader: StackReader, pid: int, threads: list[Resting]) -> None:
        with ExitStack() as opened:
            descriptors = -1, -1
            with suppress(OSError):  # then its stacks end at their first frame in user space
                descriptors = opened.enter_context(ProcessMemory(pid, threads[0].tid)).descriptors
            python = self._python.interpreter_in(self._code.code_of(pid)) if self._python else None
            factor = self._java.depth_factor(pid)
            reader.enter(*descriptors, factor * self._stack_bytes, python)
            for thread in threads:
                # Where the unwinder has no room for more, it cuts the stacks that it holds.
                if reader.add(thread) > waits.MAX_WAITING_BYTES // 2:
                    heartbeat.sleep(_UNWINDING_SECONDS)

    def end(self) -> None:
        os.close(self._fds.pop("hook:resumed"))
        Settings().store(self._fds["wait_settings"])

    def lost(self) -> int:
        return syscalls.bpf_get(self._fds["lost_waits"], 0)


class SwitchScanner:
    """Follows waits by context switches. /proc tells of the threads that have yet to switch."""

    source = "switches"

    def __init__(self, drain: Drain, plan: Plan, scheduler: Scheduler) -> None:
        self._drain = drain
        waits.take_waits(drain, scheduler, _price_ns(plan))

    def begin(self, pids: set[int]) -> None:
        for pid in pids:
            for tid in proc.thread_ids(pid):
                self._assume_wait(pid, tid)

    def _assume_wait(self, pid: int, tid: int) -> None:
        since_ns = time.monotonic_ns()
        with suppress(ProcessLookupError):
            found = proc.stat(pid, tid)
            state = _STATES.get(found.state, SLEEPING)
            if state != RUNNABLE and not found.is_exiting:
                waits.assume_wait(self._drain, pid, tid, STATES.index(state), since_ns)

    def scan(self, shortest_ns: int) -> None:
        waits.store_waits(self._drain, shortest_ns)

    def end(self) -> None:
        """Does nothing: the events end with the rest."""

    def lost(self) -> int:
        return 0
