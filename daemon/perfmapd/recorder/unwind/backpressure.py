"""Turns to frame pointers for a while when copying stacks costs samples, or is about to."""

import os
import time

import structlog

from perfmapd.kernel import system
from perfmapd.kernel.perf.sampler import Sampler
from perfmapd.native.syscalls import Role
from perfmapd.workers import heartbeat
from perfmapd.workers.loop import LoopWorker
from perfmapd.workers.polling import readable
from perfmapd.workers.supervisor import Importance, Supervisor

SHORTEST_SECONDS, LONGEST_SECONDS = 0.25, 8.0
_POLL_SECONDS, _POLLING_SHARE = 0.2, 0.002
_BEARABLE_LOSS = 0.005

log = structlog.get_logger()


class Backpressure:
    """Switches between the events that copy stacks and their fallback events."""

    def __init__(self, supervisor: Supervisor, sampler: Sampler, pressure_fd: int) -> None:
        self._sampler, self._pressure_fd = sampler, pressure_fd
        self._worker = LoopWorker(supervisor, "backpressure", Importance.VITAL, self._step)
        self._seconds = 0.0  # of the last turn to frame pointers

    def start(self) -> None:
        self._worker.start(prepare=system.raise_thread_priority)

    def _step(self) -> None:
        resumed = time.monotonic()
        self._wait_for_pressure()
        try:
            self._sampler.use_fallback_events(True)
            if not self._seconds:
                log.info(
                    "stacks are coming too fast to copy, so some follow frame pointers instead. "
                    "`status` counts them. Lower --freq or --stack-size, or raise --ring-size"
                )
            is_lasting = time.monotonic() - resumed < self._seconds + 2 * _POLL_SECONDS
            longer = min(max(2 * self._seconds, SHORTEST_SECONDS), LONGEST_SECONDS)
            self._seconds = longer if is_lasting else SHORTEST_SECONDS
            heartbeat.sleep(self._seconds)
            os.eventfd_write(self._pressure_fd, 1)  # so that clearing it cannot wait
            os.eventfd_read(self._pressure_fd)
        finally:
            self._sampler.use_fallback_events(False)

    def _wait_for_pressure(self) -> None:
        """Returns when the drain finds a ring half full, or the kernel drops too many samples."""
        rate = self._sampler.stacks.rate if self._sampler.stacks else 0
        lost, seconds = None, _POLL_SECONDS
        while True:
            began, before = time.thread_time(), lost
            lost = self._sampler.lost()[Role.SAMPLES]
            if before is not None and lost - before > max(_BEARABLE_LOSS * rate * seconds, 1):
                return
            seconds = max(_POLL_SECONDS, (time.thread_time() - began) / _POLLING_SHARE)
            if readable([self._pressure_fd], seconds):
                return
