"""One run of the recorder: the loop on the tracker's thread, and the order of its start and end."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import structlog

from perfmapd.config import Config
from perfmapd.errors import is_out_of_descriptors
from perfmapd.kernel import system
from perfmapd.model.facts import ProcfsRequests
from perfmapd.native.drain import BUDGET_RATE, Progress
from perfmapd.query.context import Need
from perfmapd.query.methods.status import Vitals
from perfmapd.recorder.backlog import Backlog
from perfmapd.recorder.counters import Counters
from perfmapd.recorder.crowding import CrowdingWatch
from perfmapd.recorder.indexer import Indexer
from perfmapd.recorder.naming import Naming
from perfmapd.recorder.probe_skips import ProbeSkips
from perfmapd.recorder.procfs.page_migrations import PageMigrationPoller
from perfmapd.recorder.procfs.reader import ProcfsReader
from perfmapd.recorder.pruner import Pruner
from perfmapd.recorder.query_barrier import QueryBarrier
from perfmapd.recorder.sources import Sources
from perfmapd.recorder.state_repair import StateRepair
from perfmapd.recorder.targets.hotplug import Hotplug
from perfmapd.recorder.targets.targets import Tools
from perfmapd.recorder.waits.watch import WaitWatch
from perfmapd.store.binary_store import BinaryStore
from perfmapd.store.summary import Setup, Summary
from perfmapd.store.writer import StoreWriter
from perfmapd.times import SECOND
from perfmapd.tracker.tracker import Tracker
from perfmapd.workers.loop import LoopWorker
from perfmapd.workers.pacing import Backoff
from perfmapd.workers.polling import clear_eventfd, readable
from perfmapd.workers.supervisor import Importance, Supervisor

_MAX_SNAPSHOTS = 3  # of a process for one query, while its map stays inexact
_MAX_UNSERVED = 1000
_MAX_WARNINGS = 5
_FINISH_SECONDS, _LAST_SCAN_SECONDS = 30, 5
# Each wakeup costs a millisecond, since the caches have gone cold.
_INEXACT_WAIT_MS, _RESCAN_WAIT_MS, _IDLE_WAIT_MS = 30, 250, 2500

log = structlog.get_logger()


class Recorder:
    """Wires the parts of a run together, and drives the tracker.

    `stop`, `set_limits`, `summary`, `vitals` and `catch_up` are for other threads.
    """

    def __init__(
        self,
        config: Config,
        sources: Sources,
        store: StoreWriter,
        setup: Setup,
        supervisor: Supervisor,
    ) -> None:
        target, drain, sampler = sources.target, sources.drain, sources.sampler
        probe, scanner = sources.probe, sources.scanner
        self._target, self._drain, self._supervisor = target, drain, supervisor
        self._syncer = store.syncer
        self._tracker = tracker = Tracker(setup.machine)
        procfs = ProcfsReader(
            drain.add_procfs_record, tracker, probe is not None, config.data, bool(target.cgroup)
        )
        self._tools = Tools(sampler, probe, procfs)
        self._page_poller = None
        if setup.has_physical:
            self._page_poller = PageMigrationPoller(drain, procfs.send, tracker.is_live)
        self._hotplug = Hotplug(config, target, self._tools, tracker.live_pids)
        self._skips = ProbeSkips(self._tools)

        self.binary_store = BinaryStore(store.directory, config.binary_quota, store.syncer)
        self._pruner = Pruner(supervisor, self.binary_store, store.run, setup.boot_id)
        self.set_limits(config)
        self._pruner.prune()  # which may make the room to begin
        retention = self._pruner.retention

        self._naming = naming = Naming(
            supervisor, config, sources, tracker, store, self.binary_store, retention
        )
        self._waits = waits = WaitWatch(supervisor, scanner, drain.stored_fd) if scanner else None
        self._backlog = backlog = Backlog()
        self._crowding = crowding = CrowdingWatch(tracker)
        self._counters = Counters(
            supervisor, self._tools, sources, tracker, naming, self._hotplug, self._skips, backlog
        )
        self._indexer = Indexer(
            store,
            self.binary_store,
            retention,
            drain,
            tracker,
            backlog,
            naming.capture,
            setup,
            self._counters.count,
            lambda: sampler.cycle_ns,
            lambda: crowding.crowded,
            waits.may_rotate if waits else lambda: True,
        )
        self._repair = StateRepair(store, self.binary_store, self._indexer, naming)
        # Leaving a cgroup makes no event, and nor does naming memory.
        hears_all = bool(probe and not target.cgroup and not config.data)
        self._barrier = QueryBarrier(drain, self._indexer, naming, waits, hears_all)

        self._drain_workers = [
            LoopWorker(supervisor, "drain", Importance.VITAL, drain.run, drain.busy_since_ns),
            LoopWorker(
                supervisor,
                "block writer",
                Importance.DISK,
                drain.write_blocks,
                drain.writing_since_ns,
            ),
        ]
        self._stopping = threading.Event()
        self._unserved: deque[ProcfsRequests] = deque(maxlen=_MAX_UNSERVED)
        self._warned_pids: set[int] = set()
        self._counter_readings = Backoff(SECOND)

    def set_limits(self, config: Config) -> None:
        self.binary_store.quota = config.binary_quota
        self._pruner.set_limits(config.max_size, config.max_age)

    def start(self, on_recording: Callable[[], None]) -> None:
        """Starts the workers and the events. `on_recording` is called before a command runs."""
        for worker in self._drain_workers:
            worker.start(prepare=system.make_thread_real_time)  # or a ring or a queue may fill
        self._naming.start_capture()
        LoopWorker(self._supervisor, "syncer", Importance.DISK, self._syncer.step).start()
        self._pruner.start()
        self._target.attach(self._tools)
        self._naming.start_unwinding()
        self._follow(self._drain.flush())
        self._naming.discover_runtimes()
        self._target.begin(self._tools)
        if self._waits:
            self._waits.start(self._tracker.live_pids())
        self._indexer.commit()
        self._naming.capture.poll_kernel()  # only now, since reading kernel symbols hogs the GIL
        on_recording()
        self._target.release(self._tools)

    def run(self) -> None:
        """Records on the calling thread until the targets have ended, or `stop`.

        An exception ends the run, since a tracker that has missed an event would give wrong names.
        """
        self._supervisor.add_this_thread("tracker")
        while not self._stopping.is_set() and not self._target.is_over():
            was_woken = self._wait()
            with self._unless_out_of_descriptors():
                self._repair.run_if_due(was_woken)
            if requests := self._barrier.take():
                self._prepare_answers([request.need for request in requests])
                for request in requests:
                    request.done.set()
            else:
                must_hurry = self._naming.capture.overwrites.has_news
                self._follow(self._drain.flush() if must_hurry else self._drain.progress())
                with self._unless_out_of_descriptors():
                    self._hotplug.check_if_due()
                    self._skips.check_if_due()
            if has_new_segment := self._indexer.commit_if_due(self._naming.jit.error is None):
                with self._unless_out_of_descriptors():
                    self._tools.procfs.confirm_owners()
            self._naming.do_chores(has_new_segment)

    def stop(self) -> None:
        self._backlog.hurry()
        self._tools.sampler.pause()
        self._stopping.set()
        os.eventfd_write(self._drain.stored_fd, 1)

    def finish(self) -> None:
        """Ends the events, and stores all that is left."""
        self._tools.sampler.pause()
        if self._waits and not self._waits.finish(_LAST_SCAN_SECONDS):
            log.warning("some waits that had not ended are missing from the last few moments")
        self._follow(self._drain.flush())
        self._tools.sampler.draw_out_losses()
        with self._unless_out_of_descriptors():
            self._hotplug.check()
            self._skips.check()
            # While map events still flow, a last snapshot can end an inexact interval.
            self._tools.procfs.snapshot_inexact(lambda: self._backlog.is_out_of_time)
            self._tools.procfs.confirm_owners()
            if self._page_poller:
                self._page_poller.check()
        for worker in self._drain_workers:
            worker.stop()
        self._drain.stop()
        for worker in self._drain_workers:
            worker.join(_FINISH_SECONDS)
        last = self._drain.flush()
        self._tools.sampler.disable()
        self._counters.ask_kernel()
        self._naming.finish(self._backlog.seconds_left)
        self._indexer.close(last, self._target.has_task_events and not self._stopping.is_set())
        self._naming.close()
        self._pruner.finish(self._backlog.seconds_left())
        for request in self._barrier.take():
            request.done.set()

    def summary(self) -> Summary:
        """Returns the counts as of now, with what the drain has yet to write. Never waits."""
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
        return Vitals(
            self._indexer.pause.reason,
            lag_ns,
            retention.size,
            retention.max_size,
            retention.max_age_ns,
            self._supervisor.stalled,
            retention.forecast,
        )

    @property
    def state(self) -> str:
        """A line for `systemctl status`."""
        if reason := self._indexer.pause.reason:
            return f"Paused: {reason}"
        stalled = ", ".join(self._supervisor.stalled)
        return f"Recording {self._target.description}" + (
            f". Stalled: {stalled}" if stalled else ""
        )

    def catch_up(self, need: Need) -> tuple[Summary, str | None]:
        return self._barrier.catch_up(need)

    @contextmanager
    def _unless_out_of_descriptors(self) -> Iterator[None]:
        """Skips the rest of a chore that can be done on a later turn of the loop."""
        try:
            yield
        except OSError as error:
            if not is_out_of_descriptors(error):
                raise
            self._supervisor.note_failure("procfs reader", error)

    def _wait(self) -> bool:
        """Sleeps until there is work. Returns False if it only timed out."""
        ready = readable([self._drain.stored_fd, *self._target.wake_fds], self._wait_ms() / 1000)
        clear_eventfd(self._drain.stored_fd)
        return bool(ready)

    def _wait_ms(self) -> int:
        procfs = self._tools.procfs
        # Multiplexing must be found out early, since a run may be short.
        is_metering = self._tools.sampler.has_counters and self._counter_readings.is_growing
        if procfs.inexact() or is_metering:
            return _INEXACT_WAIT_MS
        has_chores = self._target.needs_polling or procfs.owes_a_rescan or self._unserved
        if has_chores or self._indexer.has_news or not self._tools.probe:
            return _RESCAN_WAIT_MS
        return _IDLE_WAIT_MS

    def _follow(self, progress: Progress) -> None:
        """Brings the tracker up to `progress`, and does what it asks for."""
        self._counters.ask_kernel_if_due(progress)
        if self._counter_readings.take():
            self._tools.sampler.read_counters()
        self._indexer.follow(progress, self._serve_tracker)
        self._serve_tracker()
        with self._unless_out_of_descriptors():
            self._tools.procfs.on_cgroup_migrations(progress.cgroup_migrations)
        if error := self._syncer.error or self._naming.jit.error:
            self._syncer.error = None
            self._indexer.fail(error)

    def _serve_tracker(self) -> None:
        """Captures the code that the tracker has found, and reads from /proc what it lacks."""
        self._unserved.append(requests := self._tracker.take_procfs_requests())
        self._naming.follow_tracker(requests, self._indexer.tracked_ns)
        self._warn_of_budgets(requests.over_budget)
        with self._unless_out_of_descriptors():
            while self._unserved:
                self._target.tend(self._tools, self._tracker.live_pids(), self._unserved[0])
                self._tools.procfs.serve_requests(self._unserved[0])
                self._unserved.popleft()
            if self._page_poller:
                self._page_poller.check_if_due()
            self._crowding.check()

    def _warn_of_budgets(self, pids: set[int]) -> None:
        for pid in pids - self._warned_pids:
            if len(self._warned_pids) < _MAX_WARNINGS:
                self._warned_pids.add(pid)
                log.warning(
                    f"pid {pid} changes its map faster than its budget of {BUDGET_RATE:,} times a "
                    "second. Until it slows down, its data mappings are inexact"
                )

    def _prepare_answers(self, needs: list[Need]) -> None:
        """Brings the index up to the present, for the queries that wait at the barrier."""
        records_followed = self._tools.procfs.records_sent
        self._follow(self._drain.flush())
        with self._unless_out_of_descriptors():
            self._hotplug.check()
            self._skips.check()
            self._read_procfs_for(needs, records_followed)
        self._indexer.commit()

    def _read_procfs_for(self, needs: list[Need], records_followed: int) -> None:
        procfs = self._tools.procfs
        for pid, uid in {(need.pid, need.uid) for need in needs if need.uid}:
            if pid and self._tracker.is_live(pid):
                procfs.identify(pid)
            elif not pid:
                procfs.confirm_owners(uid)
        if self._page_poller and any(need.wants_pfns for need in needs):
            self._page_poller.check()
        self._target.rescan(self._tools, self._tracker.live_pids())
        pids = {need.pid for need in needs if need.pid}
        for _ in range(_MAX_SNAPSHOTS):
            for pid in pids:
                procfs.prepare_answer(pid)
            if procfs.records_sent == records_followed:
                break
            records_followed = procfs.records_sent
            self._follow(self._drain.flush())
            pids &= self._tracker.inexact_pids()
