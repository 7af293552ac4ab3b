"""Instructions from machine code, asked of the worker."""

from collections.abc import Iterable
from typing import NamedTuple

from perfmapd.symbols.elf_headers import MACHINES
from perfmapd.workers.asking import Asker, WorkerFailedError

ARCHITECTURES = {number: name for name, number in MACHINES.items()}  # by e_machine
_TIMEOUT_SECONDS, _IDLE_SECONDS = 20.0, 20


class Instruction(NamedTuple):
    """One instruction or, with no text, some bytes that could not be decoded."""

    address: int
    size: int
    text: str


class Disassembler(Asker):
    """Has a worker with no privileges disassemble code."""

    def __init__(self) -> None:
        super().__init__(
            "perfmapd.symbols.code.worker", _TIMEOUT_SECONDS, _IDLE_SECONDS, lambda cause: None
        )

    def instructions(
        self, architecture: str, address: int, code: bytes, starts: Iterable[int]
    ) -> list[Instruction]:
        """Disassembles code, or gives nothing if the worker fails.

        `starts` are addresses at which an instruction is known to begin.
        """
        request = [architecture, address, code.hex(), list(starts)]
        try:
            rows = self.ask((address, code), request, ())
            return [Instruction(int(at), int(size), str(text)) for at, size, text in rows]
        except (WorkerFailedError, TypeError, ValueError):
            return []
