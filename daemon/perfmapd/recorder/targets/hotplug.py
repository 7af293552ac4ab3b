"""Opens every event again when a CPU comes online, and records the gap as a loss."""

import errno
import time
from collections.abc import Callable

import structlog

from perfmapd.config import Config
from perfmapd.kernel.cpus import CpuWatch
from perfmapd.kernel.perf.plan import Plan, make_plan
from perfmapd.recorder.targets.targets import Target, Tools

_CHECK_NS = 250_000_000

log = structlog.get_logger()


class Hotplug:
    """Checks for new CPUs, on the tracker's thread."""

    def __init__(
        self, config: Config, target: Target, tools: Tools, live: Callable[[], set[int]]
    ) -> None:
        self.arrivals = 0
        self._config, self._target, self._tools, self._live = config, target, tools, live
        self._watch = CpuWatch(tools.sampler.plan.cpus)
        self._is_whole = True  # false from the closing of the events until all are open again

    def check_if_due(self) -> None:
        if time.monotonic_ns() - self._watch.checked_ns >= _CHECK_NS:
            self.check()

    def check(self) -> None:
        if not (arrived := self._watch.arrivals()) and self._is_whole:
            self._watch.accept()
            return
        tools, since_ns, self._is_whole = self._tools, self._watch.checked_ns, False
        try:
            tools.sampler.start_over(self._plan_again())
            if tools.probe:
                tools.probe.send_to(tools.sampler, self._target.cgroup_fd)
            self._target.attach_again(tools, self._live())
        except OSError as error:
            if error.errno != errno.ENODEV:  # else one has just left, and the next check will do
                raise
        else:
            self._watch.accept()
            self.arrivals += len(arrived) or 1
            self._is_whole = True
            log.info("a CPU has come online, so the events were opened again")
        tools.procfs.report_lost_interval(since_ns)

    def _plan_again(self) -> Plan:
        """Plans the same events for the CPUs that there are now, within today's limits."""
        before = self._tools.sampler.plan
        plan = make_plan(self._config, self._tools.probe is not None, before.has_cycles)
        plan.follows_switches = before.follows_switches
        for notice in plan.notices:
            if notice not in before.notices:
                log.info(notice)
        return plan
