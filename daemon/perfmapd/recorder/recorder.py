"""One run of the recorder: its parts, and the loop on the tracker's thread."""

import os
import select
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import structlog

from perfmapd.config import Config
from perfmapd.kernel import system
from perfmapd.kernel.perf.sampler import Sampler
from perfmapd.kernel.probe import Probe
from perfmapd.native.drain import Drain, Progress
from perfmapd.native.unwinder import Unwinder
from perfmapd.query.context import Need
from perfmapd.query.methods.status import Vitals
from perfmapd.recorder.binaries.capture import BinaryCapture
from perfmapd.recorder.binaries.debug_search import DebugSearch
from perfmapd.recorder.counters import Counters
from perfmapd.recorder.indexer import Indexer
from perfmapd.recorder.jit.watch import JitWatch
from perfmapd.recorder.pacing import Backoff
from perfmapd.recorder.procfs.page_migrations import PageMigrationPoller
from perfmapd.recorder.procfs.reader import ProcfsReader
from perfmapd.recorder.pruner import Pruner
from perfmapd.recorder.query_barrier import QueryBarrier
from perfmapd.recorder.targets.hotplug import Hotplug
from perfmapd.recorder.targets.targets import Target, Tools
from perfmapd.recorder.unwind.rule_server import RuleServer
from perfmapd.service.systemd import Manager
from perfmapd.store.binary_store import BinaryStore
from perfmapd.store.summary import Setup, Summary
from perfmapd.store.writer import StoreWriter
from perfmapd.times import SECOND
from perfmapd.tracker.tracker import Tracker

_NOTICEABLE_LAG_NS = 3 * SECOND
_MAX_LOOKS = 3  # at /proc for one answer, while it stays in doubt
_LAST_TIMEOUT_SECONDS = 30
# Each waking costs a millisecond, since the caches have gone cold.
_INEXACT_WAIT_MS, _RESCAN_WAIT_MS, _IDLE_WAIT_MS = 30, 250, 2500

log = structlog.get_logger()


