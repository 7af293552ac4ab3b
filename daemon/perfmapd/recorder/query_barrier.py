"""Brings the store up to the present before a live question is answered."""

import os
import queue
import threading
import time
from typing import NamedTuple

from perfmapd.native.drain import Drain
from perfmapd.query.context import Need
from perfmapd.recorder.binaries.capture import BinaryCapture
from perfmapd.recorder.binaries.debug_search import DebugSearch
from perfmapd.recorder.indexer import Indexer
from perfmapd.recorder.jit.watch import JitWatch
from perfmapd.store.summary import Summary
from perfmapd.times import SECOND, format_duration

_TIMEOUT_SECONDS = 2.0
_FRESH_NS = SECOND // 10


class BarrierRequest(NamedTuple):
    need: Need
    done: threading.Event


class _Settled(NamedTuple):
    """A catching up after which nothing was left to do."""

    need: Need
    summary: Summary
    changes: tuple[int, ...]


class QueryBarrier:
    """`catch_up` is for the clients' threads, and `take` for the tracker's."""

    def __init__(
        self,
        drain: Drain,
        indexer: Indexer,
        capture: BinaryCapture,
        jit: JitWatch,
        search: DebugSearch,
        hears_of_every_change: bool,
    ) -> None:
        self._drain, self._indexer = drain, indexer
        self._capture, self._jit, self._search = capture, jit, search
        self._hears_of_every_change = hears_of_every_change
        self._requests: queue.SimpleQueue[BarrierRequest] = queue.SimpleQueue()
        self._settled: _Settled | None = None

    def take(self) -> list[BarrierRequest]:
        return [self._requests.get() for _ in range(self._requests.qsize())]

    def _changes(self) -> tuple[int, ...]:
        """These counts rise with whatever could alter a map or a name."""
        return self._drain.progress().news, self._jit.commits, self._capture.images.changes

    def _still_holds(self, settled: _Settled, need: Need) -> bool:
        if need != settled.need or time.monotonic_ns() - settled.summary.tracked_ns > _FRESH_NS:
            return False
        # The JIT watch brings the drain up to the present too.
        return self._jit.wait(_FRESH_NS / SECOND, need.pid) and self._changes() == settled.changes

    def catch_up(self, need: Need) -> tuple[Summary, str | None]:
        if (settled := self._settled) and self._still_holds(settled, need):
            return settled.summary, None
        deadline, before = time.monotonic() + _TIMEOUT_SECONDS, self._changes()
        has_caught_up, summary = self._request(need, deadline), self._indexer.committed
        holds = f"this holds up to mono:{summary.tracked_ns}"
        if not has_caught_up:
            behind = format_duration(time.monotonic_ns() - summary.tracked_ns)
            return summary, f"the recorder is {behind} behind; {holds}"
        if reason := self._indexer.pause.reason:
            return summary, f"storing is paused ({reason}); {holds}"
        note = self._wait_for_names(need, deadline)
        if (after := self._changes())[1:] != before[1:]:
            # What has just been found is checked against the map as of the finding.
            self._request(Need(), deadline + _TIMEOUT_SECONDS / 4)
        elif self._hears_of_every_change and need.is_of_a_map and not note and after == before:
            self._settled = _Settled(need, summary, after)
        return summary, note

    def _wait_for_names(self, need: Need, deadline: float) -> str | None:
        note = None
        if not self._capture.wait(deadline - time.monotonic()):
            note = "some binaries are still being secured, and give no names yet"
        if not self._jit.wait(deadline - time.monotonic(), need.pid):
            note = note or "some perf maps or jitdumps are still being read, and give no names yet"
        if not self._search.wait(deadline - time.monotonic()):
            note = note or "some debug files are still being secured, and give no names yet"
        return note

    def _request(self, need: Need, deadline: float) -> bool:
        self._requests.put(request := BarrierRequest(need, threading.Event()))
        os.eventfd_write(self._drain.stored_fd, 1)  # which wakes the tracker
        return request.done.wait(max(deadline - time.monotonic(), 0))
