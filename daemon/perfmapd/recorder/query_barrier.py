"""Brings the store up to the present before a live query is answered."""

import os
import queue
import threading
import time
from typing import NamedTuple

from perfmapd.native.drain import Drain
from perfmapd.query.context import Need
from perfmapd.recorder.indexer import Indexer
from perfmapd.recorder.naming import Naming
from perfmapd.recorder.waits.watch import WaitWatch
from perfmapd.store.summary import Summary
from perfmapd.times import SECOND, format_duration

_TIMEOUT_SECONDS, _SCAN_SECONDS = 2.0, 5.0
_FRESH_NS = SECOND // 10
_MAX_REQUESTS = 1024


class BarrierRequest(NamedTuple):
    """A query that waits for the tracker."""

    need: Need
    done: threading.Event


class _Changes(NamedTuple):
    """Counts that rise with whatever could alter a map or a name."""

    events: int
    jit_commits: int
    images: int


class _QuietPass(NamedTuple):
    """A pass through the barrier during which nothing changed, so the next query may reuse it."""

    need: Need
    summary: Summary
    changes: _Changes


class QueryBarrier:
    """Where queries wait for the tracker.

    `catch_up` is for the clients' threads, and `take` for the tracker's.
    """

    def __init__(
        self,
        drain: Drain,
        indexer: Indexer,
        naming: Naming,
        waits: WaitWatch | None,
        hears_of_every_change: bool,
    ) -> None:
        self._drain, self._indexer, self._naming = drain, indexer, naming
        self._waits = waits
        self._hears_of_every_change = hears_of_every_change
        self._requests: queue.Queue[BarrierRequest] = queue.Queue(_MAX_REQUESTS)
        self._quiet: _QuietPass | None = None

    def take(self) -> list[BarrierRequest]:
        return [self._requests.get() for _ in range(self._requests.qsize())]

    def _changes(self) -> _Changes:
        images = self._naming.capture.images
        return _Changes(self._drain.progress().news, self._naming.jit.commits, images.changes)

    def _still_holds(self, quiet: _QuietPass, need: Need) -> bool:
        if need != quiet.need or time.monotonic_ns() - quiet.summary.tracked_ns > _FRESH_NS:
            return False
        # The JIT watch brings the drain up to the present too.
        has_caught_up = self._naming.jit.wait(_FRESH_NS / SECOND, need.pid)
        return has_caught_up and self._changes() == quiet.changes

    def catch_up(self, need: Need) -> tuple[Summary, str | None]:
        """Waits for the store to hold all up to now. If it is slow to, a note says so."""
        if (quiet := self._quiet) and self._still_holds(quiet, need):
            return quiet.summary, None
        waits = self._waits if need.wants_waits else None
        has_waits = not waits or waits.catch_up(_SCAN_SECONDS)
        deadline, before = time.monotonic() + _TIMEOUT_SECONDS, self._changes()
        has_caught_up, summary = self._request(need, deadline), self._indexer.committed
        holds = f"this holds up to mono:{summary.tracked_ns}"
        if not has_caught_up:
            behind = format_duration(time.monotonic_ns() - summary.tracked_ns)
            return summary, f"the recorder is {behind} behind; {holds}"
        if reason := self._indexer.pause.reason:
            return summary, f"storing is paused ({reason}); {holds}"
        note = self._naming.wait(deadline, need.pid)
        if not has_waits:
            note = "some waits that have not ended are still being read, and are missing"
        after = self._changes()
        if after.jit_commits != before.jit_commits or after.images != before.images:
            # What has just been found is checked against the map as of the finding.
            self._request(Need(), deadline + _TIMEOUT_SECONDS / 4)
        elif self._hears_of_every_change and need.is_of_a_map and not note and after == before:
            self._quiet = _QuietPass(need, summary, after)
        return summary, note

    def _request(self, need: Need, deadline: float) -> bool:
        try:
            self._requests.put_nowait(request := BarrierRequest(need, threading.Event()))
        except queue.Full:
            return False
        os.eventfd_write(self._drain.stored_fd, 1)  # which wakes the tracker
        return request.done.wait(max(deadline - time.monotonic(), 0))
