"""Chooses the module that knows this machine's instructions."""

import os
from typing import Protocol, cast

from perfmapd.native.runtimes.java import Step
from perfmapd.runtimes.java import arm64, x86


class Machine(Protocol):
    """What each of those modules has."""

    FRAMELESS: Step
    BYTECODE_REGISTER: int  # the interpreter's

    def ends_in_call(self, code: bytes) -> bool: ...

    def begins_with_poll(self, code: bytes) -> bool: ...

    def step_in_prologue(self, code: bytes, at: int, size: int) -> Step | None: ...

    def step_in_epilogue(self, code: bytes, at: int, size: int) -> Step | None: ...

    def step_in_adapter(self, code: bytes, at: int, version: int) -> Step: ...

    def step_in_entry_barrier(self, code: bytes, at: int) -> Step | None: ...

    def step_in_interpreter_entry(self, code: bytes, at: int, version: int) -> Step: ...

    def step_in_interpreter_exit(self, code: bytes, at: int) -> Step | None: ...


MACHINE = cast(Machine, arm64 if os.uname().machine == "aarch64" else x86)
