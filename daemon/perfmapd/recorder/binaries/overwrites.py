"""Notices writes to files that have been secured, since a mapping shows them at once."""

import os
import queue
import select
import struct
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import structlog

from perfmapd.kernel.files.mapped_files import open_mapped
from perfmapd.model.events import Mmap
from perfmapd.model.file_id import FileId
from perfmapd.model.mapping import FOREVER
from perfmapd.native import syscalls
from perfmapd.recorder.binaries.images import ImageBook
from perfmapd.store.binary_store import digest_of
from perfmapd.store.index import BEING_COPIED

CHANGED_WHILE_COPIED = "it was changed while it was copied"
_MAX_WATCHES = 4096  # they come out of the user's fs.inotify.max_user_watches
_EVENT = struct.Struct("=iIII")  # one of a file has no name
_IN_MODIFY, _IN_CLOSE_WRITE, _IN_IGNORED = 0x2, 0x8, 0x8000

log = structlog.get_logger()


@dataclass
class _Watched:
    mapped: Mmap  # leads to the file again
    image_ids: list[int]


class _Write(NamedTuple):
    watched: _Watched  # as it was then, without the images of later mappings
    heard_ns: int
    is_finished: bool


class OverwriteWatch:
    """A write ends an image's names. They return if the writer leaves the content as it was.

    One thread listens, and another compares the contents and calls `on_write`.
    """

    def __init__(self, images: ImageBook, on_write: Callable[[], None]) -> None:
        self.count = 0  # of files that were written while they were mapped
        self._images, self._on_write = images, on_write
        self._lock = threading.Lock()
        self._watches: dict[int, _Watched] = {}  # oldest first
        self._uncounted: set[int] = set()
        self._writes: queue.SimpleQueue[_Write] = queue.SimpleQueue()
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
        threading.Thread(target=self._listen, name="overwrites", daemon=True).start()
        threading.Thread(target=self._compare_forever, name="compare", daemon=True).start()

    def add(self, fd: int, image_id: int, mapped: Mmap) -> None:
        self.catch_up()  # the writes that made this content must not count against it
        with self._lock, suppress(OSError):
            watch = syscalls.watch_file(self._fd, fd, _IN_MODIFY | _IN_CLOSE_WRITE)
            earlier = self._watches.pop(watch, None)
            ids = [id for id in earlier.image_ids if self._images.get(id)] if earlier else []
            self._watches[watch] = _Watched(mapped, [*ids, image_id])
            if len(self._watches) > _MAX_WATCHES:
                syscalls.unwatch_file(self._fd, self._least_needed())

    def _least_needed(self) -> int:
        """Forgets a watch whose images have expired, or else the oldest."""
        watches = self._watches.items()
        idle = (w for w, watched in watches if not any(map(self._images.get, watched.image_ids)))
        del self._watches[watch := next(idle, None) or next(iter(self._watches))]
        return watch

    def take_mapped(self, live_code: Iterable[Mmap]) -> set[int]:
        """Counts and returns the images, of those written since the last call, that are mapped."""
        if not self._uncounted:
            return set()
        with self._lock:
            written, self._uncounted = self._uncounted, set()
        keys = {image.key for image in map(self._images.get, written) if image}
        mapped = set()
        for event in live_code:
            if (key := FileId.of(event.mapping.backing).key) in keys:
                image = self._images.find(key, event.time_ns)
                if image and image.id in written and image.written_ns != FOREVER:
                    mapped.add(image.id)
        self.count += len(mapped)
        return mapped

    def catch_up(self) -> None:
        """Reads the events that are queued, and abandons the copies that they have spoilt."""
        with self._lock, suppress(OSError):
            while data := os.read(self._fd, 1 << 16):
                masks: dict[int, int] = {}
                for watch, mask, _, _ in _EVENT.iter_unpack(data):
                    masks[watch] = masks.get(watch, 0) | mask
                for watch, mask in masks.items():
                    self._take_event(watch, mask)

    def _take_event(self, watch: int, mask: int) -> None:
        if not (watched := self._watches.get(watch)):
            return
        if mask & _IN_IGNORED:
            del self._watches[watch]
        if mask & _IN_MODIFY:
            for id in watched.image_ids:
                self._images.abandon_copy(id, CHANGED_WHILE_COPIED)
        if mask & (_IN_MODIFY | _IN_CLOSE_WRITE):
            self._writes.put(_Write(watched, time.monotonic_ns(), bool(mask & _IN_CLOSE_WRITE)))

    def _listen(self) -> None:
        poller = select.poll()
        poller.register(self._fd, select.POLLIN)
        while poller.poll():
            self.catch_up()

    def _compare_forever(self) -> None:
        while True:
            self._take_write(*self._writes.get())

    def _take_write(self, watched: _Watched, heard_ns: int, is_finished: bool) -> None:
        """A write through a shared mapping is told only by its close, and so is a `data_sample`."""
        known = filter(None, map(self._images.get, list(watched.image_ids)))
        images = [image for image in known if image.file or image.problem == BEING_COPIED]
        if not is_finished and all(image.written_ns != FOREVER for image in images):
            return
        written_ns, unchanged = heard_ns, set()
        with suppress(OSError), open(open_mapped(watched.mapped), "rb") as file:
            found = os.fstat(file.fileno())
            written_ns = min(heard_ns, found.st_ctime_ns - time.time_ns() + time.monotonic_ns())
            if is_finished and any(image.file for image in images):
                digest = digest_of(file)
                unchanged = {i.id for i in images if i.file and i.file.endswith(digest)}
        with self._lock:
            for image in images:
                if image.id in unchanged:
                    self._images.set_written(image.id, FOREVER)
                    continue
                if image.written_ns == FOREVER:
                    self._images.set_written(image.id, written_ns)
                    self._uncounted.add(image.id)
                if is_finished and image.id in watched.image_ids:
                    watched.image_ids.remove(image.id)  # for good
        self._on_write()
