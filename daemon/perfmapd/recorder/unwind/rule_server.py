"""Answers the unwinder's requests: which binary a mapping shows, and the unwind rules in it."""

import os
import time
from collections import defaultdict
from collections.abc import Container, Sequence
from contextlib import ExitStack

import structlog

from perfmapd.errors import is_transient
from perfmapd.kernel import system
from perfmapd.model.file_id import FileId
from perfmapd.model.mapping import FOREVER
from perfmapd.native.unwinder import NO_FILE, UNSOUGHT, VDSO_INODE, RuleRequest
from perfmapd.recorder.binaries.capture import BinaryCapture
from perfmapd.recorder.unwind.code_table import CodeTable, PendingImage
from perfmapd.recorder.unwind.generated_rules import FindRecord, GeneratedRules
from perfmapd.runtimes.protocol import Runtime
from perfmapd.store.binary_store import BinaryStore
from perfmapd.store.copies import DEBUG, binary_path
from perfmapd.store.index import BEING_COPIED, NOT_ELF, VDSO_KEY
from perfmapd.symbols.elf import DebugFds, ElfNamer
from perfmapd.workers import heartbeat
from perfmapd.workers.asking import WorkerFailedError
from perfmapd.workers.loop import LoopWorker
from perfmapd.workers.polling import readable
from perfmapd.workers.supervisor import Importance, Supervisor

_NAME = "rule server"
_WORKER_TIMEOUT_SECONDS = 10.0
_WORKER_IDLE_SECONDS = 600  # on a quiet machine, restarting it would cost more than all else
_OPEN_TIMEOUT_SECONDS, _COPY_TIMEOUT_SECONDS = 2.0, 0.25
_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 1.0, 300.0
_MAX_ROUNDS = 4
_LOAN_POLL_SECONDS = 0.01
_HASTY_RATE = 2_000  # at which too many samples would pile up while the worker starts

log = structlog.get_logger()


def _pending_image(request: RuleRequest) -> PendingImage:
    file = FileId(request.device, request.key, request.path_crc)
    return PendingImage(VDSO_KEY if file == FileId(0, VDSO_INODE) else file.key, request.mapped_ns)


