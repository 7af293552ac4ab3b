"""Captures the binaries that run, before they can vanish. It never waits for the tracker.

One worker opens each file as soon as the drain sees it mapped, which is quick and pins the file.
Two more copy files into the binary store. Small files have their own, so that they never wait
behind large ones: an open file can still be overwritten. Each device is a lane, so a mount that
hangs holds up only its own files. What is not a plain ELF file is passed on as JIT code.
"""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from itertools import chain

from perfmapd.kernel.files.remote_files import Files
from perfmapd.kernel.files.roots import Root
from perfmapd.model.events import Fork, Mmap
from perfmapd.model.file_id import FileId
from perfmapd.model.mapping import is_anonymous
from perfmapd.model.procmaps import format_path
from perfmapd.native.drain import FILES, Drain
from perfmapd.recorder.binaries.debug_finder import Binary
from perfmapd.recorder.binaries.debug_search import DebugSearch
from perfmapd.recorder.binaries.failures import CaptureFailures
from perfmapd.recorder.binaries.images import ImageBook
from perfmapd.recorder.binaries.kernel_code import KernelCode
from perfmapd.recorder.binaries.opener import FAULT, Opened, Opener
from perfmapd.recorder.binaries.overwrites import CHANGED_WHILE_COPIED, OverwriteWatch
from perfmapd.recorder.jit.dumps import is_marker
from perfmapd.runtimes.protocol import MappedBinary, Runtime
from perfmapd.store.binary_store import BinaryStore, OverQuotaError
from perfmapd.store.copies import ChangedError
from perfmapd.store.journal import decode_events
from perfmapd.workers.jobs import Intake, JobWorker
from perfmapd.workers.supervisor import Supervisor

# For each device. A file that waits to be copied holds a descriptor.
_MAX_WAITING_OPENS, _MAX_WAITING_COPIES = 16_384, 128
_QUEUE_TIMEOUT_SECONDS = 30
_SMALL_FILE = 4 << 20
_KERNEL_LANE = "kernel"
_TOO_MANY = "too many files were waiting to be captured"


