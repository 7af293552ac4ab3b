"""Feeds the journal to the tracker, and the tracker's facts to the present segment."""

import time
from collections.abc import Callable

from perfmapd.maps.tracker import Tracker
from perfmapd.native.drain import Drain, Progress
from perfmapd.recorder.collector import Collector
from perfmapd.store.index import file_key
from perfmapd.store.summary import Setup, Summary, Totals
from perfmapd.store.writer import SegmentWriter, StoreWriter
from perfmapd.times import SECOND

SEGMENT_NS = 900 * SECOND
SEGMENT_BYTES = 32 << 20
_QUIET_COMMIT_NS, _BUSY_COMMIT_NS = SECOND, SECOND // 5
_EVENTS_A_COMMIT = 10_000  # bounds the facts that wait in memory
_COLLECTOR_PATIENCE_SECONDS = 30


class Ledger:
    """For the tracker's thread, but for `committed` and `summarise`."""

    def __init__(
        self,
        store: StoreWriter,
        drain: Drain,
        tracker: Tracker,
        collector: Collector,
        setup: Setup,
        count: Callable[[Progress], Totals],
    ) -> None:
        self._store, self._drain, self._tracker, self._collector = store, drain, tracker, collector
        self._count = count
        self._uncommitted = 0
        self._segment = store.new_segment()
        self._progress = drain.flush(self._segment.samples_fd, self._segment.journal_fd)
        self._tracked_ns = now_ns = self._progress.journalled_ns
        self.committed = Summary(setup, self._segment.number, 0, now_ns, now_ns, 0, Totals())
        self._begin(self._segment)

    def _begin(self, segment: SegmentWriter) -> None:
        self._segment, self._progress = segment, self._progress._replace(sample_bytes=0)
        wall_offset_ns = time.time_ns() - time.monotonic_ns()
        self.committed = self.summarise(self._progress)._replace(
            wall_offset_ns=wall_offset_ns, started_ns=self._tracked_ns
        )
        segment.open_index(
            self._tracker.take_facts(), self._collector.images.take(), self.committed
        )

    def summarise(self, progress: Progress) -> Summary:
        return self.committed._replace(
            tracked_ns=self._tracked_ns,
            sample_bytes=progress.sample_bytes,
            totals=self._store.earlier_totals.plus(self._count(progress)),
        )

    def follow(self, progress: Progress, between_commits: Callable[[], None] | None = None) -> None:
        """Track all that the journal held at `progress`, however long that takes."""
        self._progress = progress
        for events, last_ns in self._segment.follow_journal(progress.journal_bytes):
            self._tracker.apply(events)
            self._tracked_ns = max(self._tracked_ns, last_ns)
            self._uncommitted += len(events)
            if self._uncommitted >= _EVENTS_A_COMMIT:
                self.commit()
                if between_commits:
                    between_commits()
        self._tracked_ns = max(self._tracked_ns, progress.journalled_ns)

    @property
    def has_news(self) -> bool:
        return self._uncommitted > 0

    def commit(self) -> None:
        summary = self.summarise(self._progress)
        self._segment.index.commit(
            self._tracker.take_facts(), self._collector.images.take(), summary
        )
        self.committed, self._uncommitted = summary, 0

    def commit_if_due(self) -> None:
        progress, committed = self._progress, self.committed
        wait_ns = _BUSY_COMMIT_NS if self._uncommitted else _QUIET_COMMIT_NS
        is_old = self._tracked_ns - committed.started_ns >= SEGMENT_NS
        if is_old or progress.sample_bytes + progress.journal_bytes >= SEGMENT_BYTES:
            self._rotate()
        elif (
            progress.sample_bytes != committed.sample_bytes
            or self._tracked_ns - committed.tracked_ns >= wait_ns
        ):
            self.commit()

    def _rotate(self) -> None:
        following = self._store.new_segment()
        self.close(self._drain.flush(following.samples_fd, following.journal_fd))
        self._tracker.checkpoint()
        in_use = {file_key(mapping.backing) for mapping in self._tracker.live_code()}
        self._collector.images.checkpoint(in_use, self.committed.started_ns)
        self._begin(following)

    def close(self, last: Progress) -> None:
        self.follow(last)
        self._collector.request(self._tracker.take_code())
        self._collector.wait(_COLLECTOR_PATIENCE_SECONDS)
        self.commit()
        self._segment.close()
