"""Notices CPUs that come online. Going offline ends a CPU's events for good, and says nothing."""

import os
import time

from perfmapd.kernel import system


def _generation(cpu: int) -> int:
    """Returns a number that changes each time that the CPU comes online, however briefly."""
    try:
        return os.stat(f"/sys/devices/system/cpu/cpu{cpu}/topology").st_ino
    except OSError:
        return 0


class CpuWatch:
    """Compares the online CPUs with those that have events."""

    def __init__(self, cpus: list[int]) -> None:
        self.checked_ns = time.monotonic_ns()  # every CPU was covered up to then
        self._covered = {cpu: _generation(cpu) for cpu in cpus}
        self._latest = (self.checked_ns, self._covered)

    def arrivals(self) -> list[int]:
        """Returns the CPUs that have come online. They are given again until `accept`."""
        now_ns = time.monotonic_ns()
        online = {cpu: _generation(cpu) for cpu in system.online_cpus()}
        self._latest = (now_ns, online)
        return [cpu for cpu, generation in online.items() if self._covered.get(cpu) != generation]

    def accept(self) -> None:
        """Notes that the CPUs which `arrivals` last saw all have events."""
        self.checked_ns, self._covered = self._latest
