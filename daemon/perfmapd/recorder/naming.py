"""The workers that gather what names and unwinds addresses: binaries, JIT symbols and rules."""

import time
from collections.abc import Callable
from functools import partial

import structlog

from perfmapd.config import Config
from perfmapd.kernel.files.remote_files import Files
from perfmapd.model.facts import ProcfsRequests
from perfmapd.native.unwinder import Unwinder
from perfmapd.recorder.binaries.capture import BinaryCapture
from perfmapd.recorder.binaries.debug_finder import DebugFinder
from perfmapd.recorder.binaries.debug_search import DebugSearch
from perfmapd.recorder.jit.watch import JitWatch
from perfmapd.recorder.sources import Sources
from perfmapd.recorder.unwind.backpressure import Backpressure
from perfmapd.recorder.unwind.code_table import CodeTable
from perfmapd.recorder.unwind.rule_server import RuleServer
from perfmapd.store.binary_store import BinaryStore
from perfmapd.store.retention.limits import Retention
from perfmapd.store.writer import StoreWriter
from perfmapd.tracker.tracker import Tracker
from perfmapd.workers.supervisor import Supervisor

_RECOGNISING_SECONDS = 1.0

log = structlog.get_logger()


class Naming:
    """Owns those workers. `wait` is for any thread, and the rest for the tracker's."""

    def __init__(
        self,
        supervisor: Supervisor,
        config: Config,
        sources: Sources,
        tracker: Tracker,
        store: StoreWriter,
        binary_store: BinaryStore,
        retention: Retention,
    ) -> None:
        drain, sampler, probe = sources.drain, sources.sampler, sources.probe
        self.runtimes = sources.runtimes
        self._supervisor, self._sampler, self._tracker = supervisor, sampler, tracker
        self._files = files = Files(partial(supervisor.note_failure, "file helper"))
        self._code_table = code_table = CodeTable(Unwinder(drain))
        on_frames = code_table.unwinder.forget_rules
        finder = DebugFinder(files, binary_store, config.debug_dir, on_frames, log.debug)
        self._search = DebugSearch(supervisor, finder)
        self.jit = JitWatch(
            supervisor,
            drain,
            files,
            binary_store,
            retention,
            self._search,
            store.jit_symbols_path,
            tracker.is_live,
            on_images=code_table.add_images,
            infers_unmaps=probe is None,
            is_read=lambda pid: any(runtime.names_code_of(pid) for runtime in self.runtimes),
        )
        self.capture = BinaryCapture(
            supervisor,
            drain,
            files,
            binary_store,
            self._search,
            self.jit.request,
            self.runtimes,
            sampler.plan.samples_kernel,
            with_bpf=probe is not None,
        )
        code_table.unwinder.start(walks=sampler.plan.checks_stacks)
        self._rule_server = RuleServer(
            supervisor,
            code_table,
            self.capture,
            binary_store,
            finder.with_frames,
            self.jit.unwind_record,
            self.runtimes,
        )

    def start_capture(self) -> None:
        self.capture.start()
        self.jit.start()
        self._search.start()

    def start_unwinding(self) -> None:
        """Starts serving the unwinder. The events must be open: their rings decide how."""
        sampler = self._sampler
        self.capture.kernel_code.listen()  # only now, so that its rings take none of their room
        self._rule_server.start(sampler.stacks.rate if sampler.stacks else 0)
        if sampler.plan.checks_stacks and sampler.has_fallback_events:
            pressure_fd = self._code_table.unwinder.pressure_fd
            Backpressure(self._supervisor, sampler, pressure_fd).start()

    def discover_runtimes(self) -> None:
        """Waits a moment for running programs' files to be opened, since some may be runtimes."""
        deadline = time.monotonic() + _RECOGNISING_SECONDS
        self.capture.wait(_RECOGNISING_SECONDS, for_copies=False)
        for runtime in self.runtimes:
            if runtime.discover(self._tracker.live_pids(), deadline):
                self._rule_server.prepare()

    def follow_tracker(self, requests: ProcfsRequests, tracked_ns: int) -> None:
        """Passes on the code that the tracker has learnt of from /proc, and has lost."""
        self.capture.kernel_code.follow()
        self.capture.request(self._tracker.take_code())
        if overwritten := self.capture.overwrites.take_mapped(self._tracker.live_code, tracked_ns):
            self._code_table.withdraw(overwritten)
        self._code_table.update(self._tracker, requests, tracked_ns)

    def do_chores(self, has_new_segment: bool) -> None:
        """Does what is periodic here, on the tracker's wakeups, which cost less than more would."""
        self.capture.take_notices()
        self.capture.retry(self._tracker.live_code, at_once=has_new_segment)
        self.capture.poll_kernel()
        self._files.end_idle()
        if has_new_segment:
            for runtime in self.runtimes:
                runtime.forget_binaries(lambda id: self.capture.images.get(id) is not None)

    def wait(self, deadline: float, pid: int | None) -> str | None:
        """Waits until all that has run so far can be named. On a timeout, returns a note."""
        note = None
        if not self.capture.wait(deadline - time.monotonic()):
            note = "some binaries are still being copied, and give no names yet"
        if not self.jit.wait(deadline - time.monotonic(), pid):
            note = note or "some perf maps or jitdumps are still being read, and give no names yet"
        if not self._search.wait(deadline - time.monotonic()):
            note = note or "some debug files are still being copied, and give no names yet"
        return note

    def finish(self, seconds_left: Callable[[], float]) -> None:
        """Gives the workers the time that is left to finish, and counts what they leave undone."""
        self.capture.finish(seconds_left())
        if not self.jit.wait(seconds_left(), is_last=True):
            self.jit.counts.refused += 1
            log.warning("some perf maps or jitdumps were not read to their end")
        self._search.finish(seconds_left())

    def close(self) -> None:
        """Ends the helper processes."""
        self._rule_server.close()
        for runtime in self.runtimes:
            runtime.close()
        self._files.close()
