"""Holds a state directory, and adds segments to the recording in it."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from perfmapd.errors import PerfmapdError
from perfmapd.maps.events import Event
from perfmapd.maps.facts import Facts
from perfmapd.store import database, layout
from perfmapd.store.blocks import scan_blocks
from perfmapd.store.index import Image, IndexWriter
from perfmapd.store.journal import read_events
from perfmapd.store.recording import Recording
from perfmapd.store.summary import Summary, Totals


class SegmentWriter:
    """The drain writes to the descriptors; the tracker reads the journal and fills the index."""

    def __init__(self, directory: Path, number: int) -> None:
        self.number = number
        self._folder = layout.segment_folder(directory, number)
        self._folder.mkdir(mode=0o700)
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
        self.samples_fd = os.open(self._folder / layout.SAMPLES, flags, 0o600)
        self.journal_fd = os.open(self._folder / layout.JOURNAL, flags, 0o600)
        self._journal_read = 0

    def open_index(self, facts: Facts, images: list[Image], summary: Summary) -> None:
        """Readers see the segment from here on, starting with this checkpoint."""
        self.index = IndexWriter(self._folder / layout.INDEX)
        self.index.commit(facts, images, summary)

    def follow_journal(self, size: int) -> Iterator[tuple[list[Event], int]]:
        """The blocks not yet read, each with the time of its last event."""
        for block in scan_blocks(self.journal_fd, self._journal_read, size):
            self._journal_read = block.end
            yield read_events(self.journal_fd, block), block.header.last_ns

    def close(self) -> None:
        for fd in (self.samples_fd, self.journal_fd):
            os.fsync(fd)
            os.close(fd)
        self.index.close()


class StoreWriter:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock()
            try:
                layout.check_format(directory)
            except FileNotFoundError:
                layout.write_marker(directory)
            for name in (layout.SEGMENTS, layout.BINARIES, layout.LISTINGS):
                (directory / name).mkdir(mode=0o700, exist_ok=True)
        except (PermissionError, FileExistsError, NotADirectoryError) as error:
            cause = error.strerror if isinstance(error, PermissionError) else "not a directory"
            raise PerfmapdError(
                f"cannot keep a recording in {directory}: {cause}.\n"
                "Name a directory that you can write to with --state-dir."
            ) from None
        self._earlier = self._latest = max(layout.segment_numbers(directory), default=0)
        self.listings_path = layout.listings_path(directory, self._earlier + 1)
        database.remove(self.listings_path)  # a run that failed to begin may have left one
        with Recording(directory) as recording:
            latest = next(recording.newest_first(), None)
            self.earlier_totals = latest.totals() if latest else Totals()

    def _lock(self) -> None:
        flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        self._lock_fd = fd = os.open(self.directory / layout.LOCK, flags, 0o600)
        if not layout.take_lock(fd):
            holder = os.pread(fd, 16, 0).decode(errors="replace").strip()
            os.close(fd)
            raise PerfmapdError(
                f"{self.directory} is locked by another recorder (pid {holder or 'unknown'}).\n"
                "Stop that one, or name another directory with --state-dir."
            )
        os.pwrite(fd, b"%-15d\n" % os.getpid(), 0)

    def new_segment(self) -> SegmentWriter:
        self._latest += 1
        return SegmentWriter(self.directory, self._latest)

    def discard_run(self) -> None:
        """Remove the segments of a run that failed to begin."""
        for number in range(self._earlier + 1, self._latest + 1):
            shutil.rmtree(layout.segment_folder(self.directory, number), ignore_errors=True)

    def close(self) -> None:
        os.close(self._lock_fd)
