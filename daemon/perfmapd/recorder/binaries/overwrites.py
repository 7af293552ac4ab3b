"""Notices writes to files that have been captured, since a mapping shows them at once."""

import os
import struct
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

import structlog

from perfmapd.kernel.files.mapped_files import changed_ns, open_mapped
from perfmapd.kernel.files.remote_files import Files
from perfmapd.model.events import Mmap
from perfmapd.model.file_id import FileId
from perfmapd.model.mapping import FOREVER
from perfmapd.model.procmaps import format_path
from perfmapd.native import syscalls
from perfmapd.open_file import OpenFile
from perfmapd.recorder.binaries.images import ImageBook
from perfmapd.store.copies import digest_of
from perfmapd.store.index import BEING_COPIED, Image
from perfmapd.workers.jobs import JobWorker
from perfmapd.workers.loop import LoopWorker
from perfmapd.workers.polling import readable
from perfmapd.workers.supervisor import Importance, Supervisor

CHANGED_WHILE_COPIED = "it was changed while it was copied"
_MAX_WATCHES = 4096  # they come out of the user's fs.inotify.max_user_watches
_MAX_WAITING_WRITES = 1024
_EVENT = struct.Struct("=iIII")  # one of a file has no name
_IN_MODIFY, _IN_CLOSE_WRITE, _IN_IGNORED = 0x2, 0x8, 0x8000

log = structlog.get_logger()


@dataclass
class _Watched:
    mapped: Mmap  # leads to the file again
    image_ids: list[int]
    is_familiar: bool = False


class _Write(NamedTuple):
    watched: _Watched  # as it was then, without the images of later mappings
    heard_ns: int
    is_finished: bool


