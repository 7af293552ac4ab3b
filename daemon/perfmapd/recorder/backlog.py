"""Bounds how far the tracker may fall behind, and how long a run may take to end.

The drain's budgets keep most floods from the tracker. This is for the rest, such as forks on every
CPU at once. What is given up counts as lost, and /proc then settles every map.
"""

import math
import time
from collections.abc import Iterator

import structlog

from perfmapd.model.events import Event, Overflow
from perfmapd.native.blocks import BlockHeader
from perfmapd.store.journal_reader import Journal

# A backlog is given up once it has taken this much CPU time, if so many events are still left.
_LONGEST_SECONDS, _MANY_EVENTS = 10.0, 1_000_000
# From the request to stop: until events are no longer tracked, and until files are not waited for.
_TRACKING_SECONDS, _WAITING_SECONDS = 2.0, 3.0
_FEW_EVENTS = 2000  # are tracked even then
_MIN_SECONDS = 0.25  # that a worker is given, however late it is
_UNHURRIED_SECONDS = 30.0

log = structlog.get_logger()


class Backlog:
    """Reads the journal for the tracker. `hurry` is for any thread."""

    def __init__(self) -> None:
        self.untracked = 0  # events
        self._stopped_at = math.inf

    def hurry(self) -> None:
        """Starts the countdown to the end of the run."""
        self._stopped_at = min(self._stopped_at, time.monotonic())

    @property
    def is_out_of_time(self) -> bool:
        return time.monotonic() > self._stopped_at + _TRACKING_SECONDS

    def seconds_left(self) -> float:
        """Returns how long a worker may still be waited for."""
        left = self._stopped_at + _WAITING_SECONDS - time.monotonic()
        return min(max(left, _MIN_SECONDS), _UNHURRIED_SECONDS)

    def follow(self, journal: Journal, size: int) -> Iterator[tuple[list[Event], BlockHeader]]:
        """Yields the events of each block not yet read, or a loss in the place of the last ones."""
        blocks, began = journal.unread_blocks(size), time.thread_time()
        left = sum(block.header.items for block in blocks)
        for number, block in enumerate(blocks):
            is_hopeless = left > _MANY_EVENTS and time.thread_time() > began + _LONGEST_SECONDS
            if is_hopeless or (self.is_out_of_time and left > _FEW_EVENTS):
                first_ns = min(later.header.first_ns for later in blocks[number:])
                last_ns = max(later.header.last_ns for later in blocks[number:])
                journal.skip(blocks[-1])
                self._count(left)
                yield [Overflow(first_ns, last_ns)], blocks[-1].header._replace(last_ns=last_ns)
                return
            left -= block.header.items
            yield journal.read(block), block.header

    def _count(self, events: int) -> None:
        if not self.untracked:
            log.warning(
                "map events have come faster than they can be tracked. Some are left out, and "
                "`status` counts them as untracked"
            )
        self.untracked += events
