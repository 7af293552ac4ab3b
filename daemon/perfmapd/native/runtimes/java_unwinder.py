"""Takes the unwinder's questions about JVMs, and gives it the answers. Tells BPF of them too."""

import struct
from collections.abc import Sequence

from perfmapd.native._c import checked, ffi, lib
from perfmapd.native.drain import Drain
from perfmapd.native.runtimes.java import Look, Question

_QUESTION = struct.Struct("=QII")
_AT_A_TIME = 1024
_DEPTH_FACTOR = 4


class JavaUnwinder:
    """Any thread may call it, but only one takes questions."""

    def __init__(self, drain: Drain) -> None:
        self._c = drain.c
        self._questions = ffi.new("struct pm_java_request[]", _AT_A_TIME)

    def start(self) -> None:
        """Has it ask, from now on, whether a program that runs generated code is a JVM."""
        lib.pm_drain_read_java(self._c)

    def take_questions(self) -> list[Question]:
        count = lib.pm_drain_take_java_requests(self._c, self._questions, _AT_A_TIME)
        packed = ffi.buffer(self._questions, count * _QUESTION.size)[:]
        return list(map(Question._make, _QUESTION.iter_unpack(packed)))

    def tell_look(self, jvm: int, look: Look, descriptions: bytes = b"") -> None:
        lib.pm_drain_tell_java_look(self._c, jvm, [look], descriptions, len(descriptions))

    def tell_sites(self, questions: list[Question], sites: bytes) -> None:
        lib.pm_drain_tell_java_sites(self._c, questions, len(questions), sites, len(sites))


class JvmTable:
    """The processes of which BPF sends stamps and deep stacks. See native/bpf/runtimes/jvms.h."""

    def __init__(self, fd: int, copied_by_hooks: int, is_size_fixed: bool) -> None:
        self._fd, self._copied_by_hooks = fd, copied_by_hooks
        self.depth_factor = 1 if is_size_fixed else _DEPTH_FACTOR

    def put(self, pid: int, counters: Sequence[int]) -> None:
        fields = counters, len(counters), self._copied_by_hooks, self.depth_factor
        jvm = ffi.new("struct pm_jvm *", fields)
        checked(lib.pm_bpf_put(self._fd, ffi.new("uint32_t *", pid), jvm))

    def remove(self, pid: int) -> None:
        lib.pm_bpf_delete(self._fd, ffi.new("uint32_t *", pid))
