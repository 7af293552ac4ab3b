"""Feeds the journal to the tracker, and the tracker's facts to the present segment.

When storing fails there is no segment. The tracker goes on from a journal in memory, so the next
segment can begin with a checkpoint as any other does.
"""

import errno
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

import structlog

from perfmapd.errors import is_out_of_descriptors
from perfmapd.model.events import ClockSync, Event, Snapshot
from perfmapd.model.facts import Facts
from perfmapd.native.drain import Drain, Files, Progress
from perfmapd.recorder.backlog import Backlog
from perfmapd.recorder.binaries.capture import BinaryCapture
from perfmapd.recorder.pause import Pause
from perfmapd.store import database, layout
from perfmapd.store.binary_store import BinaryStore
from perfmapd.store.index import IndexWriter
from perfmapd.store.journal_reader import SCRATCH_BYTES, Journal
from perfmapd.store.retention.limits import Retention
from perfmapd.store.summary import Crowding, Ending, Loss, Setup, Summary, with_loss, write_summary
from perfmapd.store.totals import Totals
from perfmapd.store.writer import SegmentWriter, StoreWriter
from perfmapd.times import SECOND
from perfmapd.tracker.tracker import Tracker
from perfmapd.workers import heartbeat

SEGMENT_NS = 900 * SECOND
SEGMENT_BYTES = 32 << 20  # of either kind of block
_BYTES_A_CHECKPOINT = 50
# Retention drops whole segments, so each is a small part of its limits.
_SEGMENTS_IN_SIZE, _SEGMENTS_IN_AGE = 12, 4
_MAX_CLOCK_SYNCS = 16
_SAME_OFFSET_NS = 1_000_000
_QUIET_COMMIT_NS, _BUSY_COMMIT_NS = 30 * SECOND, SECOND // 5
_EVENTS_A_COMMIT = 10_000  # bounds the facts that wait in memory
_BYTES_AN_EVENT = 512  # of a storm or of slices, whose facts are packed
_CAPTURE_SECONDS, _LAST_CAPTURE_SECONDS = 30, 5  # to wait for a segment's binaries as it ends
_MIN_ROOM = 512 << 10

log = structlog.get_logger()


def _present_clock_sync() -> ClockSync:
    """Reads the clocks, as nearly at once as a few tries allow."""
    clocks = (time.CLOCK_MONOTONIC, time.CLOCK_REALTIME, time.CLOCK_BOOTTIME, time.CLOCK_MONOTONIC)
    readings = ([*map(time.clock_gettime_ns, clocks)] for _ in range(5))
    now_ns, wall_ns, uptime_ns, _ = min(readings, key=lambda reading: reading[-1] - reading[0])
    return ClockSync(now_ns, wall_ns - now_ns, uptime_ns - now_ns)


def _mappings_in(events: list[Event]) -> int:
    return sum([len(event.mappings) for event in events if type(event) is Snapshot])


def _explain_stacks(before: Totals, after: Totals) -> None:
    """Logs why the stacks between two commits were cut, if any were."""
    too_deep = after.too_deep_stacks - before.too_deep_stacks
    for count, fate in (
        (too_deep, "were cut: they are deeper than --stack-size"),
        (
            after.truncated_stacks - before.truncated_stacks - too_deep,
            "were cut: a frame has no unwind rule, or a caller is not in code",
        ),
        (
            after.fallback_stacks - before.fallback_stacks,
            "followed frame pointers: their copies or their rules could not be had in time",
        ),
    ):
        if count > 0:
            log.debug(f"{count} stacks {fate}")


