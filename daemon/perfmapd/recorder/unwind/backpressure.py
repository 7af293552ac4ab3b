"""Turns to frame pointers for a while when copying stacks costs samples, or is about to."""

import os
import select
import time

import structlog

from perfmapd.kernel import system
from perfmapd.kernel.perf.sampler import Sampler
from perfmapd.native.syscalls import Role

SHORTEST_SECONDS, LONGEST_SECONDS = 0.25, 8.0
_LOOK_SECONDS, _LOOKING_SHARE = 0.2, 0.002
_BEARABLE_LOSS = 0.005

log = structlog.get_logger()


def _wait_for_pressure(sampler: Sampler, pressure_fd: int, rate: float) -> None:
    """The drain tells of a ring that is half full. Of what the kernel drops, nothing tells."""
    poller, lost, seconds = select.poll(), None, _LOOK_SECONDS
    poller.register(pressure_fd, select.POLLIN)
    while True:
        began, before, lost = time.thread_time(), lost, sampler.lost()[Role.SAMPLES]
        if before is not None and lost - before > max(_BEARABLE_LOSS * rate * seconds, 1):
            return
        seconds = max(_LOOK_SECONDS, (time.thread_time() - began) / _LOOKING_SHARE)
        if poller.poll(1000 * seconds):
            return


def relieve_forever(sampler: Sampler, pressure_fd: int, rate: float) -> None:
    system.raise_thread_priority()
    seconds = 0.0
    while True:
        resumed = time.monotonic()
        _wait_for_pressure(sampler, pressure_fd, rate)
        sampler.use_fallback_events(True)
        if not seconds:
            log.info(
                "stacks are coming too fast to copy, so some follow frame pointers instead. "
                "`status` counts them. Lower --freq or --stack-size, or raise --ring-size"
            )
        is_lasting = time.monotonic() - resumed < seconds + 2 * _LOOK_SECONDS
        seconds = min(max(2 * seconds * is_lasting, SHORTEST_SECONDS), LONGEST_SECONDS)
        time.sleep(seconds)
        os.eventfd_write(pressure_fd, 1)  # so that clearing it cannot wait
        os.eventfd_read(pressure_fd)
        sampler.use_fallback_events(False)
