"""Opens mapped files, and decides which image each mapping shows."""

import os
import time
from collections.abc import Callable, Container, Iterable
from contextlib import ExitStack
from functools import cache
from itertools import groupby
from typing import NamedTuple

import structlog

from perfmapd.errors import is_transient
from perfmapd.kernel.files.file_versions import FileVersion
from perfmapd.kernel.files.mapped_files import (
    changed_ns,
    has_made_up_device,
    is_as_mapped,
    open_mapped,
    still_mapped,
)
from perfmapd.kernel.files.mounts import MountTimes
from perfmapd.kernel.files.remote_files import Files
from perfmapd.kernel.files.views import Views
from perfmapd.model.events import Mmap
from perfmapd.model.file_id import FileId
from perfmapd.model.inodes import may_have_twins
from perfmapd.model.mapping import SHARED, Mapping, is_memfd
from perfmapd.model.procmaps import format_path
from perfmapd.model.recent import Recent
from perfmapd.open_file import OpenFile
from perfmapd.recorder.binaries.failures import CaptureFailures
from perfmapd.recorder.binaries.images import ImageBook
from perfmapd.store.index import BEING_COPIED, NOT_ELF, Image
from perfmapd.symbols.elf_headers import MAGIC, loaded_size_of
from perfmapd.times import SECOND

FAULT = "capturing it failed, by a fault in perfmapd"
_MAX_KNOWN_FILES = 20_000
_MAX_ATTEMPTS = 4
_SETTLED_NS = 10 * SECOND

log = structlog.get_logger()


class Opened(NamedTuple):
    """A mapped file, and what it held when it was opened."""

    file: OpenFile
    found: os.stat_result
    version: FileVersion
    is_elf: bool
    checked_ns: int  # it was this version at that time
    loaded_size: int  # of an ELF file, up to the end of its segments. Another may follow those


class _KnownFile(NamedTuple):
    """A file as it was when last opened."""

    version: FileVersion
    image_id: int
    familiar_generation: int | None = None  # if the drain batches its mappings


def _may_be_memory(mapping: Mapping) -> bool:
    """Tells a memfd or a hugetlbfs file, which may begin with an ELF image and hold anything."""
    backing = mapping.backing
    return backing.is_huge or bool(mapping.perms & SHARED) or is_memfd(backing)


def _is_settled(opened: Opened, event: Mmap) -> bool:
    """Tells a file that is not being rebuilt, and whose numbers no other can have."""
    is_old = opened.found.st_ctime_ns + _SETTLED_NS < time.time_ns()
    return (
        is_old and not may_have_twins(event.mapping.backing) and not _may_be_memory(event.mapping)
    )


