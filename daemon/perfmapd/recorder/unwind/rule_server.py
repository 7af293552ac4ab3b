"""Tells the drain's unwinder what it cannot see in the rings: older mappings, files and rules."""

import json
import os
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count

from perfmapd.kernel import system
from perfmapd.kernel.perf.sampler import Sampler
from perfmapd.model.facts import ProcfsRequests
from perfmapd.model.file_id import FileId
from perfmapd.model.jit_symbols import JitSymbol
from perfmapd.model.mapping import EXECUTE, VDSO, Mapping, is_anonymous
from perfmapd.native import unwinder
from perfmapd.native.unwinder import NO_FILE, UNSOUGHT, VDSO_INODE, Code, RuleRequest, Unwinder
from perfmapd.recorder.binaries.capture import BinaryCapture
from perfmapd.recorder.binaries.debug_search import DebugSearch
from perfmapd.recorder.unwind.backpressure import relieve_forever
from perfmapd.recorder.unwind.generated_rules import FindRecord, GeneratedRules
from perfmapd.store.binary_store import DEBUG, BinaryStore, binary_path
from perfmapd.store.index import NOT_ELF, VDSO_KEY
from perfmapd.symbols.elf import ElfNamer
from perfmapd.tracker.tracker import Tracker

_WORKER_TIMEOUT_SECONDS = 10.0
_WORKER_IDLE_SECONDS = 600  # on a quiet machine, restarting it would cost more than all else
_CAPTURE_TIMEOUT_SECONDS = 2.0
_MAX_BINARIES = 20_000
_HASTY_RATE = 2_000  # at which too many samples would pile up while the worker starts

_Origin = int | str  # an image's id, or the vault's name for a file that was found in memory


def _code_of(mapping: Mapping) -> Code:
    start, end, offset, _, backing, _, reported_ns = mapping
    if backing == VDSO and start >> 32:  # a 32-bit process has another than ours
        return start, end, 0, VDSO_INODE, 0, 0, UNSOUGHT, 0
    if is_anonymous(backing) or not backing.inode:
        return start, end, 0, 0, reported_ns, 0, NO_FILE, 0
    file = FileId.of(backing)
    return start, end, offset, file.inode, reported_ns, file.device, UNSOUGHT, file.path_crc


