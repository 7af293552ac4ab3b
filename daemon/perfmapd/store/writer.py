"""Holds a state directory, and adds segments to the recording in it."""

import os
import shutil
import sqlite3
import stat
import tempfile
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path

from perfmapd.errors import PerfmapdError
from perfmapd.native.drain import Files
from perfmapd.store import database, layout
from perfmapd.store.extent import read_extent, write_newest, write_oldest
from perfmapd.store.index import IndexWriter
from perfmapd.store.journal_reader import Journal
from perfmapd.store.recording import Recording
from perfmapd.store.summary import LaterFormatError, Summary, read_summary, write_summary
from perfmapd.store.syncer import Syncer, sync
from perfmapd.store.totals import Totals


class SegmentWriter:
    """The open files of a new segment. If they cannot be made, nothing is left behind."""

    def __init__(self, directory: Path, number: int, summary: Summary) -> None:
        self.number = number
        self.folder = folder = layout.segment_folder(directory, number)
        self.index: IndexWriter | None = None
        folder.mkdir(mode=0o700)
        flags = os.O_RDWR | os.O_CREAT | os.O_EXCL
        with ExitStack() as undo:
            undo.callback(shutil.rmtree, folder, ignore_errors=True)
            self._names = [layout.SAMPLES, layout.JOURNAL, layout.MAP_STACKS]
            self._names += [layout.WAITS] * bool(summary.setup.wait_source)
            self._fds: list[int] = []
            for name in self._names:
                self._fds.append(os.open(folder / name, flags, 0o600))
                undo.callback(os.close, self._fds[-1])
            self.files = Files(*self._fds)
            self.journal = Journal(self.files.journal_fd)
            write_summary(folder, summary)
            undo.pop_all()

    def has_lost_files(self) -> bool:
        """Tells whether someone has deleted any of the segment's files."""
        paths = [self.folder / name for name in (*self._names, layout.SUMMARY)]
        if self.index:
            paths += [self.folder / layout.INDEX, database.log_of(self.folder / layout.INDEX)]
        return not all(os.access(path, os.F_OK) for path in paths)

    def close(self, summary: Summary) -> None:
        """Closes the files. The summary goes last, since its ending vouches for the rest."""
        with ExitStack() as stack:
            stack.callback(sync, self.folder / layout.SUMMARY)
            stack.callback(write_summary, self.folder, summary)
            if self.index:
                stack.callback(self.index.close)
            for fd in self._fds:
                stack.callback(os.close, fd)
                stack.callback(os.fsync, fd)


def _make_private(folder: Path) -> None:
    if (mode := folder.stat().st_mode) & 0o077 and not mode & stat.S_ISVTX:
        with suppress(PermissionError):  # it is another's, or its file system has no modes
            folder.chmod(0o700)


