"""Opens mapped files, and decides which image each mapping shows."""

import os
import time
from collections import OrderedDict
from collections.abc import Callable, Container
from contextlib import ExitStack
from functools import cache
from itertools import groupby
from typing import NamedTuple

from perfmapd.kernel.files.file_versions import FileVersion
from perfmapd.kernel.files.mapped_files import (
    has_made_up_device,
    is_as_mapped,
    open_mapped,
    still_mapped,
)
from perfmapd.kernel.files.mounts import MountTimes
from perfmapd.kernel.files.views import Views
from perfmapd.model.events import Mmap
from perfmapd.model.file_id import FileId
from perfmapd.model.mapping import SHARED, Mapping
from perfmapd.recorder.binaries.images import ImageBook
from perfmapd.store.index import BEING_COPIED, NOT_ELF, Image
from perfmapd.symbols.elf_headers import MAGIC

_MAX_KNOWN_FILES = 20_000
_MAX_ATTEMPTS = 4


class Opened(NamedTuple):
    fd: int
    found: os.stat_result
    version: FileVersion
    is_elf: bool
    checked_ns: int  # it was this version at that time


class _KnownFile(NamedTuple):
    """A file as it was last met."""

    version: FileVersion
    image_id: int


def _may_be_memory(mapping: Mapping) -> bool:
    """A memfd or a hugetlbfs file may begin with an ELF image, and hold anything."""
    backing = mapping.backing
    return backing.is_huge or bool(mapping.perms & SHARED) or backing.path.startswith(b"/memfd:")


def _open(event: Mmap, relative: int | None) -> Opened:
    checked_ns = time.monotonic_ns()
    with ExitStack() as on_failure:
        on_failure.callback(os.close, fd := open_mapped(event, relative))
        found = os.fstat(fd)
        opened = Opened(
            fd, found, FileVersion.of(fd, found), os.pread(fd, 4, 0) == MAGIC, checked_ns
        )
        on_failure.pop_all()
    return opened


class Opener:
    """`copy` takes over a descriptor, for a new image. `pass_on` takes what may be JIT code."""

    def __init__(
        self,
        images: ImageBook,
        copy: Callable[[Opened, int, Mmap], None],
        pass_on: Callable[[list[Mmap]], None],
    ) -> None:
        self.failures = 0
        self.views = Views()
        self._images, self._copy, self._pass_on = images, copy, pass_on
        self._known: OrderedDict[FileId, _KnownFile] = OrderedDict()
        self._mounts = MountTimes()

    def forget(self, image_ids: Container[int]) -> set[FileId]:
        """Has the files of these images opened afresh, and returns them. For any thread."""
        files = {file for file, known in list(self._known.items()) if known.image_id in image_ids}
        for file in files:
            self._known.pop(file, None)
        return files

    def open(self, file: FileId, events: list[Mmap]) -> None:
        """Gives each of these mappings an image, or a reason why it has none."""
        events.sort(key=lambda event: event.time_ns)
        if not file.path_crc:
            self._open_for(file, events, None)
            return
        # Two containers may have twins at one path.
        viewer_for = cache(self.views.viewer_for)
        viewers = [(viewer_for(event.pid, event.tid), event) for event in events]
        for _, group in groupby(viewers, lambda pair: pair[0] and pair[0].view):
            (viewer, _), *_ = run = list(group)
            self._open_for(file, [event for _, event in run], viewer.task if viewer else None)

    def _open_for(self, file: FileId, events: list[Mmap], relative: int | None) -> None:
        """All map one file. The latest is the likeliest to have it still."""
        problem = "it was deleted or replaced too soon"
        for event in events[: -_MAX_ATTEMPTS - 1 : -1]:
            try:
                opened = _open(event, relative)
            except FileNotFoundError:
                continue
            except OSError as error:
                problem = f"it cannot be read ({error.strerror})"
                continue
            if not opened.is_elf or _may_be_memory(events[-1].mapping):
                self._pass_on(events)
            try:
                self._take(file, opened, events)
            finally:
                os.close(opened.fd)
            return
        self._give_up(file, events, problem)
        self._pass_on(events)

    def _give_up(self, file: FileId, events: list[Mmap], problem: str) -> None:
        self.failures += 1
        self._images.add(file.key, events[0].time_ns, events[-1].time_ns, problem=problem)

    def _take(self, file: FileId, opened: Opened, events: list[Mmap]) -> None:
        known = self._known.get(file)
        is_same = known and known.version == opened.version
        image = self._images.get(known.image_id) if known and is_same else None
        if opened.is_elf and not (image and image.first_ns <= events[0].time_ns):
            vouched = (i for i, event in enumerate(events) if self._was_mapped(opened, event))
            if first := next(vouched, len(events)):
                self._give_up(file, events[:first], "it may have changed since it was mapped")
            if not (events := events[first:]):
                return
        if has_made_up_device(opened.found, events[0].mapping.backing):
            self._take_twin(file, opened, events, image)
        elif image:
            self._images.extend(image.id, events[0].time_ns, opened.checked_ns)
        else:
            self._add(file, opened, events, opened.checked_ns)

    def _was_mapped(self, opened: Opened, event: Mmap) -> bool:
        """Whether the mapping showed this content, and not an earlier file's or mount's."""
        mount = opened.version.mount
        if mount and not self._mounts.was_in_place(mount, opened.fd, event.time_ns):
            if not still_mapped(event):  # which would keep its file system in place
                return False
            self._mounts.note(mount, event.time_ns)
        return is_as_mapped(opened.found, event)

    def _take_twin(
        self, file: FileId, opened: Opened, events: list[Mmap], image: Image | None
    ) -> None:
        """Another file may have this FileId, so an image spans no mapping that is not its own."""
        first_ns, last_ns = events[0].time_ns, events[-1].time_ns
        if image:
            span = min(first_ns, image.first_ns), max(last_ns, image.last_ns)
            if not self._images.overlaps(file.key, *span, but_for=image.id):
                self._images.extend(image.id, *span)
                return
        is_clear = not self._images.overlaps(file.key, first_ns, last_ns)
        for run in [events] if is_clear else [[event] for event in events]:
            self._add(file, opened, run, run[-1].time_ns)

    def _add(self, file: FileId, opened: Opened, events: list[Mmap], last_ns: int) -> None:
        first_ns = events[0].time_ns
        if opened.is_elf:
            opened = opened._replace(fd=os.dup(opened.fd))
            id = self._images.add(file.key, first_ns, last_ns, None, BEING_COPIED, opened.fd)
            self._copy(opened, id, events[-1])
        else:
            id = self._images.add(file.key, first_ns, last_ns, problem=NOT_ELF)
        self._known[file] = _KnownFile(opened.version, id)
        if len(self._known) > _MAX_KNOWN_FILES:
            self._known.popitem(last=False)
