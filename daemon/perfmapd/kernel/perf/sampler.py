"""Owns the perf events that write to the rings."""

import os
import select
import threading
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from perfmapd.kernel.perf import pmu
from perfmapd.kernel.perf.multiplexing import CounterGroup, CounterMeter
from perfmapd.kernel.perf.plan import Plan
from perfmapd.kernel.perf.rings import Rings
from perfmapd.kernel.perf.trial import EventSource
from perfmapd.native import records, syscalls
from perfmapd.native.drain import NO_ROUND, Drain, Ring
from perfmapd.native.syscalls import Attributes, Field, Role
from perfmapd.times import SECOND

_MIN_PROBE_STACKS = 4  # that their ring holds
_LARGEST_AT_EACH_SWITCH = 16 << 10
# Any other role goes with the map events.
_RINGS = {
    Role.MAPS: Ring.MAP_EVENTS,
    Role.SAMPLES: Ring.SAMPLES,
    Role.MESSAGES: Ring.SAMPLES,
    Role.STACKS: Ring.STACKS,
    Role.SWITCHES: Ring.STACKS,
}


class SampleProgram(NamedTuple):
    """The BPF program that runs at samples."""

    fd: int
    reads_runtimes: bool  # or else it only chooses among the samples of CPU-wide events


class _Scope(NamedTuple):
    """Whom some events are opened on."""

    pid: int  # a thread, a cgroup's descriptor, or -1 for everyone
    is_cgroup: bool = False
    round: int = NO_ROUND  # of attaching
    on_exec: bool = False

    @property
    def is_thread(self) -> bool:
        return self.pid > 0 and not self.is_cgroup

    def applied_to(self, attributes: Attributes, is_fallback_event: bool = False) -> Attributes:
        """Fits an event to this scope. It starts disabled, having as yet no ring to write to."""
        starts = self.on_exec and not is_fallback_event
        return replace(attributes, inherit=self.is_thread, disabled=True, enable_on_exec=starts)


