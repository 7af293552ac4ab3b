"""What the recorder asks of the reader of a runtime's frames."""

import os
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from perfmapd.model.file_id import FileId
from perfmapd.native.drain import Progress
from perfmapd.open_file import OpenFile
from perfmapd.store.totals import Totals


class MappedBinary(NamedTuple):
    """An ELF file that a recorded process has mapped. It is open only for the call that has it."""

    image_id: int
    file_id: FileId
    path: str
    file: OpenFile
    found: os.stat_result


class Runtime(Protocol):
    """Reads one runtime's frames into samples. Any thread may call any method."""

    def note_binary(self, binary: MappedBinary) -> None:
        """Takes up a binary, if it is the runtime's. It is told of each once, and must be quick."""

    def forget_binaries(self, is_in_use: Callable[[int], bool]) -> None:
        """Lets go of those whose images nothing maps any longer."""

    def discover(self, pids: Iterable[int], deadline: float) -> bool:
        """Looks at running processes before they are sampled. True if it will `answer` for any."""

    def names_code_of(self, pid: int) -> bool:
        """Says whether it names a process's generated code, which then needs no perf map."""

    def answer(self) -> bool:
        """Answers what the unwinder has asked of it. Returns whether there was anything."""

    def close(self) -> None:
        """Ends any helper process."""

    def count(self, progress: Progress) -> Totals:
        """Gives its own counters, and leaves the rest at 0."""
