"""Says what each instruction of a JVM's interpreter is part of, and how its frame is crossed."""

from bisect import bisect_right
from typing import NamedTuple

from perfmapd.native.runtimes.java import INTERPRETED, NO_FRAME, UNKNOWN, Step
from perfmapd.runtimes.java.layout import Layout
from perfmapd.runtimes.java.machine import MACHINE
from perfmapd.runtimes.java.memory import NotUpError, check

_MAX_CODELETS = 1024
_ENTRY, _LAST = "method entry point", "deoptimization entry points"
# The interpreter pushes addresses in these as its return addresses, and makes no call.
_RETURNED_TO = "return entry", "deoptimization entry", "earlyret entry", "exception"


class _Codelet(NamedTuple):
    """A piece of the interpreter."""

    start: int
    size: int
    description: str


class Interpreter:
    """One JVM's interpreter, which never changes once it is generated. Raises NotUpError before."""

    def __init__(self, layout: Layout, version: int) -> None:
        self._memory, self._version = layout.memory, version
        if not (address := layout.pointer("AbstractInterpreter::_code")):
            raise NotUpError
        queue = layout.read("StubQueue", address)
        start = queue["_stub_buffer"] + queue["_queue_begin"]
        self.addresses = range(start, queue["_stub_buffer"] + queue["_queue_end"])
        self._codelets: list[_Codelet] = []
        while start in self.addresses:
            fields = layout.read("InterpreterCodelet", start)
            check(fields["_size"] > 0 and len(self._codelets) < _MAX_CODELETS)
            description = self._memory.c_string(fields["_description"])
            self._codelets.append(_Codelet(start, fields["_size"], description))
            start += fields["_size"]
        if not self._codelets or self._codelets[-1].description != _LAST:
            raise NotUpError

    def step(self, pc: int, is_return: bool) -> Step:
        index = bisect_right(self._codelets, pc - is_return, key=lambda codelet: codelet.start)
        start, size, description = self._codelets[index - 1]
        code, at = self._memory.read(start, size), pc - start
        if is_return and any(words in description for words in _RETURNED_TO):
            return INTERPRETED
        if is_return and not MACHINE.ends_in_call(code[:at]):
            return NO_FRAME
        if not is_return and (step := MACHINE.step_in_interpreter_exit(code, at)):
            return step
        if _ENTRY not in description:
            register = None if is_return else MACHINE.BYTECODE_REGISTER
            return INTERPRETED._replace(
                bytecode_register=register, is_calling="invoke" in description
            )
        step = MACHINE.step_in_interpreter_entry(code, at, self._version)
        if not is_return:
            return step._replace(is_at_entry=True)
        return INTERPRETED if step.is_interpreted else UNKNOWN