class Sampler:
    """Opens, enables and closes a plan's perf events.

    Where copies of stacks could fill a ring, each such event has a fallback event that makes none.
    `pause` and `use_fallback_events` may be called from any thread.
    """

    def __init__(
        self, plan: Plan, drain: Drain, ring_size: int | None, program: SampleProgram | None = None
    ) -> None:
        self.plan = plan
        self._program = program
        self.drain = drain
        self._lock = threading.Lock()
        self._events: dict[int, Role] = {}
        self._lost_by_closed: Counter[Role] = Counter()
        self._is_enabled = self._uses_fallback_events = False
        self._alternates: dict[int, bool] = {}  # by descriptor: whether it is the fallback event
        self._meter = CounterMeter(drain.scale_event)
        self.rings = Rings(plan, drain, ring_size)
        room = self.rings.sizes[Ring.SAMPLES]
        self.stacks = plan.stacks and plan.stacks.fitted_to(room)
        self.has_fallback_events = bool(self.stacks and self.stacks.may_overflow(room))

    def start_over(self, plan: Plan) -> None:
        """Closes every event, and has rings ready for the plan's CPUs."""
        with self._lock:
            self._measure_unsampled(False)
            for fd in list(self._events):
                self._close(fd)
        self.drain.forget_events()
        self.plan = plan
        self._measure_unsampled(self._is_enabled)
        self.rings.cover_new_cpus(plan)

    @property
    def descriptors_per_thread(self) -> int:
        own = [source for source in self.plan.sources if not source.is_filtered]
        return len(self.plan.cpus) * (1 + self.plan.follows_switches) + sum(
            len(source.cpus) * (len(self._forms(source)) + bool(source.leader)) for source in own
        )

    def _runs_program(self, source: EventSource) -> bool:
        # Data samples that come too fast to unwind come too fast to read an interpreter for.
        has_time = source.is_unwound or not source.attributes.fields & Field.DATA
        program = self._program
        return program is not None and (source.is_filtered or (program.reads_runtimes and has_time))

    def _forms(self, source: EventSource) -> list[Attributes]:
        """Returns the event's attributes, and then its fallback event's if it has one."""
        plain = source.attributes
        if self._runs_program(source):
            plain = replace(plain, fields=plain.fields | Field.PROGRAM)
        if not self.plan.checks_stacks:
            return [plain]
        fallback = replace(plain, fields=plain.fields | Field.FALLBACK)
        if not (self.stacks and source.is_unwound):
            return [fallback]
        copying = self.stacks.applied_to(plain)
        return [copying, fallback] if self.has_fallback_events else [copying]

    def _open(
        self, attributes: Attributes, pid: int, cpu: int, is_cgroup: bool, leader_fd: int = -1
    ) -> int:
        fd = syscalls.open_event(attributes, pid, cpu, is_cgroup, leader_fd)
        role = attributes.role if attributes.role in _RINGS else Role.MAPS
        with self._lock:
            self._events[fd] = role
        if role in (Role.MESSAGES, Role.STACKS, Role.SWITCHES):
            fields = Field.MESSAGES if role is Role.MESSAGES else attributes.fields
            self.drain.add_event(syscalls.event_id(fd), 0, 0, fields, NO_ROUND)
        syscalls.redirect_event(fd, self.rings.fd(_RINGS[role], cpu))
        return fd

    def _open_source(self, source: EventSource, scope: _Scope) -> None:
        """Opens one sampling event on each of its CPUs, with any leader and fallback event."""
        event = self.plan.names.index(source.event)
        forms = [
            scope.applied_to(form, index > 0) for index, form in enumerate(self._forms(source))
        ]
        for cpu in source.cpus:
            where = (scope.pid, cpu, scope.is_cgroup)
            group = [self._open(scope.applied_to(source.leader), *where)] if source.leader else []
            fds = [self._open(form, *where, *group) for form in forms]
            with self._lock:
                for fd, form in zip(fds, forms, strict=True):
                    if self._program and form.fields & Field.PROGRAM:
                        syscalls.filter_event(fd, self._program.fd)
                    id = syscalls.event_id(fd)
                    self.drain.add_event(id, event, form.period, form.fields, scope.round)
                    if counters := self._counter_group(source, form, scope, cpu):
                        counters.ids[fd] = id
                if len(fds) > 1:
                    self._alternates |= {fds[0]: False, fds[1]: True}
                if self._is_enabled:
                    self._enable_or_disable((*fds, *group))

    def _counter_group(
        self, source: EventSource, form: Attributes, scope: _Scope, cpu: int
    ) -> CounterGroup | None:
        """Returns its group, or None if it is never multiplexed or its times cannot tell."""
        covered = {c for s in self.plan.sources if s.event == source.event for c in s.cpus}
        if form.type == pmu.SOFTWARE or (scope.is_thread and covered != set(self.plan.cpus)):
            return None
        key = (source.event, form.fields, scope, None if scope.is_thread else cpu)
        counts_cycles = source.event in pmu.CYCLES and not form.exclude_kernel
        return self._meter.groups.setdefault(key, CounterGroup(counts_cycles, scope.pid < 0))

    def _with_stack(self, role: Role, max_size: int) -> Attributes:
        """Describes an event that writes to the ring of stacks, and copies at most so much."""
        room = self.rings.sizes[Ring.STACKS] // _MIN_PROBE_STACKS
        size = min(max_size, self.plan.probe_stack_size or 0, room)
        fields = Field.CALL_CHAIN | Field.STACK if size else Field.CALL_CHAIN
        return replace(self.plan.attributes(role), fields=fields, stack_bytes=size)

    def _switches(self) -> Attributes:
        attributes = self.plan.attributes(Role.SWITCHES)
        if self.plan.samples_kernel:
            attributes = self._with_stack(Role.SWITCHES, _LARGEST_AT_EACH_SWITCH)
        return replace(attributes, fields=attributes.fields | Field.OF_WAITS)

    def _attach(self, scope: _Scope) -> None:
        for source in self.plan.sources:
            if not source.is_filtered:
                self._open_source(source, scope)
        if self.plan.follows_switches:
            switches = scope.applied_to(self._switches())
            for cpu in self.plan.cpus:
                fd = self._open(switches, scope.pid, cpu, scope.is_cgroup)
                with self._lock:
                    if self._is_enabled:
                        self._enable_or_disable([fd])
        # These come last, so that a thread whose FORK is reported has inherited the others.
        attributes = scope.applied_to(self.plan.attributes(Role.MAPS))
        for cpu in self.plan.cpus:
            fd = self._open(attributes, scope.pid, cpu, scope.is_cgroup)
            if not scope.on_exec:
                syscalls.enable_event(fd, True)

    def attach_thread(self, tid: int, round: int) -> None:
        """Opens events on a thread and its future children. Samples flow only after `enable`."""
        self._attach(_Scope(tid, round=round))

    def attach_at_exec(self, pid: int) -> None:
        """Opens events on a process with `enable_on_exec`, so `enable` is not needed."""
        self._attach(_Scope(pid, round=0, on_exec=True))
        self._is_enabled = True
        self._measure_unsampled(True)

    def attach_cpus(self, cgroup_fd: int | None) -> None:
        """Opens events on every CPU, for all processes or for those of a cgroup."""
        self._attach(_Scope(-1) if cgroup_fd is None else _Scope(cgroup_fd, is_cgroup=True))

    def attach_filtered(self) -> None:
        """Opens the CPU-wide events whose samples the BPF program chooses among."""
        for source in self.plan.sources:
            if source.is_filtered:
                self._open_source(source, _Scope(-1))
        self.read_counters()

    def open_probe_outputs(self, cgroup_fd: int | None, role: Role) -> dict[int, int]:
        """Opens the events that the probe writes to, and returns them by CPU.

        They share the map events' rings, or for messages those of samples, to be in one order.
        An output that belongs to a cgroup is live only while that runs, which filters the probe.
        """
        pid, attributes = -1 if cgroup_fd is None else cgroup_fd, self.plan.attributes(role)
        if role is Role.WAKEUP:
            self.drain.allow_idle()
        return {cpu: self._open(attributes, pid, cpu, pid >= 0) for cpu in self.plan.cpus}

    def open_stack_outputs(self) -> list[dict[int, int]]:
        """Opens the events that take the probe's stacks, if any are wanted. Each is by CPU.

        There are three, with ever larger copies, and then one for a runtime's messages.
        """
        if (largest := self.plan.probe_stack_size) is None:
            return []
        sizes = records.SMALL_STACK, records.MEDIUM_STACK, largest
        forms = [self._with_stack(Role.STACKS, size) for size in sizes]
        forms.append(replace(self.plan.attributes(Role.STACKS), fields=Field.MESSAGES))
        return [{cpu: self._open(form, -1, cpu, False) for cpu in self.plan.cpus} for form in forms]

    def enable(self) -> None:
        with self._lock:
            self._is_enabled = True
            self._meter.read()
            self._measure_unsampled(True)
            self._enable_or_disable(self._of_role(Role.SAMPLES, Role.SWITCHES))

    def pause(self) -> None:
        """Stops sampling. Map events go on."""
        with self._lock:
            if self._is_enabled:
                self._meter.read()
            self._is_enabled = False
            self._measure_unsampled(False)
            self._enable_or_disable(self._of_role(Role.SAMPLES, Role.SWITCHES))

    def use_fallback_events(self, on: bool) -> None:
        with self._lock:
            self._uses_fallback_events = on
            for _ in range(2):  # a thread born meanwhile may miss the first call
                self._enable_or_disable(self._alternates)
            # This starts afresh, since a context switch may have gone unreported.
            self._measure_unsampled(self._is_enabled)

    def _measure_unsampled(self, on: bool) -> None:
        if source := self.plan.timed_source:
            period_ns = source.attributes.period or SECOND // source.attributes.frequency
            self.drain.measure_unsampled(
                self.plan.names.index(source.event), period_ns if on else 0
            )

    def read_counters(self) -> None:
        """Brings the scales of multiplexed events, and `cycle_ns`, up to date."""
        with self._lock:
            if self._is_enabled:
                self._meter.read()

    @property
    def has_counters(self) -> bool:
        return bool(self._meter.groups)

    @property
    def cycle_ns(self) -> float | None:
        return self._meter.cycle_ns

    def disable(self) -> None:
        """Stops the map events, which `pause` leaves running."""
        with self._lock:
            for fd in self._of_role(Role.MAPS):
                syscalls.enable_event(fd, False)

    def _of_role(self, *roles: Role) -> list[int]:
        return [fd for fd, role in self._events.items() if role in roles]

    def _enable_or_disable(self, fds: Iterable[int]) -> None:
        for fd in fds:
            is_its_turn = self._alternates.get(fd) in (None, self._uses_fallback_events)
            syscalls.enable_event(fd, self._is_enabled and is_its_turn)

    def _lost_by(self, fd: int) -> int:
        return syscalls.read_event(fd).lost if self.plan.counts_lost else 0

    def lost(self) -> Counter[Role]:
        """Reads the kernel's counts of lost records, which unlike LOST need no room in a ring."""
        with self._lock:
            lost = self._lost_by_closed.copy()
            for fd, role in self._events.items():
                lost[role] += self._lost_by(fd)
        return lost

    def draw_out_losses(self) -> None:
        """Makes a kernel that does not count losses report them. For the thread that made this."""
        if not self.plan.counts_lost:
            self.rings.write_pending_losses()

    def close_finished(self) -> None:
        """Closes the events whose thread has ended, with all that inherited them."""
        with self._lock:
            poller = select.poll()
            for fd in self._events:
                poller.register(fd, 0)
            for fd, _ in poller.poll(0):
                self._close(fd)

    def _close(self, fd: int) -> None:
        self._lost_by_closed[self._events.pop(fd)] += self._lost_by(fd)
        self._alternates.pop(fd, None)
        self._meter.forget(fd)
        os.close(fd)
