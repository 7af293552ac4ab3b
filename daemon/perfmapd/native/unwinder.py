"""Takes the unwinder's requests for rules, and gives it rules and executable mappings."""

import os
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from perfmapd.native._c import ffi, lib
from perfmapd.native.drain import Drain

# In the place of a binary's number.
UNSOUGHT: int = lib.PM_UNSOUGHT
NO_FILE: int = lib.PM_NO_FILE  # generated code
FIRST_BINARY: int = lib.PM_FIRST_BINARY
VDSO_INODE: int = lib.PM_VDSO_INODE
MAX_CODE: int = lib.PM_MAX_CODE

Code = tuple[int, int, int, int, int, int, int, int]  # struct pm_code
_CODE = struct.Struct("=5Q2IQ")
_REQUEST = struct.Struct("=QQIIQ")
_AT_A_TIME = 4096


class RuleRequest(NamedTuple):
    """A binary or an unwind rule that the unwinder needs: struct pm_rule_request."""

    key: int  # an inode, or a site
    mapped_ns: int
    device: int  # a pid, for generated code
    binary: int
    path_crc: int


class Unwinder:
    """A drain's unwinder and map of code. Any thread may call it, but only one takes requests."""

    def __init__(self, drain: Drain) -> None:
        # Reading either waits until there is something to do.
        self.asking_fd, self.pressure_fd = (os.eventfd(0, os.EFD_CLOEXEC) for _ in range(2))
        self._c = drain.c
        self._requests = ffi.new("struct pm_rule_request[]", _AT_A_TIME)

    def start(self, walks: bool = True) -> None:
        """Starts unwinding.

        Without `walks` it only names JVMs' frames. The map of code is kept in any case.
        """
        lib.pm_drain_unwind(self._c, self.asking_fd, self.pressure_fd, walks)

    def lay_code(self, pid: int, time_ns: int, code: Sequence[Code], is_whole: bool) -> None:
        ranges = ffi.new("struct pm_code[]", code)
        lib.pm_drain_lay_code(self._c, pid, time_ns, ranges, len(code), is_whole)

    def forget_code(self, pid: int, time_ns: int) -> None:
        lib.pm_drain_forget_code(self._c, pid, time_ns)

    def take_unknown_pids(self) -> list[int]:
        to = ffi.new("uint32_t[]", _AT_A_TIME)
        return list(ffi.unpack(to, lib.pm_drain_take_unknown_pids(self._c, to, _AT_A_TIME)))

    def take_requests(self) -> list[RuleRequest]:
        count = lib.pm_drain_take_requests(self._c, self._requests, _AT_A_TIME)
        packed = ffi.buffer(self._requests, count * _REQUEST.size)[:]
        return list(map(RuleRequest._make, _REQUEST.iter_unpack(packed)))

    def tell_binary(self, request: RuleRequest, binary: int) -> None:
        lib.pm_drain_tell_binary(self._c, [request], binary)

    def tell_rules(self, requests: list[RuleRequest], rules: bytes) -> None:
        lib.pm_drain_tell_rules(self._c, requests, len(requests), rules, len(rules))

    def forget_rules(self) -> None:
        lib.pm_drain_forget_rules(self._c)


class CodeReader:
    """Lists processes' executable mappings, as far as a drain knows them. It is for one thread."""

    def __init__(self, drain: Drain) -> None:
        self._c = drain.c
        self._code = ffi.new("struct pm_code[]", MAX_CODE)

    def code_of(self, pid: int) -> Iterator[Code]:
        count = min(lib.pm_drain_code_of(self._c, pid, self._code, MAX_CODE), MAX_CODE)
        return _CODE.iter_unpack(ffi.buffer(self._code, count * _CODE.size)[:])