class Recorder:
    """`stop`, `set_limits`, `summary`, `vitals` and `catch_up` are for other threads."""

    def __init__(
        self,
        config: Config,
        target: Target,
        store: StoreWriter,
        drain: Drain,
        sampler: Sampler,
        probe: Probe | None,
        setup: Setup,
        manager: Manager,
    ) -> None:
        self._target, self._drain, self._manager = target, drain, manager
        self._syncer = store.syncer
        machine = system.describe_machine(probe.hook if probe else None, target.has_task_events)
        self._tracker = tracker = Tracker(machine)
        procfs = ProcfsReader(
            drain.add_procfs_record, tracker, probe is not None, config.data, bool(target.cgroup)
        )
        self._tools = Tools(sampler, probe, procfs)
        self._page_poller = (
            PageMigrationPoller(drain, procfs.send, tracker.is_live) if setup.has_physical else None
        )
        self.binary_store = binary_store = BinaryStore(
            store.directory, config.binary_quota, store.syncer
        )
        self._pruner = pruner = Pruner(binary_store, store.run, setup.boot_id)
        self.set_limits(config)
        pruner.prune()  # which may make the room to begin
        self._search = search = DebugSearch(binary_store, config.debug_dir)
        self._jit = jit = JitWatch(
            drain,
            binary_store,
            pruner.retention,
            search,
            store.jit_symbols_path,
            tracker.is_live,
            infers_unmaps=setup.unmap_source != "bcc",
        )
        capture = BinaryCapture(drain, binary_store, search, jit.request, setup.samples_kernel)
        self._capture = capture
        self._rule_server = None
        if sampler.plan.checks_stacks:
            self._rule_server = RuleServer(
                Unwinder(drain), capture, binary_store, search, jit.unwind_record
            )
            jit.on_images = self._rule_server.show
        self._hotplug = Hotplug(config, target, self._tools, tracker.live_pids)
        self._counters = Counters(self._tools, target, tracker, capture, jit, self._hotplug)
        self._indexer = Indexer(
            store,
            binary_store,
            pruner.retention,
            drain,
            tracker,
            capture,
            setup,
            self._counters.count,
            lambda: sampler.cycle_ns,
        )
        self._indexer.pause.is_held = lambda: jit.error is not None
        # Leaving a cgroup makes no event, and nor does naming memory.
        hears_all = bool(probe and not target.cgroup and not config.data)
        self._barrier = QueryBarrier(drain, self._indexer, capture, jit, search, hears_all)
        self._stopping = threading.Event()
        self._has_told_of_lag = False
        self._counter_readings = Backoff(SECOND)
        self._drain_thread = threading.Thread(target=self._run_drain, name="drain", daemon=True)

    def set_limits(self, config: Config) -> None:
        self.binary_store.quota = config.binary_quota
        self._pruner.set_limits(config.max_size, config.max_age)

    def _run_drain(self) -> None:
        system.make_thread_real_time()  # or a ring may fill first
        self._drain.run()

    def start(self, on_recording: Callable[[], None]) -> None:
        self._drain_thread.start()
        self._capture.start()
        self._jit.start()
        self._search.start()
        self._syncer.start()
        self._pruner.start()
        self._target.attach(self._tools)
        if self._rule_server:
            self._rule_server.start(self._tools.sampler)
        self._follow(self._drain.flush())
        self._target.begin(self._tools)
        self._indexer.commit()
        on_recording()
        self._target.release(self._tools)

    def run(self) -> None:
        """Until the targets have ended, or `stop`."""
        while not self._stopping.is_set() and not self._target.is_over():
            self._wait()
            if requests := self._barrier.take():
                self._serve([request.need for request in requests])
                for request in requests:
                    request.done.set()
            else:
                self._follow(self._drain.progress())
                self._hotplug.check_if_due()
            if self._indexer.commit_if_due():
                self._tools.procfs.confirm_owners()
                self._capture.retry(self._tracker.live_code())
            self._beat()

    def _beat(self) -> None:
        reason = self._indexer.pause.reason
        self._manager.beat(
            f"Paused: {reason}" if reason else f"Recording {self._target.description}"
        )

    def stop(self) -> None:
        self._tools.sampler.pause()
        self._stopping.set()
        os.eventfd_write(self._drain.stored_fd, 1)

    def finish(self) -> None:
        """Store all that is left."""
        self._tools.sampler.pause()
        self._follow(self._drain.flush())
        self._tools.sampler.draw_out_losses()
        self._hotplug.check()
        # While map events still flow, a last look can settle what is in doubt.
        self._tools.procfs.snapshot_inexact()
        self._tools.procfs.confirm_owners()
        if self._page_poller:
            self._page_poller.check()
        self._drain.stop()
        self._drain_thread.join()
        last = self._drain.flush()
        self._tools.sampler.disable()
        self._counters.ask_kernel()
        self._capture.finish(_LAST_TIMEOUT_SECONDS)
        if not self._jit.wait(_LAST_TIMEOUT_SECONDS, is_last=True):
            log.warning("some perf maps or jitdumps are too long to finish reading")
        self._search.wait(_LAST_TIMEOUT_SECONDS)
        self._indexer.close(last, self._target.has_task_events and not self._stopping.is_set())
        if self._rule_server:
            self._rule_server.close()
        self._pruner.finish()
        for request in self._barrier.take():
            request.done.set()

    def _wait(self) -> None:
        poller = select.poll()
        for fd in (self._drain.stored_fd, *self._target.wake_fds):
            poller.register(fd, select.POLLIN)
        # Multiplexing must be found out early, since a run may be short.
        is_metering = self._tools.sampler.has_counters and self._counter_readings.is_growing
        if self._tools.procfs.inexact() or is_metering:
            wait_ms = _INEXACT_WAIT_MS
        else:
            is_owing = self._target.needs_polling or self._tools.procfs.owes_a_rescan
            needs_polling = is_owing or not self._tools.probe or self._indexer.has_news
            wait_ms = _RESCAN_WAIT_MS if needs_polling else _IDLE_WAIT_MS
        poller.poll(min(wait_ms, self._manager.beat_seconds * 1000 or wait_ms))
        with suppress(BlockingIOError):
            os.eventfd_read(self._drain.stored_fd)

    def _follow(self, progress: Progress) -> None:
        self._counters.ask_kernel_if_due(progress)
        if self._counter_readings.take():
            self._tools.sampler.read_counters()
        self._indexer.follow(progress, self._while_behind)
        self._serve_tracker()
        self._tools.procfs.on_cgroup_migrations(progress.cgroup_migrations)
        if error := self._syncer.error or self._jit.error:
            self._syncer.error = None
            self._indexer.fail(error)

    def _while_behind(self) -> None:
        self._serve_tracker()
        self._beat()
        behind_ns = time.monotonic_ns() - self._indexer.tracked_ns
        if behind_ns > _NOTICEABLE_LAG_NS and not self._has_told_of_lag:
            self._has_told_of_lag = True
            log.info(
                "map events are coming faster than they are tracked. None is lost by that, but "
                "answers, and the end of the run, wait for them"
            )

    def _serve_tracker(self) -> None:
        if code := self._tracker.take_code():
            self._capture.request(code)
        procfs_requests = self._tracker.take_procfs_requests()
        overwritten = self._capture.overwrites.take_mapped(self._tracker.live_code())
        if self._rule_server:
            if overwritten:
                self._rule_server.disown(overwritten)
            self._rule_server.tend(self._tracker, procfs_requests, self._indexer.tracked_ns)
        self._target.tend(self._tools, self._tracker.live_pids(), procfs_requests)
        self._tools.procfs.serve_requests(procfs_requests)
        if self._page_poller:
            self._page_poller.check_if_due()

    def _serve(self, needs: list[Need]) -> None:
        procfs = self._tools.procfs
        pids = {need.pid for need in needs if need.pid}
        records_followed = procfs.records_sent
        self._follow(self._drain.flush())
        self._hotplug.check()
        for pid, uid in {(need.pid, need.uid) for need in needs if need.uid}:
            if pid and self._tracker.is_live(pid):
                procfs.identify(pid)
            elif not pid:
                procfs.confirm_owners(uid)
        if self._page_poller and any(need.wants_pfns for need in needs):
            self._page_poller.check()
        self._target.rescan(self._tools, self._tracker.live_pids())
        for _ in range(_MAX_LOOKS):
            for pid in pids:
                procfs.prepare_answer(pid)
            if procfs.records_sent == records_followed:
                break
            records_followed = procfs.records_sent
            self._follow(self._drain.flush())
            pids &= self._tracker.inexact_pids()
        self._indexer.commit()

    def summary(self) -> Summary:
        progress = self._drain.progress()
        return self._indexer.summarise(
            progress._replace(
                samples=progress.samples + progress.waiting_samples,
                data_samples=progress.data_samples + progress.waiting_data_samples,
                map_events=progress.map_events + progress.waiting_map_events,
            )
        )

    def vitals(self) -> Vitals:
        retention = self._pruner.retention
        # The tracker sleeps while nothing happens, and is not behind for that.
        progress = self._drain.progress()
        is_behind = progress.journal_bytes != self._indexer.followed_bytes
        lag_ns = max(progress.journalled_ns - self._indexer.tracked_ns, 0) if is_behind else 0
        limits = (retention.max_size, retention.max_age_ns)
        return Vitals(self._indexer.pause.reason, lag_ns, retention.size, *limits)

    def catch_up(self, need: Need) -> tuple[Summary, str | None]:
        return self._barrier.catch_up(need)