class Opener:
    """Gives each mapping an image. Threads may open the files of different devices at once.

    `copy` takes over an open file, for a new image. `pass_on` takes what may be JIT code.
    `make_familiar` is offered an image whose file is old and is mapped again and again. If it
    agrees, the later mappings of that file come late, and only the first and last of each batch.
    """

    def __init__(
        self,
        files: Files,
        images: ImageBook,
        failures: CaptureFailures,
        copy: Callable[[Opened, int, Mmap], None],
        pass_on: Callable[[list[Mmap]], None],
        make_familiar: Callable[[int, Mmap], bool],
    ) -> None:
        self.views = Views()
        self._files, self._images, self._failures = files, images, failures
        self._copy, self._pass_on, self._make_familiar = copy, pass_on, make_familiar
        self._known: Recent[FileId, _KnownFile] = Recent(_MAX_KNOWN_FILES)
        self._mounts = MountTimes()

    def files_copied_as(self, copies: Container[str]) -> list[FileId]:
        """Returns the files whose latest copies have these names in the binary store."""
        known = list(self._known.items())
        images = ((file, self._images.get(latest.image_id)) for file, latest in known)
        return [file for file, image in images if image and image.file and image.file in copies]

    def forget(self, files: Iterable[FileId]) -> None:
        """Has these files copied afresh when they are next opened."""
        for file in files:
            self._known.pop(file, None)

    def open(self, file: FileId, events: list[Mmap]) -> None:
        """Gives each of these mappings an image, or a reason why it has none."""
        events.sort(key=lambda event: event.time_ns)
        try:
            self._open_by_view(file, events)
        except OSError as error:
            self.give_up(file, events, f"it cannot be read ({error.strerror})", retry=True)
        except Exception:
            self.give_up(file, events, FAULT, retry=True)
            raise

    def give_up(self, file: FileId, events: list[Mmap], problem: str, retry: bool = False) -> None:
        """Counts the file, and records why these mappings of it have no names."""
        self._failures.add(events, problem, retry=retry, warn=retry)
        times = [event.time_ns for event in events]
        self._images.add(file.key, min(times), max(times), problem=problem)

    def _open_by_view(self, file: FileId, events: list[Mmap]) -> None:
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
        """Opens the file that these events map. The latest is the likeliest to have it still."""
        problem = "it was deleted or replaced too soon"
        for event in reversed(events[-_MAX_ATTEMPTS:]):
            try:
                opened = self._open(event, relative)
            except FileNotFoundError:
                continue
            except OSError as error:
                if is_transient(error):
                    raise
                problem = f"it cannot be read ({error.strerror})"
                continue
            if not opened.is_elf or _may_be_memory(events[-1].mapping):
                self._pass_on(events)
            elif appended := [e for e in events if e.mapping.offset >= opened.loaded_size]:
                self._pass_on(appended)
            with opened.file:
                if events := self._extend_familiar(file, events, opened):
                    self._take(file, opened, events)
            return
        if events := self._extend_familiar(file, events, None):
            self.give_up(file, events, problem)
            self._pass_on(events)

    def _extend_familiar(self, file: FileId, events: list[Mmap], now: Opened | None) -> list[Mmap]:
        """Gives a familiar file's image the mappings from before it changed, and returns the rest.

        They have waited, so that may well have happened. Had it been written to any sooner, the
        overwrite watch would have ended the image's names.
        """
        known = self._known.get(file)
        if not known or known.familiar_generation != events[0].generation:
            return events
        if now and now.version == known.version:
            return events
        self._known[file] = known._replace(familiar_generation=None)
        until_ns = events[-1].time_ns
        if now:
            until_ns = min(until_ns, changed_ns(now.found))
        self._images.extend(known.image_id, until_ns, until_ns)
        return [event for event in events if event.time_ns > until_ns]

    def _open(self, event: Mmap, relative: int | None) -> Opened:
        checked_ns, device = time.monotonic_ns(), event.mapping.backing.device
        with ExitStack() as on_failure:
            file = on_failure.enter_context(self._files.open(device, open_mapped, event, relative))
            found = file.stat()
            version, is_elf = file.apply(FileVersion.of, found), file.read(4, 0) == MAGIC
            loaded_size = file.apply(loaded_size_of) if is_elf else 0
            on_failure.pop_all()
        return Opened(file, found, version, is_elf, checked_ns, loaded_size)

    def _take(self, file: FileId, opened: Opened, events: list[Mmap]) -> None:
        """Extends the file's image over these mappings or, if its content is new, adds one."""
        known = self._known.get(file)
        is_same = known and known.version == opened.version
        image = self._images.get(known.image_id) if known and is_same else None
        if opened.is_elf and not (image and image.first_ns <= events[0].time_ns):
            sound = (i for i, event in enumerate(events) if self._was_mapped(opened, event))
            if first := next(sound, len(events)):
                self.give_up(file, events[:first], "it may have changed since it was mapped")
            if not (events := events[first:]):
                return
        if has_made_up_device(opened.found, events[0].mapping.backing):
            self._take_twin(file, opened, events, image)
        elif image:
            self._images.extend(image.id, events[0].time_ns, opened.checked_ns)
            if (
                image.file
                and _is_settled(opened, events[-1])
                and self._make_familiar(image.id, events[-1])
            ):
                self._known[file] = _KnownFile(opened.version, image.id, events[-1].generation)
        else:
            self._add(file, opened, events, opened.checked_ns)

    def _was_mapped(self, opened: Opened, event: Mmap) -> bool:
        """Tells whether the mapping showed this content, and not an earlier file's or mount's."""
        mount = opened.version.mount
        if mount and not self._mounts.was_in_place(mount, opened.file, event.time_ns):
            if not still_mapped(event):  # which would keep its file system in place
                return False
            self._mounts.note(mount, event.time_ns)
        return is_as_mapped(opened.found, event)

    def _take_twin(
        self, file: FileId, opened: Opened, events: list[Mmap], image: Image | None
    ) -> None:
        """Takes a file whose FileId another may share, so that no image spans another's mapping."""
        first_ns, last_ns = events[0].time_ns, events[-1].time_ns
        if image:
            span = min(first_ns, image.first_ns), max(last_ns, image.last_ns)
            if not self._images.overlaps(file.key, *span, but_for=image.id):
                self._images.extend(image.id, *span)
                return
        if self._images.overlaps(file.key, first_ns, last_ns):
            for event in events:
                self._add(file, opened, [event], event.time_ns)
        else:
            self._add(file, opened, events, last_ns)

    def _add(self, file: FileId, opened: Opened, events: list[Mmap], last_ns: int) -> None:
        first_ns = events[0].time_ns
        if opened.is_elf:
            opened = opened._replace(file=opened.file.duplicate())
            id = self._images.add(file.key, first_ns, last_ns, None, BEING_COPIED, opened.file)
            self._copy(opened, id, events[-1])
        else:
            id = self._images.add(file.key, first_ns, last_ns, problem=NOT_ELF)
            path = format_path(events[0].mapping.backing.path)
            log.debug(f"{path} is not an ELF file, so it is taken for JIT code")
        self._known.put(file, _KnownFile(opened.version, id))
