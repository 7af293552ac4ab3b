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
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

import structlog

from perfmapd.kernel.mapped_files import is_as_mapped, open_mapped
from perfmapd.kernel.roots import Root
from perfmapd.maps.events import Mmap
from perfmapd.maps.mapping import SHARED, Mapping, is_anonymous
from perfmapd.maps.procmaps import spell_path
from perfmapd.native.drain import FILES, Drain
from perfmapd.recorder.debug_search import DebugSearch
from perfmapd.recorder.images import ImageBook
from perfmapd.recorder.jit.dumps import is_marker
from perfmapd.recorder.kernel_code import KernelCode
from perfmapd.store.index import NOT_ELF, file_key
from perfmapd.store.journal import decode_events
from perfmapd.store.vault import ChangedError, OverQuotaError, VaultWriter
from perfmapd.symbols.elf_headers import MAGIC

_MOST_WAITING_FILES = 128
_SMALL_FILE = 4 << 20
_MOST_KNOWN_FILES = 20_000
_MOST_ATTEMPTS = 4
_MODULE_POLL_SECONDS = 5

log = structlog.get_logger()


class Collector:
    def __init__(
        self,
        drain: Drain,
        vault: VaultWriter,
        debug_search: DebugSearch,
        pass_on: Callable[[list[Mmap]], None],
        with_kernel: bool,
    ) -> None:
        self.images = ImageBook()
        self.unsecured = 0
        self._drain, self._vault, self._debug_search = drain, vault, debug_search
        self._pass_on, self._notice_fd = pass_on, drain.notice_fds[FILES]
        self._kernel_code = KernelCode(vault, self.images, with_kernel)
        self._requests: queue.SimpleQueue[list[Mmap] | Callable[[], None]] = queue.SimpleQueue()
        self._small_jobs: queue.Queue[Callable[[], None]] = queue.Queue(_MOST_WAITING_FILES)
        self._large_jobs: queue.Queue[Callable[[], None]] = queue.Queue(_MOST_WAITING_FILES)
        # By device and inode: the state of the file when it was last met, and its image then.
        self._known: OrderedDict[tuple[int, int], tuple[tuple[int, ...], int]] = OrderedDict()
        self._unstored: set[int] = set()  # the images that the disk would not take
        self._has_warned = False

    def start(self) -> None:
        for loop in (self._open_forever, self._copy_small_forever, self._copy_large_forever):
            threading.Thread(target=loop, name=loop.__name__.strip("_"), daemon=True).start()

    def request(self, code: list[Mmap]) -> None:
        """For mappings that the drain never saw."""
        self._send(code)

    def retry(self, code: Iterable[Mmap]) -> None:
        """What could not be copied, and is among this code."""
        if unstored := self._unstored:
            self._unstored = set()
            files = {file for file, (_, id) in list(self._known.items()) if id in unstored}
            for file in files:
                self._known.pop(file, None)
            self.request([event for event in code if event.mapping.backing[:2] in files])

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
                self._open_all(e for e in decode_events(notices) if isinstance(e, Mmap))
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
                files[*backing[:2], event.generation].append(event)
        if generated:
            self._pass_on(generated)
        for events in files.values():
            self._open(events)

    def _open(self, events: list[Mmap]) -> None:
        """All map one file. The latest is the likeliest to have it still."""
        problem = "it was deleted or replaced too soon"
        for event in events[: -_MOST_ATTEMPTS - 1 : -1]:
            checked_ns = time.monotonic_ns()
            try:
                fd = open_mapped(event)
            except FileNotFoundError:
                continue
            except OSError as error:
                problem = f"it cannot be read ({error.strerror})"
                continue
            if not self._take(fd, events, checked_ns):
                os.close(fd)
            return
        self._give_up(events, problem)
        self._pass_on(events)

    def _give_up(self, events: list[Mmap], problem: str) -> None:
        self.unsecured += 1
        key = file_key(events[0].mapping.backing)
        self.images.add(key, events[0].time_ns, events[-1].time_ns, problem=problem)

    def _take(self, fd: int, events: list[Mmap], checked_ns: int) -> bool:
        """Returns whether the descriptor has passed to a job."""
        backing, found = events[0].mapping.backing, os.fstat(fd)
        state = (found.st_size, found.st_mtime_ns, found.st_ctime_ns)
        try:
            is_elf = os.pread(fd, 4, 0) == MAGIC
        except OSError:
            is_elf = False
        if not is_elf or _may_be_memory(events[-1].mapping):
            self._pass_on(events)
        known_state, id = self._known.get(backing[:2], ((), 0))
        if known_state == state and self.images.covers_from(id, events[0].time_ns):
            self.images.extend(id, events[0].time_ns, checked_ns)
            return False
        if is_elf:
            good = next((i for i, e in enumerate(events) if is_as_mapped(found, e)), len(events))
            if good:
                self._give_up(events[:good], "it was changed soon after it was mapped")
            if not (events := events[good:]):
                return False
            if known_state == state and self.images.extend(id, events[0].time_ns, checked_ns):
                return False
        problem = "it was still being copied" if is_elf else NOT_ELF
        id = self.images.add(
            file_key(backing), events[0].time_ns, checked_ns, None, problem, fd if is_elf else None
        )
        self._known[backing[:2]] = (state, id)
        if len(self._known) > _MOST_KNOWN_FILES:
            self._known.popitem(last=False)
        if is_elf:
            jobs = self._small_jobs if found.st_size <= _SMALL_FILE else self._large_jobs
            jobs.put(
                partial(
                    self._copy, fd, found, id, backing.path, Root.of(events[-1].pid, events[-1].tid)
                )
            )
        return is_elf

    def _copy(
        self, fd: int, found: os.stat_result, id: int, path: bytes, root: Root | None
    ) -> None:
        file = problem = None
        try:
            file = self._vault.add_file(fd, found)
        except ChangedError:
            problem = "it was changed while it was copied"
        except OverQuotaError as error:
            problem = str(error)
        except OSError as error:
            self._unstored.add(id)
            problem = f"it could not be copied ({error.strerror})"
        self.images.settle(id, file, problem)
        os.close(fd)
        if file:
            self._debug_search.request(file, path, root)
            return
        if root:
            root.close()
        self.unsecured += 1
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                f"{spell_path(path)} will have no names: {problem}. `status` counts any more"
            )


def _may_be_memory(mapping: Mapping) -> bool:
    """A memfd or a hugetlbfs file may begin with an ELF image, and hold anything."""
    backing = mapping.backing
    return backing.is_huge or bool(mapping.perms & SHARED) or backing.path.startswith(b"/memfd:")
