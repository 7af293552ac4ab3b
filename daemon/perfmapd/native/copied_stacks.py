"""Unwinds copies of stacks that come from no ring. See native/unwind/copied_stacks.c."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from perfmapd.native._c import ffi, lib, owned
from perfmapd.native.unwinder import Code

REGISTER_COUNT = 33  # by their DWARF numbers, and then the pc
_AT_A_TIME = 256


def code_table(code: Sequence[Code]) -> Any:
    """Packs a process's executable mappings, which are sorted."""
    return ffi.new("struct pm_code[]", code)


class CopiedStacks:
    """Unwinds copied stacks.

    `rules_at` is given a binary's number and sites in it, and returns their rules.
    """

    def __init__(self, is_arm64: bool, rules_at: Callable[[int, list[int]], bytes]) -> None:
        self._c = owned(lib.pm_copied_stacks_new(is_arm64), lib.pm_copied_stacks_free)
        self._rules_at = rules_at
        self._size = ffi.new("size_t *")
        self._requests = ffi.new("struct pm_rule_request[]", _AT_A_TIME)

    def callers(self, code: Any, registers: "array[int]", stack: bytes, is_cut: bool) -> bytes:
        """Returns the callers and how the stack ends, packed. `is_cut` if it filled its room."""
        state = ffi.from_buffer("uint64_t[]", registers), stack, len(stack), is_cut
        while True:
            at = lib.pm_copied_stacks_walk(self._c, code, len(code), *state, self._size)
            if self._size[0]:
                return bytes(ffi.buffer(at, self._size[0]))
            self._answer()

    def _answer(self) -> None:
        if not (count := lib.pm_copied_stacks_take_requests(self._c, self._requests, _AT_A_TIME)):
            raise MemoryError  # nothing else keeps a walk from either ending or asking
        by_binary = defaultdict(list)
        for request in self._requests[0:count]:
            by_binary[request.binary].append(request)
        for binary, asked in by_binary.items():
            rules = self._rules_at(binary, [request.key for request in asked])
            lib.pm_copied_stacks_tell_rules(self._c, asked, len(asked), rules, len(rules))
