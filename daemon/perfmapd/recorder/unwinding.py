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
from perfmapd.kernel.sampler import Sampler
from perfmapd.maps.announcements import Announcement
from perfmapd.maps.facts import Errands
from perfmapd.maps.file_id import FileId
from perfmapd.maps.mapping import EXECUTE, VDSO, Mapping, is_anonymous
from perfmapd.maps.tracker import Tracker
from perfmapd.native import unwinder
from perfmapd.native.unwinder import NO_FILE, UNSOUGHT, VDSO_INODE, Code, Question, Unwinder
from perfmapd.recorder.collector import Collector
from perfmapd.recorder.debug_search import DebugSearch
from perfmapd.recorder.generated_rules import FindRecord, GeneratedRules
from perfmapd.recorder.relief import relieve_forever
from perfmapd.store.index import NOT_ELF, VDSO_KEY
from perfmapd.store.vault import DEBUG, VaultWriter, vault_path
from perfmapd.symbols.elf import ElfNamer

_WORKER_PATIENCE_SECONDS = 10.0
_WORKER_IDLE_SECONDS = 600  # on a quiet machine, restarting it would cost more than all else
_COLLECTOR_PATIENCE_SECONDS = 2.0
_MOST_BINARIES = 20_000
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


class Unwinding:
    """It answers on its own thread. `show` is for the JIT watch's, the rest for the tracker's."""

    def __init__(
        self,
        drains: Unwinder,
        collector: Collector,
        vault: VaultWriter,
        search: DebugSearch,
        find_record: FindRecord,
    ) -> None:
        self._unwinder, self._collector = drains, collector
        self._directory, self._search = vault.directory, search
        self._worker = ElfNamer(_WORKER_PATIENCE_SECONDS, _WORKER_IDLE_SECONDS)
        self._generated = GeneratedRules(self._worker, find_record)
        self._lock = threading.Lock()
        self._numbers: OrderedDict[_Origin, int] = OrderedDict()
        self._origins: dict[int, _Origin] = {}
        self._unused = count(unwinder.FIRST_BINARY)
        search.on_frames = drains.forget_rules

    def start(self, sampler: Sampler) -> None:
        threading.Thread(target=self._run, name="rules", daemon=True).start()
        rate = sampler.stacks.rate if sampler.stacks else 0
        if sampler.has_stand_ins:
            relieve = partial(relieve_forever, sampler, self._unwinder.strained_fd, rate)
            threading.Thread(target=relieve, name="relief", daemon=True).start()
        if rate >= _HASTY_RATE:
            self._worker.demangle([])

    def close(self) -> None:
        self._worker.close()

    def tend(self, tracker: Tracker, errands: Errands, tracked_ns: int) -> None:
        """The collector has been told of all the tracker's code."""
        strangers = self._unwinder.take_strangers()
        for pid in {*errands.ended, *errands.surveyed, *strangers}:
            if not tracker.is_live(pid):
                self._unwinder.forget_code(pid, tracked_ns)
            elif (mappings := tracker.whole_map(pid)) is not None:
                code = [_code_of(mapping) for mapping in mappings if mapping.perms & EXECUTE]
                if len(code) < unwinder.MOST_CODE:
                    self._unwinder.lay_code(pid, tracked_ns, code, is_whole=True)

    def show(self, pid: int, images: Iterable[Announcement]) -> None:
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
            if len(self._numbers) > _MOST_BINARIES:
                del self._origins[self._numbers.popitem(last=False)[1]]
            return number

    def _run(self) -> None:
        system.raise_thread_priority()  # it holds the drain's lock for much of its time
        while os.eventfd_read(self._unwinder.asking_fd):
            while questions := self._unwinder.take_questions():
                self._answer(questions)

    def _answer(self, questions: list[Question]) -> None:
        by_binary, by_pid = defaultdict(list), defaultdict(list)
        self._has_waited = False
        for question in questions:
            if question.binary == NO_FILE:
                by_pid[question.device].append(question)
            else:
                by_binary[question.binary].append(question)
        for pid, asked in by_pid.items():  # first, while the process lives
            for answered, rules in self._generated.answer(pid, asked):
                self._unwinder.tell_rules(answered, rules)
        for question in by_binary.pop(UNSOUGHT, []):
            file = FileId(question.device, question.key, question.path_crc)
            binary = self._binary_of(file, question.mapped_ns)
            self._unwinder.tell_binary(question, binary)
        for binary, asked in by_binary.items():
            self._unwinder.tell_rules(asked, self._rules(binary, [q.key for q in asked]))

    def _binary_of(self, file: FileId, mapped_ns: int) -> int:
        key = VDSO_KEY if file == FileId(0, VDSO_INODE) else file.key
        if not (image := self._collector.images.find(key, mapped_ns)) and not self._has_waited:
            self._has_waited = True
            self._collector.wait(_COLLECTOR_PATIENCE_SECONDS, for_copies=False)
            image = self._collector.images.find(key, mapped_ns)
        # It makes no image of shared memory.
        return self._number(image.id) if image and image.problem != NOT_ELF else NO_FILE

    def _rules(self, binary: int, sites: list[int]) -> bytes:
        origin = self._origins.get(binary, "")
        with ExitStack() as opened, suppress(OSError):
            # A large file is not kept waiting for its copy.
            found = self._collector.images.borrow(origin) if isinstance(origin, int) else origin
            if isinstance(found, int):
                opened.callback(os.close, found)
                return self._worker.rules(f"original {binary}", [found], sites)
            fds = []
            for suffix in ("", DEBUG) if found in self._search.with_frames else ("",):
                fds.append(ElfNamer.open(vault_path(self._directory, found, suffix)))
                opened.callback(os.close, fds[-1])
            return self._worker.rules(f"{found}:{len(fds)}", fds, sites)
        return b""