class Indexer:
    """Commits the tracker's facts, and begins and ends segments.

    For the tracker's thread. Others may read its attributes, and call `summarise`.
    """

    def __init__(
        self,
        store: StoreWriter,
        binary_store: BinaryStore,
        retention: Retention,
        drain: Drain,
        tracker: Tracker,
        backlog: Backlog,
        capture: BinaryCapture,
        setup: Setup,
        count: Callable[[Progress], Totals],
        cycle_ns: Callable[[], float | None],
        crowded: Callable[[], Sequence[Crowding]],
        may_rotate: Callable[[], bool],
    ) -> None:
        self.pause = Pause()
        self._store, self._binary_store, self._retention = store, binary_store, retention
        self._drain, self._tracker, self._capture, self._count = drain, tracker, capture, count
        self._backlog, self._cycle_ns, self._crowded = backlog, cycle_ns, crowded
        self._may_rotate = may_rotate
        self._segment: SegmentWriter | None = None
        self._is_index_whole = False  # no facts have been dropped since the segment began
        self._has_lost_files = self._is_rotation_due = False
        self._has_grown = False  # since the segment's size was last checked
        self._uncommitted = 0  # events, or their like in mappings and packed bytes
        self._committed_wait_bytes = self._last_size = 0
        # As the segment began: its own size, and the bytes of binaries that the run had added.
        self._checkpoint_bytes = self._added_before = 0
        self._clock_syncs = [_present_clock_sync()]
        self._journal = Journal.in_memory()
        self._progress = drain.flush()
        self.tracked_ns = now_ns = self._progress.journalled_ns
        self.committed = Summary(
            setup, store.run, self._clock_syncs, now_ns, now_ns, 0, Totals(), is_whole_job=False
        )
        self._rotate()
        if self.pause.error and not store.has_segments:
            raise self.pause.error
        if not self._segment:
            drain.flush(Files(journal_fd=self._journal.fd))

    def summarise(self, progress: Progress) -> Summary:
        """Returns the segment's summary, brought up to `progress`."""
        totals = self._store.earlier_totals.plus(self._count(progress))
        losses = self.committed.losses
        if lost := Counter(totals.lost) - Counter(self.committed.totals.lost):
            since_ns = self.committed.tracked_ns
            until_ns = max(since_ns, progress.journalled_ns)
            losses = with_loss(losses, Loss(since_ns, until_ns, dict(lost)))
        return self.committed._replace(
            clock_syncs=self._clock_syncs,
            tracked_ns=self.tracked_ns if self._is_index_whole else self.committed.tracked_ns,
            sample_bytes=progress.sample_bytes,
            totals=totals,
            losses=losses,
            cycle_ns=self._cycle_ns(),
            crowded=self._crowded(),
            wait_threshold_ns=progress.waits.threshold_ns,
        )

    def follow(self, progress: Progress, between_commits: Callable[[], None] | None = None) -> None:
        """Tracks all that the journal held at `progress`."""
        self._progress = progress
        if progress.error == errno.ENOBUFS:
            self.fail(OSError(progress.error, "the disk has fallen too far behind"))
        elif progress.error:
            self.fail(OSError(progress.error, os.strerror(progress.error)))
        for events, header in self._backlog.follow(self._journal, progress.journal_bytes):
            self._tracker.apply(events)
            heartbeat.beat()
            self.tracked_ns = max(self.tracked_ns, min(header.last_ns, progress.journalled_ns))
            self._drain.note_tracked(self.tracked_ns)
            packed = header.plain_size // _BYTES_AN_EVENT
            self._uncommitted += max(len(events), _mappings_in(events), packed)
            if self._uncommitted >= _EVENTS_A_COMMIT:
                self.commit()
                # A segment cannot end until the tracker has caught up.
                if self._is_large() and not self._retention.has_room_for(self._size()):
                    self.fail(OSError("map events have outrun the tracker, and filled max_size"))
                    self._is_index_whole = False
                if between_commits:
                    between_commits()
        self.tracked_ns = max(self.tracked_ns, progress.journalled_ns)
        self._drain.note_tracked(self.tracked_ns)

    def fail(self, error: Exception) -> None:
        """Pauses storing, until the cause of the error has passed."""
        if self._segment:
            self._drain.halt()
            self.pause.begin(error)

    @property
    def followed_bytes(self) -> int:
        return self._journal.read_bytes

    @property
    def has_news(self) -> bool:
        return self._uncommitted > 0

    def _take_facts(self) -> Facts:
        facts, self._uncommitted = self._tracker.take_facts(), 0
        for clock_sync in facts.clock_syncs:
            step_ns = clock_sync.wall_offset_ns - self._clock_syncs[-1].wall_offset_ns
            if abs(step_ns) >= _SAME_OFFSET_NS:
                self._clock_syncs = [*self._clock_syncs[-2 * _MAX_CLOCK_SYNCS :], clock_sync]
        return facts

    def commit(self) -> None:
        """Stores the tracker's facts in the segment's index. During a pause they are dropped."""
        had_news, facts, segment = self.has_news, self._take_facts(), self._segment
        if not segment or not self._is_index_whole:
            return
        summary, images = self.summarise(self._progress), self._capture.images.take()
        self._binary_store.need((image.file for image in images if image.file), segment.number)
        try:
            path = segment.folder / layout.INDEX
            segment.index = segment.index or IndexWriter(path, self._retention.log_bytes)
            segment.index.commit(facts, images, summary)
        except database.ERRORS as error:
            self._is_index_whole = False
            self.fail(error)
            return
        if self._has_new_blocks():
            self._store.syncer.hurry()
        elif had_news or images:
            self._store.syncer.stay_alert()
        _explain_stacks(self.committed.totals, summary.totals)
        self.committed, self._has_grown = summary, True
        self._committed_wait_bytes = self._progress.wait_bytes

    def _has_new_blocks(self) -> bool:
        written = self._progress.sample_bytes, self._progress.wait_bytes
        return written != (self.committed.sample_bytes, self._committed_wait_bytes)

    def end_segment_if_deleted(self) -> bool:
        """Has a new segment begun if files of the present one have gone. Returns whether so."""
        self._has_lost_files = bool(self._segment and self._segment.has_lost_files())
        return self._has_lost_files

    def commit_if_due(self, may_resume: bool) -> bool:
        """Commits, ends the segment or ends a pause, if due. True if a segment has begun."""
        if self.pause.error:
            return self._tend_pause(may_resume)
        if self._has_lost_files or self._is_old():
            self._is_rotation_due = True
        else:
            if self._is_commit_due():
                self.commit()
            if self._has_grown:  # in a flood, it is `follow` that commits
                self._has_grown = False
                self._is_rotation_due |= self._is_full()
        may_rotate = self._is_rotation_due and not self.pause.error and self._may_rotate()
        return may_rotate and self._rotate()

    def _is_commit_due(self) -> bool:
        has_changes = self.has_news or self._capture.images.has_changes
        wait_ns = _BUSY_COMMIT_NS if has_changes else _QUIET_COMMIT_NS
        return self._has_new_blocks() or self.tracked_ns - self.committed.tracked_ns >= wait_ns

    def _is_old(self) -> bool:
        longest_ns = SEGMENT_NS
        if max_age_ns := self._retention.max_age_ns:
            longest_ns = min(longest_ns, max(max_age_ns // _SEGMENTS_IN_AGE, SECOND))
        return self.tracked_ns - self.committed.started_ns >= longest_ns

    def _is_full(self) -> bool:
        progress = self._progress
        # One user's flood must not have everybody's checkpoint stored over and over.
        max_journal_bytes = max(SEGMENT_BYTES, _BYTES_A_CHECKPOINT * self._checkpoint_bytes)
        return (
            max(progress.sample_bytes, progress.wait_bytes) >= SEGMENT_BYTES
            or progress.journal_bytes >= max_journal_bytes
            or self._is_large()
            or len(self._clock_syncs) > _MAX_CLOCK_SYNCS
        )

    def _size(self) -> int:
        try:
            self._last_size = layout.size_of(self._segment.folder) if self._segment else 0
        except OSError as error:
            if not is_out_of_descriptors(error):
                raise
        return self._last_size

    def _is_large(self) -> bool:
        """Tells whether the segment, with the binaries that it brought, should end for its size.

        It may always grow to twice its checkpoint.
        """
        size = self._size() + self._binary_store.added - self._added_before if self._segment else 0
        return size > max(self._retention.max_size // _SEGMENTS_IN_SIZE, 2 * self._checkpoint_bytes)

    def _tend_pause(self, may_resume: bool) -> bool:
        """Keeps the drain on a small journal in memory. Returns True if storing has resumed."""
        progress = self._progress
        if self._segment or progress.error or progress.journal_bytes > SCRATCH_BYTES // 8:
            journal = Journal.in_memory()
            last = self._drain.flush(Files(journal_fd=journal.fd))
            self._leave(last, Ending.PAUSED)
            self._enter(journal)
            # The queue may have filled again during that flush. A segment that began now would be
            # dated from then, so wait for the drain's next progress.
            may_resume &= last.error != errno.ENOBUFS
        self.commit()
        if not self.pause.is_check_due():
            return False
        self._count_late()
        room = _MIN_ROOM + 2 * self._checkpoint_bytes
        may_end = may_resume and self.pause.may_end()
        return may_end and self._store.has_room(room) and self._rotate()

    def _count_late(self) -> None:
        """Stores the totals during a pause, when there is no segment to hold them."""
        with suppress(OSError):
            self._store.count_late(self.summarise(self._progress).totals)

    def _first_summary(self, progress: Progress) -> Summary:
        now_ns, summary = max(self.tracked_ns, progress.journalled_ns), self.summarise(progress)
        return summary._replace(
            clock_syncs=self._clock_syncs[-1:],
            started_ns=now_ns,
            tracked_ns=now_ns,
            sample_bytes=0,
            wait_threshold_ns=0,
            losses=(),
            earlier_samples=summary.totals.samples,
        )

    def _rotate(self) -> bool:
        """Ends the segment or the pause, and begins a segment. Returns whether that worked."""
        self._has_lost_files = self._is_rotation_due = False
        try:
            following = self._store.new_segment(self._first_summary(self._progress))
        except OSError as error:
            self.pause.begin(error)
            return False
        last = self._drain.flush(following.files)
        with suppress(OSError):  # should we die before it has an index, this is all there is
            write_summary(following.folder, self._first_summary(last))
        was_paused, before_ns = not self._segment, self.committed.started_ns
        self._leave(last, Ending.CONTINUED)
        if was_paused:
            self.pause.end()
        self._tracker.checkpoint()
        in_use = {file.key for file in self._tracker.mapped_files()}
        self._capture.images.checkpoint(in_use, before_ns)
        self.committed = self._first_summary(last)
        self._segment, self._is_index_whole = following, True
        self._clock_syncs = self._clock_syncs[-1:]
        self._enter(following.journal)
        self.commit()
        self._binary_store.segment = following.number
        self._checkpoint_bytes, self._added_before = self._size(), self._binary_store.added
        return not self.pause.error

    def _enter(self, journal: Journal) -> None:
        """Begins to follow a new journal, to which the drain has just turned."""
        self._journal = journal
        self._progress = self._progress._replace(
            sample_bytes=0,
            journal_bytes=0,
            wait_bytes=0,
            error=0,
            waits=self._progress.waits._replace(threshold_ns=0),
        )

    def _leave(
        self, last: Progress, ending: Ending, capture_seconds: float = _CAPTURE_SECONDS
    ) -> None:
        """Closes the journal that the drain has finished with, and its segment if it has one."""
        if segment := self._segment:  # the syncer has turned to the next, and the waits may be long
            self._store.syncer.add(segment.folder / layout.SAMPLES)
        self.follow(last)
        self.commit()
        if not segment:
            self._journal.close()
            return
        self._store.syncer.add(database.log_of(segment.folder / layout.INDEX))
        self._capture.request(self._tracker.take_code())
        self._capture.wait(min(capture_seconds, self._backlog.seconds_left()))
        self.commit()
        # A drain whose queue has filled stored nothing after the journal's end. The pause may have
        # begun much later, if this thread was waiting for the disk too.
        was_stored_until_pause = self.pause.error and last.error != errno.ENOBUFS
        summary = self.summarise(last)._replace(
            ending=Ending.PAUSED if self.pause.error else ending,
            history_bytes=segment.index.usage if segment.index else (),
            ended_ns=max(self.tracked_ns, self.pause.since_ns if was_stored_until_pause else 0),
        )
        try:
            self._store.close_segment(segment, summary)
        except OSError as error:
            self.fail(error)
        self._segment, self._is_index_whole = None, False

    def close(self, last: Progress, is_whole_job: bool) -> None:
        self.committed = self.committed._replace(is_whole_job=is_whole_job)
        self._leave(last, Ending.STOPPED, _LAST_CAPTURE_SECONDS)
        if self.pause.error:
            self._count_late()
        with suppress(OSError):
            self._store.syncer.sync()
