"""Answers the unwinder's questions about one JVM: what is at an address, and how to cross it."""

import time
from collections.abc import Mapping, Sequence

from perfmapd.model.frames import FrameKind
from perfmapd.native.runtimes.java import (
    DEOPTIMISED,
    FIRST_LINE,
    LINKED,
    NO_FRAME,
    NO_LINE,
    SOUGHT,
    UNKNOWN,
    Function,
    Look,
    Question,
    Site,
    Step,
)
from perfmapd.native.runtimes.shortfalls import Shortfall
from perfmapd.runtimes.java.blobs import Blob, CompiledMethod
from perfmapd.runtimes.java.code_cache import CodeCache
from perfmapd.runtimes.java.inlining import Scope
from perfmapd.runtimes.java.interpreter import Interpreter
from perfmapd.runtimes.java.layout import Layout
from perfmapd.runtimes.java.machine import MACHINE
from perfmapd.runtimes.java.memory import CorruptError, Memory, NotUpError
from perfmapd.runtimes.java.methods import Methods
from perfmapd.runtimes.java.reclaiming import Reclaiming

VERSIONS = 17, 21, 25
_FIRST_WITHOUT_SWEEPER = 20
_PROLOGUE_BYTES, _AROUND_BYTES, _STUB_BYTES = 192, 32, 4096
_TRIES = 3
_STUB_LIFE_NS = 2_000_000_000  # a few are freed with no collection
_UNSWEPT_NS = 1_000_000_000
_FRAMELESS_STUBS = "vtable chunks", "InlineCacheBuffer"
_ADAPTERS, _HANDLE_ADAPTERS = "I2C/C2I adapters", "MethodHandles adapters"
_DEOPTIMISERS = "DeoptimizationBlob", "UncommonTrapBlob"
# It stands where an interpreted method could not be read, so that its caller is not its callee's.
_SOME_METHOD = ((Function.of(FrameKind.JAVA, ""), NO_LINE),)


class UnknownVersionError(Exception):
    """The JVM is of none of VERSIONS."""


def _stub(name: str) -> tuple[tuple[Function, int]]:
    return ((Function.of(FrameKind.JIT, name), NO_LINE),)


def _unread(why: Shortfall, now_ns: int) -> Site:
    """Gives an answer that serves only the stacks which have been taken by now."""
    return Site(UNKNOWN, until_ns=now_ns, shortfall=why)


