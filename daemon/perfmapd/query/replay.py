"""Feeds a recording's journals through the tracker again. It needs no privileges.

The result is a scratch recording with new indexes and no samples, so that the usual methods can
be asked of it. The original is only read.
"""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from perfmapd import interrupts
from perfmapd.errors import PerfmapdError
from perfmapd.model.events import Event, Overflow
from perfmapd.store import layout
from perfmapd.store.blocks import scan_blocks
from perfmapd.store.index import IndexWriter
from perfmapd.store.journal import decode_events
from perfmapd.store.journal_reader import decode_with_shortcuts, read_events
from perfmapd.store.recording import Recording
from perfmapd.store.segment import Segment
from perfmapd.store.summary import Ending, TargetKind, fixed_fields, write_summary
from perfmapd.tracker.tracker import Tracker

_EVENTS_A_COMMIT = 50_000


def _segments(recording: Recording) -> list[Segment]:
    """Lists the segments that have journals, oldest first."""
    segments = []
    for segment in recording.oldest_first():
        segment.close()
        if (
            segment.summary.setup.target_kind is not TargetKind.IMPORT
            and not segment.summary.is_journal_expired
        ):
            segments.append(segment)
    if not segments:
        raise PerfmapdError(
            f"{recording.directory} has no journal to replay: it is empty, or was imported.\n"
            "Name a recording that perfmapd made, with --state-dir."
        )
    return segments


def _blocks(
    recording: Recording, segment: Segment, decode: Callable[[bytes], list[Event]]
) -> Iterator[list[Event]]:
    """Yields the events of each block of a journal. Damage reads as a loss of events."""
    path = layout.segment_folder(recording.directory, segment.number) / layout.JOURNAL
    summary = segment.summary
    damage = f"{path} is damaged, and the events there count as lost"
    try:
        file = path.open("rb")
    except OSError as error:
        recording.damage.append(f"{path} cannot be read, so its events are lost: {error.strerror}")
        yield [Overflow(summary.started_ns, summary.tracked_ns)]
        return
    with file:
        size = os.fstat(file.fileno()).st_size
        read_bytes, read_ns = 0, summary.started_ns
        for block in scan_blocks(file.fileno(), 0, size):
            if block.offset != read_bytes:
                recording.damage.append(damage)
                yield [Overflow(read_ns, block.header.first_ns)]
            yield read_events(file.fileno(), block, decode)
            read_bytes, read_ns = block.end, block.header.last_ns
        if read_bytes < size and summary.ending:  # otherwise the rest is still being written
            recording.damage.append(damage)
            yield [Overflow(read_ns, max(read_ns, summary.tracked_ns))]


def journal_events(recording: Recording) -> Iterator[Event]:
    """Yields every event, in the order of the journal."""
    for segment in _segments(recording):
        for events in _blocks(recording, segment, decode_events):
            yield from events


def _continues(earlier: Segment, later: Segment) -> bool:
    is_next = earlier.number + 1 == later.number and earlier.summary.run == later.summary.run
    return is_next and earlier.summary.ending is not Ending.PAUSED


def _unbroken_runs(segments: list[Segment]) -> list[list[Segment]]:
    """Groups the segments between whose journals no event is missing."""
    runs: list[list[Segment]] = []
    for segment in segments:
        if runs and _continues(runs[-1][-1], segment):
            runs[-1].append(segment)
        else:
            runs.append([segment])
    return runs


def _replay_run(recording: Recording, segments: list[Segment], scratch: Path) -> None:
    first = segments[0]
    if first.number != first.summary.run:
        recording.damage.append(
            f"the events before segment {first.number} are gone, so the maps of the processes "
            "that were running by then are incomplete"
        )
    tracker = Tracker(first.history.machine)
    for segment in segments:
        folder = layout.segment_folder(scratch, segment.number)
        folder.mkdir(parents=True)
        ending = segment.summary.ending or Ending.STOPPED
        summary = segment.whole_summary()._replace(
            setup=segment.summary.setup._replace(fixed=fixed_fields(first.history.machine.fixed)),
            run=first.number,
            ending=ending,
            format=layout.FORMAT,
            thinned_uids=(),
        )
        tracker.checkpoint()
        with closing(IndexWriter(folder / layout.INDEX)) as index:
            index.commit(tracker.take_facts(), (), summary)
            uncommitted = 0
            for events in _blocks(recording, segment, decode_with_shortcuts):
                tracker.apply(events)
                uncommitted += len(events)
                if uncommitted >= _EVENTS_A_COMMIT:
                    index.commit(tracker.take_facts(), (), summary)
                    uncommitted = 0
            index.commit(tracker.take_facts(), (), summary)
        write_summary(folder, summary)
        segment.close()


@contextmanager
def replayed(recording: Recording) -> Iterator[Path]:
    """Gives the directory of the scratch recording, which is removed afterwards."""
    runs = _unbroken_runs(_segments(recording))
    scratch = Path(tempfile.gettempdir(), f"perfmapd-replay-{os.urandom(6).hex()}")
    with interrupts.draft(scratch):
        scratch.mkdir(mode=0o700)
        layout.write_marker(scratch)
        for segments in runs:
            _replay_run(recording, segments, scratch)
        yield scratch
        interrupts.remove(scratch)
