"""The drain's unwinder: what it asks, and what it is told."""

import os
import struct
from collections.abc import Sequence
from typing import NamedTuple

from perfmapd.native._c import ffi, lib
from perfmapd.native.drain import Drain

# In the place of a binary's number.
UNSOUGHT: int = lib.PM_UNSOUGHT
NO_FILE: int = lib.PM_NO_FILE  # generated code
FIRST_BINARY: int = lib.PM_FIRST_BINARY
VDSO_INODE: int = lib.PM_VDSO_INODE
MOST_CODE: int = lib.PM_MOST_CODE

Code = tuple[int, int, int, int, int, int, int, int]  # struct pm_code
_QUESTION = struct.Struct("=QQIIQ")
_AT_A_TIME = 4096


class Question(NamedTuple):
    """struct pm_question."""

    key: int  # an inode, or a site
    mapped_ns: int
    device: int  # a pid, for generated code
    binary: int
    path_crc: int


class Unwinder:
    """Any thread may call any method, but only one may take questions."""

    def __init__(self, drain: Drain) -> None:
        # Reading either waits until there is something to do.
        self.asking_fd, self.strained_fd = (os.eventfd(0, os.EFD_CLOEXEC) for _ in range(2))
        self._c = drain.c
        self._questions = ffi.new("struct pm_question[]", _AT_A_TIME)
        lib.pm_drain_unwind(self._c, self.asking_fd, self.strained_fd)

    def lay_code(self, pid: int, time_ns: int, code: Sequence[Code], is_whole: bool) -> None:
        ranges = ffi.new("struct pm_code[]", code)
        lib.pm_drain_lay_code(self._c, pid, time_ns, ranges, len(code), is_whole)

    def forget_code(self, pid: int, time_ns: int) -> None:
        lib.pm_drain_forget_code(self._c, pid, time_ns)

    def take_strangers(self) -> list[int]:
        to = ffi.new("uint32_t[]", _AT_A_TIME)
        return list(ffi.unpack(to, lib.pm_drain_take_strangers(self._c, to, _AT_A_TIME)))

    def take_questions(self) -> list[Question]:
        count = lib.pm_drain_take_questions(self._c, self._questions, _AT_A_TIME)
        packed = ffi.buffer(self._questions, count * _QUESTION.size)[:]
        return list(map(Question._make, _QUESTION.iter_unpack(packed)))

    def tell_binary(self, question: Question, binary: int) -> None:
        lib.pm_drain_tell_binary(self._c, [question], binary)

    def tell_rules(self, questions: list[Question], rules: bytes) -> None:
        lib.pm_drain_tell_rules(self._c, questions, len(questions), rules, len(rules))

    def forget_rules(self) -> None:
        lib.pm_drain_forget_rules(self._c)