class Jvm:
    """One running JVM. Raises UnknownVersionError, and the errors of memory.py."""

    def __init__(self, memory: Memory, symbols: Mapping[str, int]) -> None:
        self.memory, layout = memory, Layout(memory, symbols)
        self._version = memory.int32(layout.address_of("Abstract_VM_Version::_vm_major_version"))
        if self._version not in VERSIONS:
            raise UnknownVersionError if self._version else NotUpError
        self._interpreter = Interpreter(layout, self._version)
        self._call_stub_return = layout.pointer("StubRoutines::_call_stub_return_address")
        self.reclaiming = Reclaiming(layout)
        self._code = CodeCache(layout, self._version, self.reclaiming)
        self._methods = Methods(layout, self._version, self.reclaiming)
        self._epoch = 0  # of what those two have kept

    def look(self, questions: Sequence[Question]) -> tuple[Look, list[Site]]:
        """Answers all the questions within one epoch or, if none lasts so long, none of them."""
        reclaiming = self.reclaiming
        reclaiming.narrow()
        for _ in range(_TRIES):
            time_ns = time.monotonic_ns()
            reclaiming.check()
            if self._epoch != reclaiming.epoch:
                self._epoch = reclaiming.epoch
                self._code.forget()
                self._methods.forget()
            self._methods.begin_look()
            sites = [self._site(question, time_ns) for question in questions]
            if not (sites and reclaiming.check()):
                break
        else:
            sites = [_unread(Shortfall.REPLACED, time_ns)] * len(questions)
        has_sweeper = self._version < _FIRST_WITHOUT_SWEEPER
        look = Look(
            time_ns,
            reclaiming.epoch,
            self._code.addresses.start,
            self._code.addresses.stop,
            reclaiming.latest.stamp,
            trusts_stamps=reclaiming.is_settled and not has_sweeper,
            trusts_last_stamps=reclaiming.unswept_ns + _UNSWEPT_NS < time_ns,
        )
        return look, sites

    def _site(self, question: Question, now_ns: int) -> Site:
        address = question.address
        try:
            if question.is_of_method:
                return self._site_of_method(address, now_ns)
            return self._site_of_code(address, question.is_return, now_ns)
        except CorruptError:
            is_explained = self.reclaiming.calm_ns + _UNSWEPT_NS > now_ns
            return _unread(Shortfall.REPLACED if is_explained else Shortfall.HALF_BUILT, now_ns)

    def _site_of_method(self, address: int, now_ns: int) -> Site:
        """Names a method. That holds only up to now, unless the unwinder finds it was in use."""
        method, since_ns = self._methods.glimpse(address), self._methods.since_ns(address)
        return Site(UNKNOWN, ((method.function, 0),), since_ns, now_ns, method.bytecodes)

    def _site_of_code(self, pc: int, is_return: bool, now_ns: int) -> Site:
        if pc - is_return in self._interpreter.addresses:
            step = self._interpreter.step(pc, is_return)
            has_method = step.is_interpreted or step.method_register is not None
            return Site(step, _SOME_METHOD if has_method else _stub("Interpreter"))
        if is_return and pc == self._call_stub_return:
            return Site(LINKED, _stub("call_stub"))
        blob = self._code.blob_at(pc - is_return)
        if isinstance(blob, CompiledMethod):
            site = self._return_to(blob, pc) if is_return else self._interrupted_in(blob, pc)
            return site._replace(since_ns=blob.since_ns)
        if not blob:
            return _unread(Shortfall.REPLACED, now_ns)
        if is_return and not self._follows_call(pc):
            return Site(NO_FRAME, until_ns=now_ns + _STUB_LIFE_NS)
        step = self._step_in_stub(blob, pc, is_return)
        return Site(step, _stub(blob.name), until_ns=now_ns + _STUB_LIFE_NS)

    def _follows_call(self, pc: int) -> bool:
        return MACHINE.ends_in_call(self.memory.read(pc - 8, 8))

    def _frames(self, scope: Scope) -> tuple[tuple[Function, int], ...]:
        return tuple((self._methods.at(method).function, index) for method, index in scope[::-1])

    def _return_to(self, blob: CompiledMethod, pc: int) -> Site:
        if pc in blob.deoptimisers:
            return Site(DEOPTIMISED._replace(frame_bytes=blob.original_pc_offset))
        if blob.is_described(pc):
            step = Step(blob.frame_bytes, has_frame_pointer=True)
        elif self._follows_call(pc):  # one that cannot reach a safepoint
            step = blob.step_at(pc)
        else:
            return Site(NO_FRAME)
        return Site(step, self._frames(blob.scope_of_call(pc)))

    def _interrupted_in(self, blob: CompiledMethod, pc: int) -> Site:
        size, step = blob.frame_bytes, None
        if size < 16 or (pc < blob.entry and not blob.is_for_loop):
            step = MACHINE.FRAMELESS
        elif 0 <= pc - blob.entry < _PROLOGUE_BYTES:
            code = self.memory.read(blob.entry, min(_PROLOGUE_BYTES, blob.code.stop - blob.entry))
            step = MACHINE.step_in_prologue(code, pc - blob.entry, size)
        if step:
            return Site(step, self._frames(((blob.method, FIRST_LINE),)))
        around = self.memory.read(pc - _AROUND_BYTES, 2 * _AROUND_BYTES)
        if step := MACHINE.step_in_epilogue(around, _AROUND_BYTES, size):
            return Site(step, self._frames(((blob.method, NO_LINE),)))
        return Site(blob.step_at(pc), self._frames(blob.scope_at(pc)))

    def _step_in_stub(self, blob: Blob, pc: int, is_return: bool) -> Step:
        whole = Step(blob.frame_bytes, has_frame_pointer=True)
        if blob.name in _DEOPTIMISERS:  # whose callers may be frames that have yet to be filled in
            return whole._replace(needs_compiled_caller=True) if is_return else UNKNOWN
        if is_return and blob.frame_bytes > 0:
            return whole
        if blob.name in _FRAMELESS_STUBS:
            return MACHINE.FRAMELESS
        if blob.name == _HANDLE_ADAPTERS and not is_return:  # which move the stack pointer
            return MACHINE.FRAMELESS._replace(loses_sp=True)
        start, end = max(blob.code.start, pc - _STUB_BYTES), min(blob.code.stop, pc + _STUB_BYTES)
        code = self.memory.read(start, end - start)
        if blob.name == _ADAPTERS:
            return MACHINE.step_in_adapter(code, pc - start, self._version)
        return MACHINE.step_in_entry_barrier(code, pc - start) or SOUGHT
