"""Gathers the values of the counters in store/totals.py from the parts that count."""

import time
from collections import Counter

from perfmapd.native.drain import Progress
from perfmapd.native.syscalls import Role
from perfmapd.recorder.backlog import Backlog
from perfmapd.recorder.naming import Naming
from perfmapd.recorder.probe_skips import ProbeSkips
from perfmapd.recorder.sources import Sources
from perfmapd.recorder.targets.hotplug import Hotplug
from perfmapd.recorder.targets.targets import Tools
from perfmapd.store.totals import Totals
from perfmapd.tracker.tracker import Tracker
from perfmapd.workers.pacing import Pace
from perfmapd.workers.supervisor import Supervisor

_IDLE_SECONDS = 30


class Counters:
    """Adds up one run's counts. `count` is for any thread, and the rest for the tracker's."""

    def __init__(
        self,
        supervisor: Supervisor,
        tools: Tools,
        sources: Sources,
        tracker: Tracker,
        naming: Naming,
        hotplug: Hotplug,
        skips: ProbeSkips,
        backlog: Backlog,
    ) -> None:
        self._tools, self._target, self._tracker = tools, sources.target, tracker
        self._scanner = sources.scanner
        self._capture, self._jit, self._hotplug = naming.capture, naming.jit, hotplug
        self._supervisor, self._skips, self._backlog = supervisor, skips, backlog
        self._runtimes = naming.runtimes
        self._kernel_lost: Counter[Role] = Counter()
        self._overflows = self._dropped = self._unprobed_samples = self._activity = 0
        self._stackless = 0
        self._asked = 0.0
        self._pace = Pace(0.0005, 2.0)

    def ask_kernel_if_due(self, progress: Progress) -> None:
        """Asks after a ring has been full, and otherwise seldom: it costs a call for each event."""
        activity = progress.samples + progress.waiting_samples + progress.news
        if progress.overflows == self._overflows:
            is_idle = activity == self._activity and time.monotonic() < self._asked + _IDLE_SECONDS
            if not is_idle and self._pace.run(self.ask_kernel):
                self._activity = activity
        elif time.monotonic() >= self._asked + 1:
            self.ask_kernel()

    def ask_kernel(self) -> None:
        """Reads the kernel's count of lost records.

        At high rates it drops some samples though the ring has room, and counts them with the rest.
        """
        sampler, before = self._tools.sampler, self._kernel_lost[Role.SAMPLES]
        overflows, self._overflows = self._overflows, sampler.drain.progress().overflows
        if self._overflows > overflows:
            sampler.draw_out_losses()
        self._kernel_lost, self._asked = sampler.lost(), time.monotonic()
        if probe := self._tools.probe:
            self._unprobed_samples = probe.dropped_samples()
            self._stackless = probe.stackless_calls()
        if (more := self._kernel_lost[Role.SAMPLES] - before) > 0:
            sampler.drain.glance()  # which sees a ring that is full now
            self._dropped += more if sampler.drain.progress().overflows == overflows else 0

    def count(self, progress: Progress) -> Totals:
        probe = self._tools.probe
        lost_in_rings = progress.lost_samples - self._kernel_lost[Role.MESSAGES]
        totals = Totals(
            samples=progress.samples,
            data_samples=progress.data_samples,
            map_events=progress.map_events,
            processes=self._tracker.process_count,
            skipped_samples=progress.skipped,
            unsecured_binaries=self._capture.uncaptured
            + self._jit.uncaptured
            + progress.lost_notices,
            unexplained_changes=self._tracker.total_vm_mismatches,
            jit_functions=self._jit.counts.functions,
            skipped_jit_records=self._jit.counts.skipped + progress.lost_generated,
            refused_jit_files=self._jit.counts.refused,
            complete_stacks=progress.stacks.complete,
            truncated_stacks=progress.stacks.truncated,
            too_deep_stacks=progress.stacks.too_deep,
            fallback_stacks=progress.stacks.fallback,
            map_stacks=progress.map_stacks,
            skipped_map_stacks=progress.lost_map_stacks + self._stackless,
            waits=progress.waits.waits,
            crashes=self._tracker.crash_count,
            unstored_samples=progress.unstored_samples,
            lost={
                "sample_ring": max(lost_in_rings, self._kernel_lost[Role.SAMPLES] - self._dropped),
                "dropped": self._dropped + self._unprobed_samples,
                "map_ring": max(progress.lost_map_events, self._kernel_lost[Role.MAPS]),
                "over_budget": progress.over_budget,
                "untracked": self._backlog.untracked,
                "throttled": progress.throttles,
                "unstored": progress.unstored,
                "malformed": progress.malformed,
                "detached": self._target.detachments,
                "unprobed": probe.missed() + self._skips.count if probe else 0,
                "waits": progress.waits.lost + (self._scanner.lost() if self._scanner else 0),
                "cpu_online": self._hotplug.arrivals,
            },
            worker_failures=self._supervisor.failures(),
        )
        for runtime in self._runtimes:
            totals = totals.plus(runtime.count(progress))
        return totals
