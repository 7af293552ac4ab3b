"""Notices writes to files that have been secured, since a mapping shows them at once."""

import os
import struct
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

import structlog

from perfmapd.kernel.mapped_files import open_mapped
from perfmapd.maps.events import Mmap
from perfmapd.maps.file_id import FileId
from perfmapd.maps.mapping import FOREVER
from perfmapd.native import syscalls
from perfmapd.recorder.images import ImageBook
from perfmapd.store.vault import digest_of

_MOST_WATCHES = 4096  # they come out of the user's fs.inotify.max_user_watches
_EVENT = struct.Struct("=iIII")  # one of a file has no name
_IN_MODIFY, _IN_CLOSE_WRITE, _IN_IGNORED = 0x2, 0x8, 0x8000

log = structlog.get_logger()


@dataclass
class _Watched:
    mapped: Mmap  # leads to the file again
    image_ids: list[int]


class OverwriteWatch:
    """A write ends an image's names. They return if the writer leaves the content as it was.

    Its own thread listens. `on_write` is called from that one.
    """

    def __init__(self, images: ImageBook, on_write: Callable[[], None]) -> None:
        self.count = 0  # of files that were written while they were mapped
        self._images, self._on_write = images, on_write
        self._lock = threading.Lock()
        self._watches: dict[int, _Watched] = {}  # oldest first
        self._uncounted: set[int] = set()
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
        threading.Thread(target=self._listen, name="overwrites", daemon=True).start()

    def add(self, fd: int, image_id: int, mapped: Mmap) -> None:
        with self._lock, suppress(OSError):
            watch = syscalls.watch_file(self._fd, fd, _IN_MODIFY | _IN_CLOSE_WRITE)
            earlier = self._watches.pop(watch, None)
            ids = [id for id in earlier.image_ids if self._images.get(id)] if earlier else []
            self._watches[watch] = _Watched(mapped, [*ids, image_id])
            if len(self._watches) > _MOST_WATCHES:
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

    def _listen(self) -> None:
        while data := os.read(self._fd, 1 << 16):
            heard_ns = time.monotonic_ns()
            masks: dict[int, int] = {}
            for watch, mask, _, _ in _EVENT.iter_unpack(data):
                masks[watch] = masks.get(watch, 0) | mask
            for watch, mask in masks.items():
                with self._lock:
                    watched = self._watches.get(watch)
                    if mask & _IN_IGNORED:
                        self._watches.pop(watch, None)
                if watched and mask & (_IN_MODIFY | _IN_CLOSE_WRITE):
                    self._take_write(watched, heard_ns, bool(mask & _IN_CLOSE_WRITE))

    def _take_write(self, watched: _Watched, heard_ns: int, is_finished: bool) -> None:
        """A write through a shared mapping is told only by its close, and so is a `touch`."""
        images = list(filter(None, map(self._images.get, watched.image_ids)))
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
