"""Names addresses in the kernel's text, in its modules and in the code that it generates."""

from functools import cached_property, lru_cache
from pathlib import Path

from perfmapd.model.frames import FrameKind
from perfmapd.query.access import HIDDEN_KERNEL, KernelAccess
from perfmapd.query.spans import Spans
from perfmapd.query.symbolize.names import Name
from perfmapd.store.copies import read_table
from perfmapd.store.index import Image, parse_kernel_key
from perfmapd.store.segment import Segment
from perfmapd.symbols import kallsyms

_HIDDEN = Name("[kernel]", reason=HIDDEN_KERNEL)
_ELSEWHERE = Name("[kernel]", reason="it is in no code that the kernel has told of")
_UNREAD = Name("[kernel]", reason="the recorder could not read the kernel's symbols")


@lru_cache(maxsize=256)
def _namesakes_in(file: str) -> kallsyms.Namesakes:
    """Caches a table's namesakes. Its name is its hash, so segments and queries share the work."""
    return kallsyms.Namesakes()


class KernelNames:
    """The kernel's symbol tables in one segment."""

    def __init__(self, directory: Path, segment: Segment, access: KernelAccess) -> None:
        self._directory, self._segment, self._access = directory, segment, access
        self._names: dict[tuple[int, int], Name] = {}
        self._holders: dict[int, list[tuple[str, Image]]] = {}  # by address
        self._tables: dict[str, bytearray | None] = {}

    @cached_property
    def _images(self) -> list[tuple[str, int, int, Image]]:
        return [(*parse_kernel_key(image.key), image) for image in self._segment.kernel_images()]

    @cached_property
    def _code(self) -> Spans[tuple[str, Image]]:
        return Spans((start, end, (name, image)) for name, start, end, image in self._images)

    def changes(self, address: int | None = None) -> set[int]:
        """Gives the times at which an address may be renamed, or any may."""
        code = self._images if address is None else self._code.covering(address)
        return {t for *_, image in code for t in (image.first_ns, image.last_ns + 1)}

    def name(self, address: int, time_ns: int) -> Name:
        if not self._access.shows_name(FrameKind.KERNEL):
            return _HIDDEN
        if address not in self._holders:
            self._holders[address] = self._code.covering(address)
        for owner, image in self._holders[address]:
            module, _, symbol = owner.partition("/")
            if image.first_ns <= time_ns <= image.last_ns and (image.file or symbol):
                if (key := (image.id, address)) not in self._names:
                    self._names[key] = (
                        self._look_up(module, image.file, address)
                        if image.file
                        else Name(f"[{module}]", symbol, "kernel")
                    )
                return self._names[key]
        return _ELSEWHERE if self._images else _UNREAD

    def _look_up(self, module: str, file: str, address: int) -> Name:
        if file not in self._tables:
            self._tables[file] = read_table(self._directory, file)
        table = self._tables[file]
        if table and (symbol := kallsyms.name_at(table, address, _namesakes_in(file))):
            return Name(f"[{module}]", symbol, "kernel")
        return Name(f"[{module}]", reason="no kernel symbol in the recording covers it")
