"""Chooses the module that knows this machine's instructions."""

import os
from typing import Protocol, cast

from perfmapd.native.runtimes.java import Step
from perfmapd.runtimes.java import arm64, x86


class Machine(Protocol):
    """What x86.py and arm64.py each provide. `at` is an offset in `code`, and `size` a frame's."""

    FRAMELESS: Step
    BYTECODE_REGISTER: int  # the interpreter's

    def ends_in_call(self, code: bytes) -> bool: ...

    def begins_with_poll(self, code: bytes) -> bool: ...

    def step_in_prologue(self, code: bytes, at: int, size: int) -> Step | None:
        """Gives the step in code that begins at a method's entry, or None once it has a frame."""

    def step_in_epilogue(self, code: bytes, at: int, size: int) -> Step | None:
        """Gives the step in the code around an exit, or None while the frame is still whole."""

    def step_in_adapter(self, code: bytes, at: int, version: int) -> Step:
        """Gives the step in an adapter between interpreted and compiled calls."""

    def step_in_entry_barrier(self, code: bytes, at: int) -> Step | None:
        """Gives the step in the stub that checks a method after a collection, or None elsewhere."""

    def step_in_interpreter_entry(self, code: bytes, at: int, version: int) -> Step:
        """Gives the step in a codelet that builds an interpreted method's frame."""

    def step_in_interpreter_exit(self, code: bytes, at: int) -> Step | None:
        """Gives the step in a codelet once the frame has been left, or else None."""


MACHINE = cast(Machine, arm64 if os.uname().machine == "aarch64" else x86)
