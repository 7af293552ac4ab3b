"""Notices CPUs that come online. Going offline ends a CPU's events for good, and says nothing."""

import os
import time

from perfmapd.kernel import system


def _generation(cpu: int) -> int:
    """The kernel makes this folder anew each time, so even a brief absence shows."""
    try:
        return os.stat(f"/sys/devices/system/cpu/cpu{cpu}/topology").st_ino
    except OSError:
        return 0


class CpuWatch:
    def __init__(self, cpus: list[int]) -> None:
        self.checked_ns = time.monotonic_ns()  # every CPU was covered up to then
        self._covered = {cpu: _generation(cpu) for cpu in cpus}
        self._latest = (self.checked_ns, self._covered)

    def arrivals(self) -> list[int]:
        """They are given again and again until `accept`."""
        now_ns = time.monotonic_ns()
        online = {cpu: _generation(cpu) for cpu in system.online_cpus()}
        self._latest = (now_ns, online)
        return [cpu for cpu, generation in online.items() if self._covered.get(cpu) != generation]

    def accept(self) -> None:
        """Those that `arrivals` last saw are all covered."""
        self.checked_ns, self._covered = self._latest
