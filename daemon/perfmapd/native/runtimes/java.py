"""What the unwinder and the reader of JVMs tell each other, packed. See native/java/api.h."""

import struct
from collections.abc import Iterable, Sequence
from hashlib import blake2b
from itertools import chain
from typing import NamedTuple, Self

from perfmapd.model.frames import FUNCTION_KINDS, FrameKind
from perfmapd.model.mapping import FOREVER
from perfmapd.native._c import lib
from perfmapd.native.runtimes.shortfalls import Shortfall

PRESENT: int = lib.PM_JAVA_PRESENT
PROCESS: int = lib.PM_JAVA_PROCESS
MOST_JVMS: int = lib.PM_MOST_JVMS
NO_LINE: int = lib.PM_WITHOUT_LINE  # in the place of a bytecode's index
FIRST_LINE: int = lib.PM_BEFORE_FIRST_LINE

_SITE, _FRAME = struct.Struct("=3QIi10B6x"), struct.Struct("=Qq")
_DESCRIPTION = struct.Struct("=I4BQIi3H2B")


class Question(NamedTuple):
    """Something that the unwinder needs to know: struct pm_java_request."""

    address: int
    jvm: int  # or a pid
    subject: int

    @property
    def is_return(self) -> bool:
        return bool(self.subject == lib.PM_JAVA_RETURN)

    @property
    def is_of_method(self) -> bool:
        return bool(self.subject == lib.PM_JAVA_METHOD)


def _characters(text: str) -> tuple[bytes, int]:
    """Gives a text as the table of functions keeps it, with the width of a character."""
    data, width = (text.encode(), 1) if text.isascii() else (text.encode("utf-32-le"), 4)
    return data[: lib.PM_LONGEST_FUNCTION_TEXT], width


class Function(NamedTuple):
    """A method or a stub: its key, and its struct pm_description."""

    key: int
    description: bytes

    @classmethod
    def of(
        cls, kind: FrameKind, name: str, file: str = "", lines: Sequence[tuple[int, int]] = ()
    ) -> Self:
        """Describes a method or a stub.

        `lines` has the index of each bytecode that begins a line, with that line, in order.
        """
        (name_bytes, name_width), (file_bytes, file_width) = map(_characters, (name, file))
        kept = lines[: lib.PM_LONGEST_LINE_TABLE // 4]
        table = struct.pack(f"={2 * len(kept)}H", *chain.from_iterable(kept))
        digest = blake2b(repr((kind, name, file)).encode() + table, digest_size=8).digest()
        key, first_line = int.from_bytes(digest), lines[0][1] if lines else 0
        header = _DESCRIPTION.pack(
            *(0, lib.PM_DESCRIPTION, lib.PM_LINES_IN_PAIRS, name_width, file_width),
            *(key, 0, first_line, len(name_bytes), len(file_bytes), len(table)),
            *(len(kept) < len(lines), FUNCTION_KINDS.index(kind)),
        )
        return cls(key, header + name_bytes + file_bytes + table)


class Step(NamedTuple):
    """How a frame is crossed. Registers have DWARF's numbers."""

    frame_bytes: int
    return_register: int | None = None
    other_return_register: int | None = None
    sender_register: int | None = None  # which has the caller's stack pointer
    method_register: int | None = None
    bytecode_register: int | None = None
    base_register: int | None = None  # from which `frame_bytes` count, if not the stack pointer
    has_frame_pointer: bool = False
    loses_sp: bool = False
    needs_compiled_caller: bool = False
    is_at_entry: bool = False
    is_calling: bool = False
    kind: int = lib.PM_JAVA_FIXED

    @property
    def is_interpreted(self) -> bool:
        return bool(self.kind == lib.PM_JAVA_INTERPRETED)

    @property
    def flags(self) -> int:
        return int(
            lib.PM_JAVA_HAS_FRAME_POINTER * self.has_frame_pointer
            | lib.PM_JAVA_LOSES_SP * self.loses_sp
            | lib.PM_JAVA_NEEDS_COMPILED_CALLER * self.needs_compiled_caller
            | lib.PM_JAVA_IS_AT_ENTRY * self.is_at_entry
            | lib.PM_JAVA_IS_CALLING * self.is_calling
        )


NO_FRAME, UNKNOWN, INTERPRETED, LINKED, SOUGHT, DEOPTIMISED = (
    Step(0, kind=getattr(lib, f"PM_JAVA_{name}"))
    for name in ("NO_FRAME", "UNKNOWN", "INTERPRETED", "LINKED", "SOUGHT", "DEOPTIMISED")
)


class Site(NamedTuple):
    """The answer to a question: struct pm_java_site."""

    step: Step
    frames: Sequence[tuple[Function, int]] = ()  # innermost first, each with its bytecode's index
    since_ns: int = 0
    until_ns: int = FOREVER
    bytecodes: range = range(0)
    shortfall: Shortfall = Shortfall.NONE

    def pack(self) -> bytes:
        step = self.step
        registers = (
            *(step.other_return_register, step.return_register, step.sender_register),
            *(step.method_register, step.bytecode_register, step.base_register),
        )
        head = _SITE.pack(
            *(self.since_ns, self.until_ns, self.bytecodes.start, len(self.bytecodes)),
            *(step.frame_bytes, step.kind, step.flags, self.shortfall, len(self.frames)),
            *(lib.PM_NO_REGISTER if number is None else number for number in registers),
        )
        return head + b"".join(_FRAME.pack(function.key, at) for function, at in self.frames)


def descriptions_of(sites: Iterable[Site]) -> bytes:
    """Packs that of each function in some sites, after its size, and padded to whole words."""
    functions = {function for site in sites for function, _ in site.frames}
    return b"".join(
        struct.pack("=Q", len(data)) + data + bytes(-len(data) % 8) for _, data in functions
    )


class Look(NamedTuple):
    """What a look at a JVM has found: struct pm_java_look."""

    time_ns: int
    epoch: int = 0
    code_start: int = 0
    code_end: int = 0
    stamp: int = 0
    uid: int = 0
    shortfall: int = Shortfall.NONE
    trusts_stamps: bool = False
    trusts_last_stamps: bool = False