class StoreWriter:
    """The one writer of a state directory, which it locks. For the tracker's thread."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._last_closed: tuple[int, Summary] | None = None
        self.repairs, self._lock_fd = 0, -1
        try:
            self._lay_out()
        except (PermissionError, FileExistsError, NotADirectoryError) as error:
            cause = error.strerror if isinstance(error, PermissionError) else "not a directory"
            raise PerfmapdError(
                f"cannot keep a recording in {directory}: {cause}.\n"
                "Name a directory that you can write to with --state-dir."
            ) from None
        numbers = layout.segment_numbers(directory)
        self._earlier = self._latest = max(numbers, default=0)
        extent = read_extent(directory) if numbers else None
        self._oldest = extent.oldest if extent else min(numbers, default=1)
        if not extent:
            self._write_extent()
        self.jit_symbols_path = layout.jit_symbols_path(directory, self._earlier + 1)
        database.remove(self.jit_symbols_path)  # a run that failed to begin may have left one
        self.run = self._earlier + 1
        self.syncer = Syncer()
        self.syncer.add(directory, directory.parent)
        self.earlier_totals = self._mend()

    def _lay_out(self) -> None:
        """Makes whatever is missing of the directory, its lock, its marker and its folders."""
        directory = self.directory
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self._holds_lock():
            self._lock()
        try:
            is_marked = layout.check_format(directory) == layout.FORMAT
        except FileNotFoundError:
            is_marked = False
        if not is_marked:
            layout.write_marker(directory)
        for name in (layout.SEGMENTS, layout.BINARIES, layout.JIT_SYMBOLS):
            (directory / name).mkdir(mode=0o700, exist_ok=True)
            _make_private(directory / name)
        # Someone else's directory, such as /tmp, is left as it is.
        if all(name in layout.NAMES for name in os.listdir(directory)):
            _make_private(directory)

    def _write_extent(self) -> None:
        write_oldest(self.directory, self._oldest)
        write_newest(self.directory, self._latest)

    def repair(self) -> None:
        """Makes again what has been deleted of the layout, and counts that in `repairs`.

        Raises PerfmapdError if another recorder has taken the directory meanwhile.
        """
        needed = (layout.MARKER, layout.SEGMENTS, layout.BINARIES, layout.JIT_SYMBOLS)
        is_whole = all(os.access(self.directory / name, os.F_OK) for name in needed)
        if not (is_whole and self._holds_lock()):
            self._lay_out()
            self.syncer.add(self.directory, self.directory.parent)
            self.repairs += 1
        if extent := read_extent(self.directory):
            self._oldest = extent.oldest
        else:  # written as it was, it shows the deleted segments as missing
            self._write_extent()

    @property
    def is_lock_deleted(self) -> bool:
        return self._lock_fd < 0 or os.fstat(self._lock_fd).st_nlink == 0

    def _holds_lock(self) -> bool:
        if self._lock_fd < 0:
            return False
        try:
            found = os.lstat(self.directory / layout.LOCK)
        except FileNotFoundError:
            return False
        return os.path.samestat(found, os.fstat(self._lock_fd))

    def _mend(self) -> Totals:
        """Ends the segments that a crash left open, and returns the totals of the last."""
        with Recording(self.directory, holds_lock=True) as recording:
            latest = list(islice(recording.newest_first(), 2))  # both are open as one turns
        if recording.later_formats:  # its totals, and the binaries that it needs, are not known
            raise LaterFormatError(max(recording.later_formats.values()))
        for segment in latest:
            folder = layout.segment_folder(self.directory, segment.number)
            if read_summary(folder) != segment.summary:
                with suppress(*database.ERRORS):
                    write_summary(folder, segment.summary)
                    database.close(database.edit(folder / layout.INDEX))
        if not latest:
            return Totals()
        with suppress(sqlite3.Error):
            symbol_tables = layout.jit_symbols_path(self.directory, latest[0].summary.run)
            database.close(database.edit(symbol_tables))
        self._last_closed = latest[0].number, latest[0].summary
        return latest[0].summary.totals

    def _lock(self) -> None:
        flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
        fd = os.open(self.directory / layout.LOCK, flags, 0o600)
        if not layout.take_lock(fd):
            holder = os.pread(fd, 16, 0).decode(errors="replace").strip()
            os.close(fd)
            raise PerfmapdError(
                f"{self.directory} is locked by another recorder (pid {holder or 'unknown'}).\n"
                "Stop that one, or name another directory with --state-dir."
            )
        if self._lock_fd >= 0:
            os.close(self._lock_fd)
        self._lock_fd = fd
        os.pwrite(fd, b"%-15d\n" % os.getpid(), 0)

    @property
    def has_segments(self) -> bool:
        return self._last_closed is not None

    def new_segment(self, summary: Summary) -> SegmentWriter:
        self.repair()
        segment = SegmentWriter(self.directory, self._latest + 1, summary)
        self._latest += 1
        write_newest(self.directory, self._latest)
        folder = segment.folder
        self.syncer.add(folder / layout.SUMMARY, folder, folder.parent)
        logs = map(database.log_of, (folder / layout.INDEX, self.jit_symbols_path))
        names = layout.SAMPLES, layout.MAP_STACKS, layout.WAITS
        self.syncer.follow([*(folder / name for name in names), *logs])
        return segment

    def close_segment(self, segment: SegmentWriter, summary: Summary) -> None:
        self._last_closed = segment.number, summary
        with suppress(FileNotFoundError):  # someone has deleted its folder
            segment.close(summary)

    def count_late(self, totals: Totals) -> None:
        """Stores the counts of what is lost in the last segment, while no segment is open."""
        if self._last_closed:
            number, summary = self._last_closed
            folder = layout.segment_folder(self.directory, number)
            write_summary(folder, summary._replace(totals=totals))
            self.syncer.add(folder / layout.SUMMARY)

    def has_room(self, size: int) -> bool:
        """Tells whether so many bytes fit, by trying: statvfs knows no quotas or file limits."""
        with suppress(OSError), tempfile.TemporaryFile(dir=self.directory) as file:
            if layout.free_space(self.directory) >= size:
                os.posix_fallocate(file.fileno(), 0, size)
                return True
        return False

    def discard_run(self) -> None:
        """Removes the segments of a run that failed to begin."""
        write_newest(self.directory, self._earlier)
        for number in range(self._earlier + 1, self._latest + 1):
            shutil.rmtree(layout.segment_folder(self.directory, number), ignore_errors=True)

    def close(self) -> None:
        os.close(self._lock_fd)
