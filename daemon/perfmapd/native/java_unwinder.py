"""Takes the unwinder's questions about JVMs, and gives it the answers."""

import struct

from perfmapd.native._c import ffi, lib
from perfmapd.native.drain import Drain
from perfmapd.native.java import Look, Question

_QUESTION = struct.Struct("=QII")
_AT_A_TIME = 1024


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
