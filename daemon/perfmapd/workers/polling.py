"""Waits for descriptors to become readable."""

import os
import select
from collections.abc import Iterable
from contextlib import suppress

from perfmapd.workers import heartbeat


def readable(fds: Iterable[int], seconds: float | None = 0) -> list[int]:
    """Returns those that are readable, after waiting so long for any to be. None is for ever."""
    poller = select.poll()
    for fd in fds:
        poller.register(fd, select.POLLIN)
    with heartbeat.waiting():
        ready = poller.poll(None if seconds is None else max(seconds, 0) * 1000)
    return [fd for fd, _ in ready]


def clear_eventfd(fd: int) -> None:
    """Resets a non-blocking eventfd, whether or not it has been written to."""
    with suppress(BlockingIOError):
        os.eventfd_read(fd)