class RuleServer:
    """It answers on its own thread. `show` is for the JIT watch's, the rest for the tracker's."""

    def __init__(
        self,
        drains: Unwinder,
        capture: BinaryCapture,
        binary_store: BinaryStore,
        search: DebugSearch,
        find_record: FindRecord,
    ) -> None:
        self._unwinder, self._capture = drains, capture
        self._directory, self._search = binary_store.directory, search
        self._worker = ElfNamer(_WORKER_TIMEOUT_SECONDS, _WORKER_IDLE_SECONDS)
        self._generated = GeneratedRules(self._worker, find_record)
        self._lock = threading.Lock()
        self._numbers: OrderedDict[_Origin, int] = OrderedDict()
        self._origins: dict[int, _Origin] = {}
        self._unused = count(unwinder.FIRST_BINARY)
        search.on_frames = drains.forget_rules

    def start(self, sampler: Sampler) -> None:
        threading.Thread(target=self._run, name="rules", daemon=True).start()
        rate = sampler.stacks.rate if sampler.stacks else 0
        if sampler.has_fallback_events:
            relieve = partial(relieve_forever, sampler, self._unwinder.pressure_fd, rate)
            threading.Thread(target=relieve, name="relief", daemon=True).start()
        if rate >= _HASTY_RATE:
            self._worker.demangle([])

    def close(self) -> None:
        self._worker.close()

    def tend(self, tracker: Tracker, procfs_requests: ProcfsRequests, tracked_ns: int) -> None:
        """The collector has been told of all the tracker's code."""
        unknown_pids = self._unwinder.take_unknown_pids()
        for pid in {*procfs_requests.ended, *procfs_requests.snapshotted, *unknown_pids}:
            if not tracker.is_live(pid):
                self._unwinder.forget_code(pid, tracked_ns)
            elif (mappings := tracker.whole_map(pid)) is not None:
                code = [_code_of(mapping) for mapping in mappings if mapping.perms & EXECUTE]
                if len(code) < unwinder.MAX_CODE:
                    self._unwinder.lay_code(pid, tracked_ns, code, is_whole=True)

    def show(self, pid: int, images: Iterable[JitSymbol]) -> None:
        """What has been found in a process's memory, or is there no longer."""
        for start, size, _, seen_ns, _, _, detail in images:
            file, offset = json.loads(detail) if detail else (None, 0)
            binary = self._number(file) if file else NO_FILE
            code = (start, start + size, offset, 0, seen_ns, 0, binary, 0)
            self._unwinder.lay_code(pid, seen_ns, [code], is_whole=False)

    def disown(self, image_ids: set[int]) -> None:
        """Withdraws the rules of images whose files were written to while they were mapped."""
        with self._lock:
            for id in image_ids:
                self._origins.pop(self._numbers.pop(id, 0), None)
        self._unwinder.forget_rules()

    def _number(self, origin: _Origin) -> int:
        with self._lock:
            self._numbers[origin] = number = self._numbers.pop(origin, 0) or next(self._unused)
            self._origins[number] = origin
            if len(self._numbers) > _MAX_BINARIES:
                del self._origins[self._numbers.popitem(last=False)[1]]
            return number

    def _run(self) -> None:
        system.raise_thread_priority()  # it holds the drain's lock for much of its time
        while os.eventfd_read(self._unwinder.asking_fd):
            while requests := self._unwinder.take_requests():
                self._answer(requests)

    def _answer(self, requests: list[RuleRequest]) -> None:
        by_binary, by_pid = defaultdict(list), defaultdict(list)
        self._has_waited = False
        for request in requests:
            if request.binary == NO_FILE:
                by_pid[request.device].append(request)
            else:
                by_binary[request.binary].append(request)
        for pid, asked in by_pid.items():  # first, while the process lives
            for answered, rules in self._generated.answer(pid, asked):
                self._unwinder.tell_rules(answered, rules)
        for request in by_binary.pop(UNSOUGHT, []):
            file = FileId(request.device, request.key, request.path_crc)
            binary = self._binary_of(file, request.mapped_ns)
            self._unwinder.tell_binary(request, binary)
        for binary, asked in by_binary.items():
            self._unwinder.tell_rules(asked, self._rules(binary, [q.key for q in asked]))

    def _binary_of(self, file: FileId, mapped_ns: int) -> int:
        key = VDSO_KEY if file == FileId(0, VDSO_INODE) else file.key
        if not (image := self._capture.images.find(key, mapped_ns)) and not self._has_waited:
            self._has_waited = True
            self._capture.wait(_CAPTURE_TIMEOUT_SECONDS, for_copies=False)
            image = self._capture.images.find(key, mapped_ns)
        # It makes no image of shared memory.
        return self._number(image.id) if image and image.problem != NOT_ELF else NO_FILE

    def _rules(self, binary: int, sites: list[int]) -> bytes:
        origin = self._origins.get(binary, "")
        with ExitStack() as opened, suppress(OSError):
            # A large file is not kept waiting for its copy.
            found = self._capture.images.borrow(origin) if isinstance(origin, int) else origin
            if isinstance(found, int):
                opened.callback(os.close, found)
                return self._worker.rules(f"original {binary}", [found], sites)
            fds = []
            for suffix in ("", DEBUG) if found in self._search.with_frames else ("",):
                fds.append(ElfNamer.open(binary_path(self._directory, found, suffix)))
                opened.callback(os.close, fds[-1])
            return self._worker.rules(f"{found}:{len(fds)}", fds, sites)
        return b""
