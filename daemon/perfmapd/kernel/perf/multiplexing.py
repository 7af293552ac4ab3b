"""Reads hardware counters, to make up for multiplexing and to learn how long a cycle takes."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import psutil

from perfmapd.native.syscalls import CounterReading, read_event
from perfmapd.times import SECOND

_HALF_LIFE_NS = 600 * SECOND  # of a reading's weight in the clock rate, which follows the load
_MIN_TIME_NS = SECOND // 10  # /proc/stat counts in hundredths of a second
_MIN_SCALE = 1.01  # the events of a group are not read at one instant


@dataclass
class CounterGroup:
    """Events that between them would count all the time that they are enabled.

    That is one event of a CPU or a cgroup, or a thread's events on every CPU.
    """

    counts_cycles: bool  # in user code and the kernel alike
    includes_idle: bool  # its times run on while the CPU has nothing to do
    ids: dict[int, int] = field(default_factory=dict)  # by descriptor
    latest: CounterReading = field(default_factory=CounterReading)

    def advance(self) -> CounterReading:
        """Returns what has been added since the last call."""
        readings = [read_event(fd) for fd in self.ids]
        before = self.latest
        self.latest = now = CounterReading(
            value=sum(reading.value for reading in readings),
            enabled_ns=max(reading.enabled_ns for reading in readings),
            running_ns=sum(reading.running_ns for reading in readings),
        )
        return CounterReading(
            now.value - before.value,
            now.enabled_ns - before.enabled_ns,
            now.running_ns - before.running_ns,
        )


def _idle_ns() -> int:
    times = psutil.cpu_times()
    return round((times.idle + times.iowait + times.steal) * SECOND)


class CounterMeter:
    """Scales the periods of multiplexed events, and measures the time of a cycle.

    Where events outnumber counters, the kernel takes turns among them. A sample then stands for
    the time that its event was off too.
    """

    def __init__(self, set_scale: Callable[[int, float], None]) -> None:
        self.groups: dict[object, CounterGroup] = {}
        self._set_scale = set_scale
        self._cycles = self._busy_ns = 0.0
        self._read_ns, self._idle_ns = time.monotonic_ns(), _idle_ns()

    @property
    def cycle_ns(self) -> float | None:
        """The mean CPU time of a cycle, once enough have been counted."""
        is_known = self._cycles and self._busy_ns >= _MIN_TIME_NS
        return self._busy_ns / self._cycles if is_known else None

    def forget(self, fd: int) -> None:
        """Drops the group of an event that is being closed."""
        self.groups = {key: group for key, group in self.groups.items() if fd not in group.ids}

    def read(self) -> None:
        if not self.groups:
            return
        cycles, busy_ns, is_cpu_wide = 0.0, 0, False
        for group in self.groups.values():
            added = group.advance()
            if added.running_ns <= 0:
                continue
            scale = added.enabled_ns / added.running_ns
            for id in group.ids.values():
                self._set_scale(id, scale if scale >= _MIN_SCALE else 1.0)
            if group.counts_cycles:
                cycles += added.value * scale
                busy_ns += added.enabled_ns
                is_cpu_wide |= group.includes_idle
        self._add_cycles(cycles, busy_ns, is_cpu_wide)

    def _add_cycles(self, cycles: float, enabled_ns: int, is_cpu_wide: bool) -> None:
        now_ns, idle_ns = time.monotonic_ns(), _idle_ns()
        busy_ns = enabled_ns - (idle_ns - self._idle_ns) if is_cpu_wide else enabled_ns
        weight = 0.5 ** ((now_ns - self._read_ns) / _HALF_LIFE_NS)
        self._cycles = self._cycles * weight + cycles
        self._busy_ns = self._busy_ns * weight + busy_ns
        self._read_ns, self._idle_ns = now_ns, idle_ns