class RuleServer:
    """Fetches what the unwinder asks for. It answers every request, so no sample waits for ever.

    The unwinder caches an empty answer like any other. After one that a later try may better, the
    server has it forget all its rules and ask again.
    """

    def __init__(
        self,
        supervisor: Supervisor,
        code_table: CodeTable,
        capture: BinaryCapture,
        binary_store: BinaryStore,
        with_debug_frames: Container[str],
        find_record: FindRecord,
        runtimes: Sequence[Runtime],
    ) -> None:
        self._runtimes = runtimes
        self._supervisor, self._code_table, self._capture = supervisor, code_table, capture
        self._unwinder = code_table.unwinder
        self._directory, self._with_debug_frames = binary_store.directory, with_debug_frames
        self._elf = ElfNamer(
            _WORKER_TIMEOUT_SECONDS,
            _WORKER_IDLE_SECONDS,
            on_failure=lambda cause: supervisor.note_failure("ELF worker", cause),
        )
        self._generated = GeneratedRules(self._elf, find_record)
        self._worker = LoopWorker(supervisor, _NAME, Importance.VITAL, self._step)
        self._retry_at: float | None = None
        self._retried_at, self._retry_seconds = 0.0, _MIN_RETRY_SECONDS
        # A batch of requests waits at most once for the opener, and once for a copy.
        self._has_opened: bool | None = None
        self._has_waited = False
        self._lent: set[int] = set()  # the images whose originals the ELF worker has mapped

    def start(self, stack_rate: float) -> None:
        # It holds the drain's lock for much of its time.
        self._worker.start(prepare=system.raise_thread_priority)
        if stack_rate >= _HASTY_RATE:
            self._elf.demangle([])

    def prepare(self) -> None:
        """Has the ELF worker start now, for stacks that cannot wait for it."""
        self._elf.prepare()

    def close(self) -> None:
        self._elf.close()

    def _step(self) -> None:
        while self._answer_some():
            pass
        seconds = None
        if self._lent:
            seconds = _LOAN_POLL_SECONDS
        elif self._retry_at is not None:
            seconds = self._retry_at - time.monotonic()
        if readable([self._unwinder.asking_fd], seconds):
            os.eventfd_read(self._unwinder.asking_fd)
        if self._retry_at is not None and time.monotonic() >= self._retry_at:
            self._retry_at, self._retried_at = None, time.monotonic()
            self._unwinder.forget_rules()

    def _answer_some(self) -> bool:
        """Returns whether there was anything to answer."""
        requests = self._unwinder.take_requests()
        # A runtime's questions come first, since what they are about may soon be gone.
        rounds = 0
        while rounds < _MAX_ROUNDS and sum(runtime.answer() for runtime in self._runtimes):
            requests += self._unwinder.take_requests()
            rounds += 1
        self._answer(requests)
        self._end_loans()
        heartbeat.beat()
        return bool(requests or rounds)

    def _end_loans(self) -> None:
        """Takes back each original whose copy is made, since its mount is busy until then."""
        for id in [id for id in self._lent if not self._capture.images.is_being_copied(id)]:
            self._lent.remove(id)
            self._elf.forget(f"original {id}")

    def _retry_later(self) -> None:
        if self._retry_at is None:
            now = time.monotonic()
            is_relapse = now < self._retried_at + self._retry_seconds + _WORKER_TIMEOUT_SECONDS
            longer = min(2 * self._retry_seconds, _MAX_RETRY_SECONDS)
            self._retry_seconds = longer if is_relapse else _MIN_RETRY_SECONDS
            self._retry_at = now + self._retry_seconds

    def _answer(self, requests: list[RuleRequest]) -> None:
        by_binary, by_pid = defaultdict(list), defaultdict(list)
        self._has_opened, self._has_waited = None, False
        for request in requests:
            if request.binary == NO_FILE:
                by_pid[request.device].append(request)
            else:
                by_binary[request.binary].append(request)
        for pid, asked in by_pid.items():  # first, while the process lives
            groups = [(asked, b"")]
            try:
                groups = self._generated.answer(pid, asked)
            except Exception as error:
                self._note_failure(error)
            for group, rules in groups:
                self._unwinder.tell_rules(group, rules)
        for request in by_binary.pop(UNSOUGHT, []):
            try:
                binary = self._binary_of(request)
            except Exception as error:
                self._note_failure(error)
                binary = self._code_table.number(_pending_image(request))
            self._unwinder.tell_binary(request, binary)
        for binary, asked in by_binary.items():
            rules = b""
            try:
                rules = self._rules(binary, [request.key for request in asked])
            except Exception as error:
                self._note_failure(error)
            self._unwinder.tell_rules(asked, rules)

    def _note_failure(self, error: Exception) -> None:
        if not isinstance(error, WorkerFailedError):  # which is counted already
            self._supervisor.note_failure(_NAME, error)
        self._retry_later()

    def _binary_of(self, request: RuleRequest) -> int:
        """Returns the number of a mapping's binary. The unwinder never asks for it again."""
        images, pending = self._capture.images, _pending_image(request)
        if not (image := images.find(*pending)):
            if self._has_opened is None:
                self._has_opened = self._capture.wait(_OPEN_TIMEOUT_SECONDS, for_copies=False)
            image = images.find(*pending)
        if not image:  # shared memory gets none
            is_final = self._has_opened and not self._capture.is_opener_stalled
            return NO_FILE if is_final else self._code_table.number(pending)
        if image.problem == NOT_ELF:
            return NO_FILE
        is_sound = image.file or image.problem == BEING_COPIED
        return self._code_table.number(image.id if is_sound else pending)

    def _rules(self, binary: int, sites: list[int]) -> bytes:
        images, origin = self._capture.images, self._code_table.origin(binary)
        if origin is None:
            return b""
        if isinstance(origin, str):
            return self._rules_in_copy(origin, sites)
        image = images.get(origin) if isinstance(origin, int) else images.find(*origin)
        if image and image.id == origin and not image.file:  # a retry makes a new one
            image = images.find(image.key, image.first_ns) or image
        if not image:
            if isinstance(origin, PendingImage):
                self._retry_later()
            return b""
        if image.written_ns != FOREVER and image.id != origin:
            return b""  # `withdraw` knows it only by its id
        if original := images.borrow_original(image.id):  # a large file is not kept waiting
            self._lent.add(image.id)
            with original:
                return self._elf.rules(f"original {image.id}", original.fd, sites)
        if images.is_being_copied(image.id) and not self._has_waited:  # from a remote mount
            self._has_waited = True
            self._capture.wait(_COPY_TIMEOUT_SECONDS)
        image = images.get(image.id) or image
        if image.file:
            return self._rules_in_copy(image.file, sites)
        if image.problem == BEING_COPIED or self._capture.failures.has_retries:
            self._retry_later()
        log.debug(f"stacks are cut at {image.key}, which has no unwind rules: {image.problem}")
        return b""

    def _rules_in_copy(self, copy: str, sites: list[int]) -> bytes:
        suffixes = ("", DEBUG) if copy in self._with_debug_frames else ("",)
        with ExitStack() as opened:
            fds = []
            for suffix in suffixes:
                try:
                    fds.append(ElfNamer.open(binary_path(self._directory, copy, suffix)))
                except OSError as error:
                    if is_transient(error):
                        raise
                    self._retry_later()  # it was deleted, and is being captured again
                    return b""
                opened.callback(os.close, fds[-1])
            key, debug = f"{copy}:{len(fds)}", DebugFds(*fds[1:])
            if not (rules := self._elf.rules(key, fds[0], sites, debug)):
                log.debug(f"stacks are cut at binaries/{copy}, which libelf cannot read")
            return rules
