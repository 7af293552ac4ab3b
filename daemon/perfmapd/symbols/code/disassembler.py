"""Instructions from machine code, asked of the worker."""

from collections.abc import Iterable
from typing import NamedTuple

from perfmapd.workers.asking import Asker, WorkerFailedError

ARCHITECTURES = {3: "i386", 62: "x86_64", 183: "aarch64"}  # by ELF's number
_TIMEOUT_SECONDS, _IDLE_SECONDS = 20.0, 20


class Instruction(NamedTuple):
    """One instruction or, with no text, some bytes that could not be decoded."""

    address: int
    size: int
    text: str


class Disassembler(Asker):
    """Asks the worker."""

    def __init__(self) -> None:
        super().__init__(
            "perfmapd.symbols.code.worker", _TIMEOUT_SECONDS, _IDLE_SECONDS, lambda cause: None
        )

    def instructions(
        self, architecture: str, address: int, code: bytes, starts: Iterable[int]
    ) -> list[Instruction]:
        """`starts` are addresses at which one is known to begin. Gives none if the worker fails."""
        request = [architecture, address, code.hex(), list(starts)]
        try:
            rows = self.ask((address, code), request, ())
            return [Instruction(int(at), int(size), str(text)) for at, size, text in rows]
        except (WorkerFailedError, TypeError, ValueError):
            return []
