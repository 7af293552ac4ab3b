"""Secures the code that runs, before it can vanish. It never waits for the tracker.

One thread opens each file as soon as the drain meets it, which is quick and pins the file. Two more
copy files into the vault: one the small, so that they never wait behind the large, since an open
file can still be overwritten. What is no plain ELF file is passed on, as generated code.
"""

import os
import queue
import select
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

import structlog

from perfmapd.kernel.files.roots import Root
from perfmapd.model.events import Fork, Mmap
from perfmapd.model.file_id import FileId
from perfmapd.model.mapping import is_anonymous
from perfmapd.model.procmaps import format_path
from perfmapd.native.drain import FILES, Drain
from perfmapd.recorder.binaries.debug_search import DebugSearch
from perfmapd.recorder.binaries.images import ImageBook
from perfmapd.recorder.binaries.kernel_code import KernelCode
from perfmapd.recorder.binaries.opener import Opened, Opener
from perfmapd.recorder.binaries.overwrites import CHANGED_WHILE_COPIED, OverwriteWatch
from perfmapd.recorder.jit.dumps import is_marker
from perfmapd.store.binary_store import BinaryStore, ChangedError, OverQuotaError
from perfmapd.store.journal import decode_events

_MAX_WAITING_FILES = 128
_SMALL_FILE = 4 << 20
_MODULE_POLL_SECONDS = 5

log = structlog.get_logger()


class BinaryCapture:
    def __init__(
        self,
        drain: Drain,
        binary_store: BinaryStore,
        debug_search: DebugSearch,
        pass_on: Callable[[list[Mmap]], None],
        with_kernel: bool,
    ) -> None:
        self.images = ImageBook()
        self.overwrites = OverwriteWatch(self.images, partial(os.eventfd_write, drain.stored_fd, 1))
        self._opener = Opener(self.images, self._copy_soon, pass_on)
        self._uncopied = 0
        self._drain, self._binary_store, self._debug_search = drain, binary_store, debug_search
        self._pass_on, self._notice_fd = pass_on, drain.notice_fds[FILES]
        self._kernel_code = KernelCode(binary_store, self.images, with_kernel)
        self._requests: queue.SimpleQueue[list[Mmap] | Callable[[], None]] = queue.SimpleQueue()
        self._small_jobs: queue.Queue[Callable[[], None]] = queue.Queue(_MAX_WAITING_FILES)
        self._large_jobs: queue.Queue[Callable[[], None]] = queue.Queue(_MAX_WAITING_FILES)
        self._unstored: set[int] = set()  # the images that the disk would not take
        self._has_warned = False

    @property
    def uncaptured(self) -> int:
        """How many files give no names."""
        return self._opener.failures + self._uncopied + self.overwrites.count

    def start(self) -> None:
        self.overwrites.start()
        for loop in (self._open_forever, self._copy_small_forever, self._copy_large_forever):
            threading.Thread(target=loop, name=loop.__name__.strip("_"), daemon=True).start()

    def request(self, code: list[Mmap]) -> None:
        """For mappings that the drain never saw."""
        self._send(code)

    def retry(self, code: Iterable[Mmap]) -> None:
        """What could not be copied, and is among this code."""
        if unstored := self._unstored:
            self._unstored = set()
            files = self._opener.forget(unstored)
            self.request([event for event in code if FileId.of(event.mapping.backing) in files])

    def finish(self, seconds: float) -> None:
        """Waits for the copies, and counts those that take longer."""
        if not self.wait(seconds):
            self._uncopied += self.images.uncopied

    def wait(self, seconds: float, for_copies: bool = True) -> bool:
        """For everything that the drain has met so far to be secured, or else only opened."""
        done = threading.Event()
        after_copies = partial(self._small_jobs.put, partial(self._large_jobs.put, done.set))
        self._send(after_copies if for_copies else done.set)
        return done.wait(max(seconds, 0))

    def _send(self, request: list[Mmap] | Callable[[], None]) -> None:
        self._requests.put(request)
        os.eventfd_write(self._notice_fd, 1)

    def _open_forever(self) -> None:
        poller = select.poll()
        poller.register(self._notice_fd, select.POLLIN)
        while poller.poll():
            os.eventfd_read(self._notice_fd)
            requests = [self._requests.get() for _ in range(self._requests.qsize())]
            if notices := self._drain.take_notices(FILES):
                events = list(decode_events(notices))
                for fork in (event for event in events if isinstance(event, Fork)):
                    self._opener.views.note_fork(fork.pid, fork.parent_pid)
                self._open_all(event for event in events if isinstance(event, Mmap))
            for request in requests:
                if isinstance(request, list):
                    self._open_all(request)
                else:
                    request()

    def _copy_small_forever(self) -> None:
        while True:
            self._small_jobs.get()()

    def _copy_large_forever(self) -> None:
        while True:
            self._kernel_code.refresh()
            until = time.monotonic() + _MODULE_POLL_SECONDS
            with suppress(queue.Empty):
                while (left := until - time.monotonic()) > 0:
                    self._large_jobs.get(timeout=left)()

    def _open_all(self, code: Iterable[Mmap]) -> None:
        files, generated = defaultdict(list), []
        for event in code:
            if is_anonymous(backing := event.mapping.backing) or is_marker(backing):
                generated.append(event)
            else:
                files[FileId.of(backing), event.generation].append(event)
        if generated:
            self._pass_on(generated)
        for (file, _), events in files.items():
            self._opener.open(file, events)

    def _copy_soon(self, opened: Opened, id: int, event: Mmap) -> None:
        self.overwrites.add(opened.fd, id, event)
        jobs = self._small_jobs if opened.found.st_size <= _SMALL_FILE else self._large_jobs
        root = Root.of(event.pid, event.tid)
        jobs.put(partial(self._copy, opened, id, event.mapping.backing.path, root))

    def _copy(self, opened: Opened, id: int, path: bytes, root: Root | None) -> None:
        file = problem = None
        try:
            file = self._binary_store.add_file(opened.fd, opened.found, opened.version)
            self.overwrites.catch_up()  # stat misses a writer that keeps the size and the mtime
            if not self.images.is_being_copied(id):
                raise ChangedError
        except ChangedError:
            file, problem = None, CHANGED_WHILE_COPIED
        except OverQuotaError as error:
            problem = str(error)
        except OSError as error:
            self._unstored.add(id)
            problem = f"it could not be copied ({error.strerror})"
        self.images.settle(id, file, problem)
        os.close(opened.fd)
        if file:
            self._debug_search.request(file, path, root)
            return
        if root:
            root.close()
        self._uncopied += 1
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                f"{format_path(path)} will have no names: {problem}. `status` counts any more"
            )