class BinaryCapture:
    """Opens and copies each mapped binary. Any thread may call any method."""

    def __init__(
        self,
        supervisor: Supervisor,
        drain: Drain,
        files: Files,
        binary_store: BinaryStore,
        debug_search: DebugSearch,
        pass_on: Callable[[list[Mmap]], None],
        runtimes: Sequence[Runtime],
        with_kernel: bool,
        with_bpf: bool,
    ) -> None:
        self.images, self.failures = ImageBook(), CaptureFailures()
        wake_tracker = partial(os.eventfd_write, drain.stored_fd, 1)
        self.overwrites = OverwriteWatch(
            supervisor, files, self.images, wake_tracker, self._on_touch
        )
        self._drain, self._binary_store, self._debug_search = drain, binary_store, debug_search
        self._pass_on, self._runtimes = pass_on, runtimes
        self._opener = Opener(
            files, self.images, self.failures, self._copy_soon, pass_on, self._make_familiar
        )
        self.kernel_code = KernelCode(binary_store, self.images, with_kernel, with_bpf)
        self._notices_lock = threading.Lock()
        intake = Intake(drain.notice_fds[FILES], self.take_notices)
        self._opens = JobWorker(supervisor, "binary opener", _MAX_WAITING_OPENS, intake)
        self._small_copies = JobWorker(supervisor, "small-binary copier", _MAX_WAITING_COPIES)
        self._large_copies = JobWorker(supervisor, "large-binary copier", _MAX_WAITING_COPIES)
        self._unfinished = 0

    @property
    def uncaptured(self) -> int:
        """How many files give no names."""
        return self.failures.count + self.overwrites.count + self._unfinished

    @property
    def is_opener_stalled(self) -> bool:
        return self._opens.is_stalled

    def start(self) -> None:
        self.overwrites.start()
        for worker in (self._opens, self._small_copies, self._large_copies):
            worker.start()
        self._large_copies.submit(_KERNEL_LANE, self.kernel_code.capture_vdso)

    def poll_kernel(self, is_asked: bool = False) -> None:
        """Has the kernel's symbols brought up to date, if that is due."""
        self.kernel_code.follow()
        if self.kernel_code.claim_refresh(is_asked):
            self._large_copies.submit(_KERNEL_LANE, self.kernel_code.refresh)

    def request(self, code: Iterable[Mmap]) -> None:
        """Captures the files of these mappings."""
        files, generated = defaultdict(list), []
        for event in code:
            if is_anonymous(backing := event.mapping.backing) or is_marker(backing):
                generated.append(event)
            else:
                files[FileId.of(backing), event.generation].append(event)
        if generated:
            self._pass_on(generated)
        for (file, _), events in files.items():
            if not self._opens.submit(file.device, partial(self._opener.open, file, events)):
                self._opener.give_up(file, events, _TOO_MANY, retry=True)

    def retry(
        self, live_code: Callable[[Container[FileId]], Iterable[Mmap]], at_once: bool
    ) -> None:
        """Tries again the files that failed for a passing reason."""
        if files := self.failures.take_retries(at_once):
            self._opener.forget(files)
            self.request(chain(live_code(files), *files.values()))

    def recapture(self, copies: Container[str]) -> None:
        """Has the files captured again whose copies, by these names, have been deleted."""
        files = self._opener.files_copied_as(copies)
        self._opener.forget(files)
        for file in files:
            self.failures.retry_later(file, [])

    def finish(self, seconds: float) -> None:
        """Waits for the copies, and counts the files that take longer."""
        self.wait(seconds)
        self._unfinished = self._opens.unfinished + self.images.uncopied

    def wait(self, seconds: float, for_copies: bool = True) -> bool:
        """Waits until all that has been mapped so far is copied, or else only opened."""
        deadline = time.monotonic() + seconds
        self.take_notices()
        self.poll_kernel(is_asked=True)
        copiers = (self._small_copies, self._large_copies) if for_copies else ()
        return all(worker.wait(deadline - time.monotonic()) for worker in (self._opens, *copiers))

    def _make_familiar(self, image_id: int, event: Mmap) -> bool:
        """Has the drain batch a file's mappings, provided that a write to it would be noticed."""
        if is_watched := self.overwrites.mark_familiar(image_id):
            self._drain.add_familiar_file(*event.mapping.backing.device_and_inode, event.generation)
        return is_watched

    def _on_touch(self) -> None:
        self._drain.forget_familiar_files()
        os.eventfd_write(self._drain.notice_fds[FILES], 1)

    def take_notices(self) -> None:
        """Takes what the drain has noticed. Mappings of familiar files wait for this call."""
        with self._notices_lock:  # so that `wait` misses none that another thread has taken
            if notices := self._drain.take_notices(FILES):
                events = list(decode_events(notices))
                for fork in (event for event in events if isinstance(event, Fork)):
                    self._opener.views.note_fork(fork.pid, fork.parent_pid)
                self.request(event for event in events if isinstance(event, Mmap))

    def _copy_soon(self, opened: Opened, id: int, event: Mmap) -> None:
        self.overwrites.add(opened.file, id, event)
        path = format_path(event.mapping.backing.path)
        for runtime in self._runtimes:
            runtime.note_binary(
                MappedBinary(id, FileId.of(event.mapping.backing), path, opened.file, opened.found)
            )
        copier = self._small_copies if opened.found.st_size <= _SMALL_FILE else self._large_copies
        root = Root.of(event.pid, event.tid)
        job = partial(self._copy, opened, id, event, root)
        if not copier.submit(event.mapping.backing.device, job, _QUEUE_TIMEOUT_SECONDS):
            self._give_up(opened, id, event, root, _TOO_MANY, retry=True)

    def _copy(self, opened: Opened, id: int, event: Mmap, root: Root | None) -> None:
        give_up = partial(self._give_up, opened, id, event, root)
        try:
            copy = self._binary_store.add_file(opened.file, opened.found, opened.version)
            self.overwrites.catch_up()  # stat misses a writer that keeps the size and the mtime
            if not self.images.is_being_copied(id):
                raise ChangedError
        except ChangedError:
            give_up(CHANGED_WHILE_COPIED, retry=False)
        except OverQuotaError as error:
            give_up(str(error), retry=False)
        except OSError as error:
            give_up(f"it could not be copied ({error.strerror})", retry=True)
        except Exception:
            give_up(FAULT, retry=True)
            raise
        else:
            self.images.finish_copy(id, copy)
            opened.file.close()
            backing = event.mapping.backing
            self._debug_search.request(Binary(copy, backing.path, root, backing.device))

    def _give_up(
        self, opened: Opened, id: int, event: Mmap, root: Root | None, problem: str, retry: bool
    ) -> None:
        self.failures.add([event], problem, retry=retry, warn=True)
        self.images.finish_copy(id, problem=problem)
        opened.file.close()
        if root:
            root.close()
