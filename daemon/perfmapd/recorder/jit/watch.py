"""Follows JIT code. Like the binary capture, it never waits for the tracker."""

import os
import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from perfmapd.kernel import system
from perfmapd.kernel.files.remote_files import Files
from perfmapd.model import events
from perfmapd.model.symbols.jit_symbols import WAKE_NS, JitSymbol
from perfmapd.native.drain import GENERATED, Drain
from perfmapd.native.perf_map_watcher import PerfMapWatcher
from perfmapd.recorder.binaries.debug_search import DebugSearch
from perfmapd.recorder.jit.code_checks import CodeChecks
from perfmapd.recorder.jit.dumps import Dumps, is_marker
from perfmapd.recorder.jit.finder import FinderTools
from perfmapd.recorder.jit.inspector import Inspector
from perfmapd.recorder.jit.perf_maps import PerfMaps
from perfmapd.recorder.jit.programs import Counts, Program, Programs
from perfmapd.recorder.jit.stillness import Stillness
from perfmapd.store.binary_store import BinaryStore
from perfmapd.store.jit_symbol_db import JitSymbolWriter
from perfmapd.store.journal import decode_events
from perfmapd.store.retention.limits import Retention
from perfmapd.workers import heartbeat
from perfmapd.workers.loop import LoopWorker
from perfmapd.workers.pacing import Budget
from perfmapd.workers.polling import clear_eventfd, readable
from perfmapd.workers.supervisor import Importance, Supervisor

# Between two turns, unless there is a backlog. The longer is for when they have been costing much.
_TURN_SECONDS, _LONG_TURN_SECONDS = 0.01, 0.05
_POLL_SECONDS = 0.25  # to store, and to poll jitdumps and what inotify would not take
_ANSWERING_SECONDS = 0.5  # of searching memory, for one query
_MAX_REQUESTS = 16_384
_NAME = "JIT watch"


class _Barrier(NamedTuple):
    pid: int | None
    is_last: bool
    done: threading.Event


