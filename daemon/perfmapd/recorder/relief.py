"""Turns to frame pointers for a while when copies of stacks are about to fill a ring."""

import os
import time

import structlog

from perfmapd.kernel import system
from perfmapd.kernel.sampler import Sampler

SHORTEST_SECONDS, LONGEST_SECONDS = 0.25, 8.0

log = structlog.get_logger()


def relieve_forever(sampler: Sampler, strained_fd: int) -> None:
    system.raise_thread_priority()
    seconds, resumed = SHORTEST_SECONDS, None
    while os.eventfd_read(strained_fd):
        sampler.use_stand_ins(True)
        if resumed is None:
            log.info(
                "stacks are coming faster than they are read, so some follow frame pointers "
                "instead. `status` counts them. Lower --freq or --stack-size, or raise --ring-size"
            )
        is_lasting = resumed is not None and time.monotonic() - resumed < seconds
        seconds = min(2 * seconds, LONGEST_SECONDS) if is_lasting else SHORTEST_SECONDS
        time.sleep(seconds)
        os.eventfd_write(strained_fd, 1)  # so that clearing it cannot wait
        os.eventfd_read(strained_fd)
        sampler.use_stand_ins(False)
        resumed = time.monotonic()
