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
from perfmapd.kernel.probe import Probe
from perfmapd.kernel.sampler import Sampler
from perfmapd.maps.tracker import Tracker
from perfmapd.native.drain import Drain, Progress
from perfmapd.native.unwinder import Unwinder
from perfmapd.query.context import Need
from perfmapd.query.status import Vitals
from perfmapd.recorder.accountant import Accountant
from perfmapd.recorder.collector import Collector
from perfmapd.recorder.debug_search import DebugSearch
from perfmapd.recorder.hotplug import Hotplug
from perfmapd.recorder.inquiries import Inquiries
from perfmapd.recorder.jit.watch import JitWatch
from perfmapd.recorder.ledger import Ledger
from perfmapd.recorder.pacing import Backoff
from perfmapd.recorder.pruner import Pruner
from perfmapd.recorder.rechecker import Rechecker
from perfmapd.recorder.surveyor import Surveyor
from perfmapd.recorder.targets import Target, Tools
from perfmapd.recorder.unwinding import Unwinding
from perfmapd.service.systemd import Manager
from perfmapd.store.summary import Setup, Summary
from perfmapd.store.vault import VaultWriter
from perfmapd.store.writer import StoreWriter
from perfmapd.times import SECOND

_NOTICEABLE_LAG_NS = 3 * SECOND
_MOST_LOOKS = 3  # at /proc for one answer, while it stays in doubt
_LAST_PATIENCE_SECONDS = 30
# Each waking costs a millisecond, since the caches have gone cold.
_DOUBT_WAIT_MS, _RESCAN_WAIT_MS, _IDLE_WAIT_MS = 30, 250, 2500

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
        surveyor = Surveyor(
            drain.note, tracker, probe is not None, config.data, bool(target.cgroup)
        )
        self._tools = Tools(sampler, probe, surveyor)
        self._rechecker = (
            Rechecker(drain, surveyor.send, tracker.is_live) if setup.has_physical else None
        )
        self.vault = vault = VaultWriter(store.directory, config.binary_quota, store.syncer)
        self._pruner = pruner = Pruner(vault, store.run, setup.boot_id)
        self.set_limits(config)
        pruner.prune()  # which may make the room to begin
        self._search = search = DebugSearch(vault, config.debug_dir)
        self._jit = jit = JitWatch(
            drain,
            vault,
            pruner.retention,
            search,
            store.listings_path,
            tracker.is_live,
            infers_unmaps=setup.unmap_source != "bcc",
        )
        collector = Collector(drain, vault, search, jit.request, setup.samples_kernel)
        self._collector = collector
        self._unwinding = None
        if sampler.plan.checks_stacks:
            self._unwinding = Unwinding(
                Unwinder(drain), collector, vault, search, jit.unwind_record
            )
            jit.on_images = self._unwinding.show
        self._hotplug = Hotplug(config, target, self._tools, tracker.live_pids)
        self._accountant = Accountant(self._tools, target, tracker, collector, jit, self._hotplug)
        self._ledger = Ledger(
            store,
            vault,
            pruner.retention,
            drain,
            tracker,
            collector,
            setup,
            self._accountant.count,
            lambda: sampler.cycle_ns,
        )
        self._ledger.pause.is_held = lambda: jit.error is not None
        # Leaving a cgroup makes no event, and nor does naming memory.
        hears_all = bool(probe and not target.cgroup and not config.data)
        self._inquiries = Inquiries(drain, self._ledger, collector, jit, search, hears_all)
        self._stopping = threading.Event()
        self._has_told_of_lag = False
        self._counter_readings = Backoff(SECOND)
        self._drain_thread = threading.Thread(target=self._run_drain, name="drain", daemon=True)

    def set_limits(self, config: Config) -> None:
        self.vault.quota = config.binary_quota
        self._pruner.set_limits(config.max_size, config.max_age)

    def _run_drain(self) -> None:
        system.make_thread_real_time()  # or a ring may fill first
        self._drain.run()

    def start(self, on_recording: Callable[[], None]) -> None:
        self._drain_thread.start()
        self._collector.start()
        self._jit.start()
        self._search.start()
        self._syncer.start()
        self._pruner.start()
        self._target.attach(self._tools)
        if self._unwinding:
            self._unwinding.start(self._tools.sampler)
        self._follow(self._drain.flush())
        self._target.begin(self._tools)
        self._ledger.commit()
        on_recording()
        self._target.release(self._tools)

    def run(self) -> None:
        """Until the targets have ended, or `stop`."""
        while not self._stopping.is_set() and not self._target.is_over():
            self._wait()
            if requests := self._inquiries.take():
                self._serve([request.need for request in requests])
                for request in requests:
                    request.done.set()
            else:
                self._follow(self._drain.progress())
                self._hotplug.check_if_due()
            if self._ledger.commit_if_due():
                self._tools.surveyor.confirm_owners()
                self._collector.retry(self._tracker.live_code())
            self._beat()

    def _beat(self) -> None:
        reason = self._ledger.pause.reason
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
        self._tools.surveyor.look_at_doubted()
        self._tools.surveyor.confirm_owners()
        if self._rechecker:
            self._rechecker.check()
        self._drain.stop()
        self._drain_thread.join()
        last = self._drain.flush()
        self._tools.sampler.disable()
        self._accountant.ask_kernel()
        self._collector.finish(_LAST_PATIENCE_SECONDS)
        if not self._jit.wait(_LAST_PATIENCE_SECONDS, is_last=True):
            log.warning("some perf maps or jitdumps are too long to finish reading")
        self._search.wait(_LAST_PATIENCE_SECONDS)
        self._ledger.close(last, self._target.has_task_events and not self._stopping.is_set())
        if self._unwinding:
            self._unwinding.close()
        self._pruner.finish()
        for request in self._inquiries.take():
            request.done.set()

    def _wait(self) -> None:
        poller = select.poll()
        for fd in (self._drain.stored_fd, *self._target.wake_fds):
            poller.register(fd, select.POLLIN)
        # Multiplexing must be found out early, since a run may be short.
        is_metering = self._tools.sampler.has_counters and self._counter_readings.is_growing
        if self._tools.surveyor.doubted() or is_metering:
            wait_ms = _DOUBT_WAIT_MS
        else:
            is_owing = self._target.needs_polling or self._tools.surveyor.owes_a_look
            needs_polling = is_owing or not self._tools.probe or self._ledger.has_news
            wait_ms = _RESCAN_WAIT_MS if needs_polling else _IDLE_WAIT_MS
        poller.poll(min(wait_ms, self._manager.beat_seconds * 1000 or wait_ms))
        with suppress(BlockingIOError):
            os.eventfd_read(self._drain.stored_fd)

    def _follow(self, progress: Progress) -> None:
        self._accountant.ask_kernel_if_due(progress)
        if self._counter_readings.take():
            self._tools.sampler.read_counters()
        self._ledger.follow(progress, self._while_behind)
        self._run_errands()
        self._tools.surveyor.hear_knocks(progress.knocks)
        if error := self._syncer.error or self._jit.error:
            self._syncer.error = None
            self._ledger.fail(error)

    def _while_behind(self) -> None:
        self._run_errands()
        self._beat()
        behind_ns = time.monotonic_ns() - self._ledger.tracked_ns
        if behind_ns > _NOTICEABLE_LAG_NS and not self._has_told_of_lag:
            self._has_told_of_lag = True
            log.info(
                "map events are coming faster than they are tracked. None is lost by that, but "
                "answers, and the end of the run, wait for them"
            )

    def _run_errands(self) -> None:
        if code := self._tracker.take_code():
            self._collector.request(code)
        errands = self._tracker.take_errands()
        overwritten = self._collector.overwrites.take_mapped(self._tracker.live_code())
        if self._unwinding:
            if overwritten:
                self._unwinding.disown(overwritten)
            self._unwinding.tend(self._tracker, errands, self._ledger.tracked_ns)
        self._target.tend(self._tools, self._tracker.live_pids(), errands)
        self._tools.surveyor.do_rounds(errands)
        if self._rechecker:
            self._rechecker.check_if_due()

    def _serve(self, needs: list[Need]) -> None:
        surveyor = self._tools.surveyor
        pids = {need.pid for need in needs if need.pid}
        notes_followed = surveyor.notes_sent
        self._follow(self._drain.flush())
        self._hotplug.check()
        for pid, uid in {(need.pid, need.uid) for need in needs if need.uid}:
            if pid and self._tracker.is_live(pid):
                surveyor.identify(pid)
            elif not pid:
                surveyor.confirm_owners(uid)
        if self._rechecker and any(need.wants_frames for need in needs):
            self._rechecker.check()
        self._target.take_roll(self._tools, self._tracker.live_pids())
        for _ in range(_MOST_LOOKS):
            for pid in pids:
                surveyor.prepare_answer(pid)
            if surveyor.notes_sent == notes_followed:
                break
            notes_followed = surveyor.notes_sent
            self._follow(self._drain.flush())
            pids &= self._tracker.doubted_pids()
        self._ledger.commit()

    def summary(self) -> Summary:
        progress = self._drain.progress()
        return self._ledger.summarise(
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
        is_behind = progress.journal_bytes != self._ledger.followed_bytes
        lag_ns = max(progress.journalled_ns - self._ledger.tracked_ns, 0) if is_behind else 0
        limits = (retention.max_size, retention.max_age_ns)
        return Vitals(self._ledger.pause.reason, lag_ns, retention.size, *limits)

    def catch_up(self, need: Need) -> tuple[Summary, str | None]:
        return self._inquiries.catch_up(need)