class JitWatch:
    """Gathers JIT symbols on a thread of its own. The public methods are for other threads.

    `on_images` is told, with a pid, of the ELF images that are found in that process's memory.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        drain: Drain,
        files: Files,
        binary_store: BinaryStore,
        retention: Retention,
        debug_search: DebugSearch,
        path: Path,
        is_recorded: Callable[[int], bool],
        on_images: Callable[[int, list[JitSymbol]], None],
        infers_unmaps: bool,
        is_read: Callable[[int], bool],
    ) -> None:
        self._supervisor, self._on_images = supervisor, on_images
        self._drain, self._wake_fd = drain, drain.notice_fds[GENERATED]
        self._writer = JitSymbolWriter(path, retention.log_bytes)
        self._programs = programs = Programs(self._writer, binary_store, retention)
        self._watcher = PerfMapWatcher(self._wake_fd, WAKE_NS)
        self._checks = checks = CodeChecks(programs, infers_unmaps)
        self._stillness = Stillness(programs, is_read)
        self._maps = PerfMaps(programs, checks, self._stillness, self._watcher, is_recorded)
        self._dumps = Dumps(files, programs, checks)
        self._tools = FinderTools(files, binary_store, debug_search)
        self._inspectors: dict[Program, Inspector] = {}
        self._reading, self._searching = Budget(0.25, 10), Budget(0.02, 1)
        self._turns = Budget(0.02, 0.5)
        self._requests: queue.Queue[list[events.Mmap] | _Barrier] = queue.Queue(_MAX_REQUESTS)
        self._barriers: list[_Barrier] = []  # that wait for a backlog to be read
        self._poll_at = 0.0
        self._needs_restoring = False
        self._worker = LoopWorker(supervisor, _NAME, Importance.VITAL, self._step)
        self._watcher_worker = LoopWorker(
            supervisor,
            "perf-map watcher",
            Importance.VITAL,
            self._watcher.run,
            self._watcher.busy_since_ns,
        )

    @property
    def counts(self) -> Counts:
        return self._programs.counts

    @property
    def commits(self) -> int:
        return self._writer.commits

    @property
    def error(self) -> Exception | None:
        """Why names cannot be stored at present."""
        return self._programs.error

    @property
    def uncaptured(self) -> int:
        return self._tools.uncaptured + self._tools.debug_search.uncaptured

    def start(self) -> None:
        self._maps.note_leftovers()
        self._watcher_worker.start(prepare=system.raise_thread_priority)
        self._worker.start()

    def request(self, code: list[events.Mmap]) -> None:
        """Follows mappings that are not of ELF files, and of which the drain does not tell us."""
        if not self._submit(code):
            self.counts.skipped += len(code)

    def wait(self, seconds: float, pid: int | None = None, is_last: bool = False) -> bool:
        """Waits until all that has been written so far is stored. False on a timeout or a stall."""
        barrier = _Barrier(pid, is_last, threading.Event())
        if self._worker.is_stalled or not self._submit(barrier):
            return False
        with heartbeat.waiting():
            return barrier.done.wait(max(seconds, 0))

    def restore_if_deleted(self) -> bool:
        """Has the JIT symbols written out again if their file has gone. True if that is news."""
        is_news = not self._needs_restoring
        if is_deleted := self._writer.is_deleted:
            self._needs_restoring = True
            os.eventfd_write(self._wake_fd, 1)
        return is_deleted and is_news

    def unwind_record(self, pid: int, address: int) -> tuple[int, int, bytes] | None:
        """Returns the start, size and .eh_frame of the function that a jitdump last put there.

        None if that one came with no .eh_frame. It knows only what has been read so far.
        """
        program = self._programs.live.get(pid)
        return self._dumps.unwind_records.find(program, address) if program else None

    def _submit(self, request: list[events.Mmap] | _Barrier) -> bool:
        try:
            self._requests.put_nowait(request)
        except queue.Full:
            return False
        os.eventfd_write(self._wake_fd, 1)
        return True

    def _step(self) -> None:
        heartbeat.sleep(self._reading.seconds_to_wait())
        self._sleep()
        requests = [self._requests.get() for _ in range(self._requests.qsize())]
        barriers = [request for request in requests if isinstance(request, _Barrier)]
        code = [event for request in requests if isinstance(request, list) for event in request]
        self._barriers += barriers
        try:
            with self._turns.spending():
                self._take_turn(code, barriers)
        except Exception:
            self.counts.refused += 1
            self._release_barriers()
            raise
        if self._is_behind:
            return
        self._release_barriers()
        if self._needs_restoring:
            with self._supervisor.guard(_NAME):
                if self._writer.is_deleted:
                    self._writer.restore()
                self._needs_restoring = False
        if not barriers:
            time.sleep(_LONG_TURN_SECONDS if self._turns.seconds_to_wait() else _TURN_SECONDS)

    def _release_barriers(self) -> None:
        if self._barriers:
            self._programs.commit()
        if any(barrier.is_last for barrier in self._barriers):
            self._worker.stop()
            self._watcher_worker.stop()
            self._watcher.look(is_last=True)
            self._writer.close()
        while self._barriers:
            self._barriers.pop().done.set()

    @property
    def _is_behind(self) -> bool:
        return self._maps.is_behind or self._dumps.is_behind

    def _sleep(self) -> None:
        now = time.monotonic()
        dues = [i.due_ns / 1e9 for i in self._inspectors.values() if i.due_ns is not None]
        waits = [max(min(dues) - now, self._searching.seconds_to_wait())] if dues else []
        if (due_ns := self._stillness.due_ns) is not None:
            waits.append(due_ns / 1e9 - now)
        if self._maps.is_watching or self._dumps.is_watching or self._writer.has_news:
            waits.append(0 if self._is_behind else self._poll_at - now)
        for fd in readable([self._wake_fd, *self._programs.exits], min(waits, default=None)):
            if program := self._programs.exits.get(fd):
                program.has_exited = True
        clear_eventfd(self._wake_fd)

    def _take_turn(self, code: list[events.Mmap], barriers: list[_Barrier]) -> None:
        """Reads what has been written and mapped since the last turn.

        Files are measured before notices are read, so that every exec before a write is known.
        """
        programs, now = self._programs, time.monotonic()
        exited = set(programs.exited())
        is_polling = now >= self._poll_at
        if barriers or exited or is_polling:
            self._poll_at = now + _POLL_SECONDS if is_polling else self._poll_at
            if barriers or exited or self._maps.is_watching:
                self._watcher.look()
            self._dumps.measure()
        self._maps.take_observations()
        if barriers or exited or self._is_behind:
            self._drain.glance()
        self._take_notices(code)
        self._maps.claim()
        self._adopt_begun()
        for barrier in barriers:
            if program := programs.live.get(barrier.pid or 0):
                self._maps.seek(program, at_once=True)
        if not exited.issuperset(programs.exited()):  # some were gone when we first heard of them
            self._watcher.look()
        if self._maps.take_observations():  # of the files that have just been found
            self._drain.glance()
            self._take_notices([])
        programs.end_exited()
        self._drop_ended()
        with self._reading.spending():
            self._maps.read_on()
            self._dumps.read_on()
        self._checks.check({barrier.pid for barrier in barriers})
        self._inspect(bool(barriers))
        self._stillness.look()
        if is_polling or self._is_behind:
            with self._reading.spending():
                programs.commit()

    def _take_notices(self, code: list[events.Mmap]) -> None:
        notices = self._drain.take_notices(GENERATED)
        stream = [*(decode_events(notices) if notices else ()), *code]
        if code:
            stream.sort(key=lambda event: event.time_ns)
        for event in stream:
            if isinstance(event, events.Fork):
                self._programs.on_fork(event.pid, event.parent_pid, event.time_ns)
            elif isinstance(event, events.Exec):
                self._programs.on_exec(event.pid, event.time_ns)
            elif isinstance(event, events.Mmap):
                self._on_mmap(event)
            elif isinstance(event, events.Seen):
                self._on_seen(event)
            self._adopt_begun()

    def _on_seen(self, event: events.Seen) -> None:
        program = self._programs.live.get(event.pid)
        if program and event.time_ns >= program.symbol_table.since_ns:
            self._inspectors[program].on_seen(event)
            self._maps.seek(program)

    def _on_mmap(self, event: events.Mmap) -> None:
        if not (program := self._programs.find_or_begin(event.pid, event.tid, event.time_ns)):
            return
        self._adopt_begun()
        if is_marker(event.mapping.backing):
            self._dumps.on_marker(program, event)
        else:
            self._programs.on_mmap(program, event)
            self._inspectors[program].on_mmap(event)
            self._checks.on_mmap(program)
            self._maps.seek(program)

    def _adopt_begun(self) -> None:
        while self._programs.begun:
            program = self._programs.begun.pop(0)
            add_symbols = partial(self._add_images, program)
            self._inspectors[program] = inspector = Inspector(
                self._tools, program, add_symbols, self._stillness
            )
            if program.parent and (of_parent := self._inspectors.get(program.parent)):
                inspector.own_files |= of_parent.own_files
            self._drain.spot(program.pid, inspector.round)
            self._maps.seek(program, at_once=True)
            self._dumps.on_begun(program)

    def _add_images(self, program: Program, images: list[JitSymbol]) -> None:
        self._on_images(program.pid, images)
        self._programs.add_symbols(program, images)

    def _drop_ended(self) -> None:
        while self._programs.ended:
            program = self._programs.ended.pop()
            del self._inspectors[program]
            self._dumps.on_ended(program)
            self._checks.on_ended(program)
            if not self._maps.is_following(program):
                self._stillness.drop(program)
            if program.pid not in self._programs.live:
                self._drain.spot(program.pid, 0)

    def _inspect(self, is_asked: bool) -> None:
        now_ns = time.monotonic_ns()
        deadline = time.monotonic() + (_ANSWERING_SECONDS if is_asked else 0)
        for program, inspector in list(self._inspectors.items()):
            if (due_ns := inspector.due_ns) is None or (due_ns > now_ns and not is_asked):
                continue
            if self._searching.seconds_to_wait() and time.monotonic() >= deadline:
                break
            with self._searching.spending():
                inspector.visit(is_asked)
            self._drain.spot(program.pid, inspector.round, inspector.needs_steady_watch)
            self._inspectors[program] = self._inspectors.pop(program)  # to the back of the queue
