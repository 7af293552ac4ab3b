"""The kinds of stack frame, and how the words of a sample's stack divide into frames."""

from collections.abc import Iterable, Sequence
from enum import StrEnum

from perfmapd.errors import UsageError

# From enum perf_callchain_context. No code lies at or above the lowest marker.
LOWEST_MARKER = 2**64 - 4095
USER_MARKER = 2**64 - 512
KERNEL_MARKER = 2**64 - 128
# The markers of a runtime's frames, which native/records.h explains.
RUNTIME_MARKER, CALLERS_MARKER, GAP_MARKER, CUT_MARKER = (2**64 - 4020 - n for n in range(4))
_LINE_BITS = 24


class FrameKind(StrEnum):
    """What a frame stands for. The values of all but the last two appear in answers."""

    KERNEL = "kernel"
    NATIVE = "native"  # user code. It may prove to be JIT code once it has been named
    JIT = "jit"
    PYTHON = "python"
    JAVA = "java"
    NAMED = "named"  # by its runtime. Its function proves to be of one of FUNCTION_KINDS
    MARKER = "marker"  # no code: a remark on the stack, such as that it ends early


KINDS_OF_CODE = frozenset(FrameKind) - {FrameKind.NAMED, FrameKind.MARKER}
KINDS_WITH_SOURCE = FrameKind.PYTHON, FrameKind.JAVA  # their path is a source file
FUNCTION_KINDS = FrameKind.PYTHON, FrameKind.JAVA, FrameKind.JIT  # enum pm_function_kind
_CONTEXTS = {
    USER_MARKER: FrameKind.NATIVE,
    CALLERS_MARKER: FrameKind.NATIVE,
    KERNEL_MARKER: FrameKind.KERNEL,
    RUNTIME_MARKER: FrameKind.NAMED,
}

# Its kind, its address, and what to name it by. There are millions, so it is a plain tuple. A NAMED
# one has the address of the code that runs it, or 0, and is named by its word.
RawFrame = tuple[FrameKind, int, int]


def kinds_named(names: Iterable[str]) -> frozenset[FrameKind]:
    """Gives the kinds of code that have these names. Raises UsageError for any other."""
    wanted = {name.strip().lower() for name in names}
    if unknown := wanted - KINDS_OF_CODE:
        choices = ", ".join(kind for kind in FrameKind if kind in KINDS_OF_CODE)
        raise UsageError(f"{min(unknown)!r} is no kind of frame.\nChoose from: {choices}.")
    return frozenset(map(FrameKind, wanted))


def function_and_line(word: int) -> tuple[int, int]:
    """Splits the word of a runtime's frame. A line of 0 is none."""
    return divmod(word, 1 << _LINE_BITS)


def kind_of_code(in_kernel: bool | int) -> FrameKind:
    """Gives the kind of the code that ran in a CPU mode."""
    return FrameKind.KERNEL if in_kernel else FrameKind.NATIVE


def is_marker(word: int) -> bool:
    """Says whether a word of a stack, or a sample's ip, is a marker rather than an address."""
    return word >= LOWEST_MARKER


def is_kernel_address(address: int) -> bool:
    """Says whether an address is in the kernel's half of the space. A marker is in neither."""
    return 1 << 63 <= address < LOWEST_MARKER


def frames_of(ip: int, in_kernel: bool, callers: Sequence[int]) -> list[RawFrame]:
    """Lists the frames in a sample's stack, leaf first, with a MARKER where some are missing.

    Addresses after a marker that is not known, such as a guest's, are left out.
    """
    frames = [(kind_of_code(in_kernel), ip, ip)]
    kind: FrameKind | None = kind_of_code(in_kernel)
    # A return address may lie past the end of the caller, so the byte before it is named. The
    # address after a marker is where the code was interrupted, and is named as it is.
    step_back = 1
    runner, is_named, is_past_gap = 0, False, False
    for word in callers:
        if word >= LOWEST_MARKER:
            kind, step_back = _CONTEXTS.get(word), int(word == CALLERS_MARKER)
            if word == GAP_MARKER:
                is_past_gap = True
                frames.append((FrameKind.MARKER, 0, 0))
            if is_named := word == RUNTIME_MARKER:
                runner = frames.pop()[1] if frames and not is_past_gap else 0
        elif is_named:
            frames.append((FrameKind.NAMED, runner, word))
        elif kind:
            frames.append((kind, word, word - step_back))
            step_back = 1
    return frames or [(kind_of_code(in_kernel), ip, ip)]