class OverwriteWatch:
    """Ends an image's names at a write. They return if the writer leaves the content as it was.

    One worker listens, and another compares the contents and calls `on_write`. `on_touch` is called
    at once when a familiar file is written to or deleted.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        files: Files,
        images: ImageBook,
        on_write: Callable[[], None],
        on_touch: Callable[[], None],
    ) -> None:
        self.count = 0  # of files that were written while they were mapped
        self._files, self._images, self._on_write = files, images, on_write
        self._on_touch = on_touch
        self._lock = threading.RLock()
        self._watches: dict[int, _Watched] = {}  # oldest first
        self._by_image: WeakValueDictionary[int, _Watched] = WeakValueDictionary()
        self._uncounted: dict[int, tuple[FileId, int]] = {}  # by image, with when it was heard
        self._listener = LoopWorker(supervisor, "overwrite watch", Importance.VITAL, self._listen)
        self._comparer = JobWorker(supervisor, "overwrite comparer", _MAX_WAITING_WRITES)
        self._fd = -1

    def start(self) -> None:
        try:
            self._fd = syscalls.open_inotify()
        except OSError as error:
            log.warning(
                f"writes to mapped files will go unnoticed: inotify says {error.strerror}. "
                "Raise fs.inotify.max_user_instances"
            )
            return
        os.set_blocking(self._fd, False)
        self._listener.start()
        self._comparer.start()

    def add(self, file: OpenFile, image_id: int, mapped: Mmap) -> None:
        """Watches the file that an image is being copied from."""
        self.catch_up()  # the writes that made this content must not count against it
        try:
            handle = os.open(file.link, os.O_PATH)
            try:
                # Outside the lock, since it may ask a mount's server for permission.
                watch = syscalls.watch_file(self._fd, handle, _IN_MODIFY | _IN_CLOSE_WRITE)
            finally:
                os.close(handle)
        except OSError as error:
            log.debug(f"writes to {format_path(mapped.mapping.backing.path)} go unnoticed: {error}")
            return
        with self._lock, suppress(OSError):
            ids = []
            if earlier := self._watches.pop(watch, None):
                self._end_familiarity(earlier)  # no later event would find it
                ids = [id for id in earlier.image_ids if self._images.get(id)]
            self._watches[watch] = self._by_image[image_id] = _Watched(mapped, [*ids, image_id])
            if len(self._watches) > _MAX_WATCHES:
                syscalls.unwatch_file(self._fd, self._pop_least_needed())

    def _pop_least_needed(self) -> int:
        """Forgets and returns a watch whose images have expired, or else the oldest."""
        watches = self._watches.items()
        idle = (w for w, watched in watches if not any(map(self._images.get, watched.image_ids)))
        watch = next(idle, None) or next(iter(self._watches))
        self._end_familiarity(self._watches.pop(watch))
        return watch

    @property
    def has_news(self) -> bool:
        return bool(self._uncounted)

    def take_mapped(
        self, live_code: Callable[[set[FileId]], Iterable[Mmap]], tracked_ns: int
    ) -> set[int]:
        """Counts and returns the images, of those newly written to, that are mapped.

        A write that the tracker has yet to reach waits for a later call.
        """
        with self._lock:
            written = {id: file for id, (file, ns) in self._uncounted.items() if ns <= tracked_ns}
            self._uncounted = {id: v for id, v in self._uncounted.items() if id not in written}
        if not written:
            return set()
        mapped = set()
        for event in live_code(set(written.values())):
            image = self._images.find(FileId.of(event.mapping.backing).key, event.time_ns)
            if image and image.id in written and image.written_ns != FOREVER:
                mapped.add(image.id)
        self.count += len(mapped)
        return mapped

    def mark_familiar(self, image_id: int) -> bool:
        """Undertakes to call `on_touch` for an image's file. False if it is not being watched."""
        with self._lock:
            if watched := self._by_image.get(image_id):
                watched.is_familiar = True
        return watched is not None

    def catch_up(self) -> None:
        """Reads the events that are queued, and abandons the copies that they have spoilt."""
        with self._lock, suppress(OSError):
            while data := os.read(self._fd, 1 << 16):
                masks: dict[int, int] = {}
                for watch, mask, _, _ in _EVENT.iter_unpack(data):
                    masks[watch] = masks.get(watch, 0) | mask
                for watch, mask in masks.items():
                    self._take_event(watch, mask)

    def _end_familiarity(self, watched: _Watched) -> None:
        if watched.is_familiar:
            watched.is_familiar = False
            self._on_touch()

    def _take_event(self, watch: int, mask: int) -> None:
        if not (watched := self._watches.get(watch)):
            return
        self._end_familiarity(watched)
        if mask & _IN_IGNORED:
            del self._watches[watch]
        if mask & _IN_MODIFY:
            for id in watched.image_ids:
                self._images.abandon_copy(id, CHANGED_WHILE_COPIED)
        if mask & (_IN_MODIFY | _IN_CLOSE_WRITE):
            write = _Write(watched, time.monotonic_ns(), bool(mask & _IN_CLOSE_WRITE))
            device = watched.mapped.mapping.backing.device
            if not self._comparer.submit(device, partial(self._compare, write)):
                self._mark(write, self._images_of(watched), write.heard_ns, unchanged=set())

    def _listen(self) -> None:
        readable([self._fd], None)
        self.catch_up()

    def _images_of(self, watched: _Watched) -> list[Image]:
        known = filter(None, map(self._images.get, list(watched.image_ids)))
        return [image for image in known if image.file or image.problem == BEING_COPIED]

    def _compare(self, write: _Write) -> None:
        """Finds out when the file was written, and whether its content is what it was.

        A write through a shared mapping shows only as a close, and so does touch(1).
        """
        images, mapped = self._images_of(write.watched), write.watched.mapped
        if not write.is_finished and all(image.written_ns != FOREVER for image in images):
            return
        written_ns, unchanged, device = write.heard_ns, set(), mapped.mapping.backing.device
        try:
            with suppress(OSError), self._files.open(device, open_mapped, mapped) as file:
                written_ns = min(written_ns, changed_ns(file.stat()))
                if write.is_finished and any(image.file for image in images):
                    digest = digest_of(file)
                    unchanged = {i.id for i in images if i.file and i.file.endswith(digest)}
        finally:
            self._mark(write, images, written_ns, unchanged)

    def _mark(
        self, write: _Write, images: list[Image], written_ns: int, unchanged: set[int]
    ) -> None:
        """Ends the names of these images, and restores those of the unchanged."""
        with self._lock:
            for image in images:
                if image.id in unchanged:
                    self._images.set_written(image.id, FOREVER)
                    continue
                if image.written_ns == FOREVER:
                    self._images.set_written(image.id, written_ns)
                    file = FileId.of(write.watched.mapped.mapping.backing)
                    self._uncounted[image.id] = file, write.heard_ns
                if write.is_finished and image.id in write.watched.image_ids:
                    write.watched.image_ids.remove(image.id)  # for good
        self._on_write()
