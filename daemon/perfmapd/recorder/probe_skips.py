"""Finds out when the kernel has skipped the probe, and has the maps read again.

That happens to fentry programs on a kernel that is fully preemptible, which the loader cannot
always tell beforehand.
"""

import time

from perfmapd.recorder.targets.targets import Tools
from perfmapd.workers.pacing import Pace


class ProbeSkips:
    """Checks the kernel's count of skips, on the tracker's thread."""

    def __init__(self, tools: Tools) -> None:
        self.count = 0
        self._tools, self._pace = tools, Pace(0.0002, 1.0)
        self._checked_ns = time.monotonic_ns()

    def check_if_due(self) -> None:
        self._pace.run(self.check)

    def check(self) -> None:
        if not ((probe := self._tools.probe) and probe.may_be_skipped):
            return
        now_ns, count = time.monotonic_ns(), probe.skips()
        if count > self.count:
            self._tools.procfs.report_lost_interval(self._checked_ns)
        self.count, self._checked_ns = count, now_ns
