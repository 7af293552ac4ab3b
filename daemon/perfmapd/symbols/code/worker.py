"""The process that disassembles, since the code may be anybody's. It has no privileges.

A request is `[architecture, address, code in hex, starts]`. The answer has an address, a size and
a text for each instruction.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import capstone

from perfmapd.native.privileges import confine
from perfmapd.workers.asking import serve

_MODES = {
    "x86_64": (capstone.CS_ARCH_X86, capstone.CS_MODE_64),
    "i386": (capstone.CS_ARCH_X86, capstone.CS_MODE_32),
    "aarch64": (capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM),
}


def instructions(
    architecture: str, address: int, code: bytes, starts: list[int]
) -> Iterator[tuple[int, int, str]]:
    """Yields the address, size and text of each instruction.

    It begins afresh at each known start, since code may have data in it. What the library cannot
    decode has no text. On x86 that hides where the next instruction begins, so it lasts until the
    next known start.
    """
    decoder = capstone.Cs(*_MODES[architecture])
    for at, end in pairwise(sorted({address, *starts, address + len(code)})):
        while at < end:
            for _, size, name, operands in decoder.disasm_lite(
                code[at - address : end - address], at
            ):
                yield at, size, f"{name} {operands}".rstrip()
                at += size
            if size := min(end - at, 4) if architecture == "aarch64" else end - at:
                yield at, size, ""
                at += size


def _answer(request: Any, _fds: list[int]) -> object:
    architecture, address, code, starts = request
    return list(instructions(architecture, address, bytes.fromhex(code), starts))


def main() -> None:
    confine()
    serve(_answer)


if __name__ == "__main__":
    main()
