"""The kinds of stack frame, and how the words of a sample's stack divide into frames."""

from collections.abc import Iterator, Sequence
from enum import StrEnum

# From enum perf_callchain_context. No code lies at or above the lowest marker.
LOWEST_MARKER = 2**64 - 4095
USER_MARKER = 2**64 - 512
KERNEL_MARKER = 2**64 - 128


class FrameKind(StrEnum):
    """What a frame stands for. The values of all but MARKER appear in answers."""

    KERNEL = "kernel"
    NATIVE = "native"  # user code. It may prove to be JIT code once it has been named
    JIT = "jit"
    MARKER = "marker"  # no code: a remark on the stack, such as that it ends early


_CONTEXTS = {USER_MARKER: FrameKind.NATIVE, KERNEL_MARKER: FrameKind.KERNEL}

# Its kind, its address, and the address to name it by. There are millions, so it is a plain tuple.
RawFrame = tuple[FrameKind, int, int]


def kind_of_code(in_kernel: bool | int) -> FrameKind:
    """Gives the kind of the code that ran in a CPU mode."""
    return FrameKind.KERNEL if in_kernel else FrameKind.NATIVE


def is_marker(word: int) -> bool:
    """Says whether a word of a stack, or a sample's ip, is a marker rather than an address."""
    return word >= LOWEST_MARKER


def is_kernel_address(address: int) -> bool:
    """Says whether an address is in the kernel's half of the space. A marker is in neither."""
    return 1 << 63 <= address < LOWEST_MARKER


def frames_of(ip: int, in_kernel: bool, callers: Sequence[int]) -> Iterator[RawFrame]:
    """Yields the frames of code in a sample's stack, leaf first.

    Addresses after a marker that is not known, such as a guest's, are left out.
    """
    yield kind_of_code(in_kernel), ip, ip
    kind: FrameKind | None = kind_of_code(in_kernel)
    # A return address may lie past the end of the caller, so the byte before it is named. The
    # address after a marker is where the code was interrupted, and is named as it is.
    step_back = 1
    for word in callers:
        if word >= LOWEST_MARKER:
            kind = _CONTEXTS.get(word)
            step_back = 0
        elif kind:
            yield kind, word, word - step_back
            step_back = 1
