"""Names addresses in the kernel's text and in its modules."""

from functools import cached_property, lru_cache
from pathlib import Path

from perfmapd.model.frames import FrameKind
from perfmapd.query.access import HIDDEN_KERNEL, KernelAccess
from perfmapd.query.symbolize.names import Name
from perfmapd.store.binary_store import read_table
from perfmapd.store.index import Image, parse_kernel_key
from perfmapd.store.segment import Segment
from perfmapd.symbols import kallsyms

_HIDDEN = Name("[kernel]", reason=HIDDEN_KERNEL)


@lru_cache(maxsize=256)
def _namesakes_in(file: str) -> kallsyms.Namesakes:
    """Caches a table's namesakes. Its name is its hash, so segments and queries share the work."""
    return kallsyms.Namesakes()


class KernelNames:
    """The kernel's symbol tables in one segment."""

    def __init__(self, directory: Path, segment: Segment, access: KernelAccess) -> None:
        self._directory, self._segment, self._access = directory, segment, access
        self._names: dict[tuple[int, int], Name] = {}
        self._tables: dict[str, bytearray | None] = {}

    @cached_property
    def _code(self) -> list[tuple[str, int, int, Image]]:
        return [(*parse_kernel_key(image.key), image) for image in self._segment.kernel_images()]

    def changes(self) -> set[int]:
        return {t for *_, image in self._code for t in (image.first_ns, image.last_ns + 1)}

    def name(self, address: int, time_ns: int) -> Name:
        if not self._access.shows_name(FrameKind.KERNEL):
            return _HIDDEN
        for module, start, end, image in self._code:
            if start <= address < end and image.first_ns <= time_ns <= image.last_ns and image.file:
                key = (image.id, address)
                if key not in self._names:
                    self._names[key] = self._look_up(module, image.file, address)
                return self._names[key]
        if self._code:
            return Name(
                "[kernel]", reason="it is in neither the kernel's text nor a known module's"
            )
        return Name("[kernel]", reason="the recorder could not read the kernel's symbols")

    def _look_up(self, module: str, file: str, address: int) -> Name:
        if file not in self._tables:
            self._tables[file] = read_table(self._directory, file)
        table = self._tables[file]
        if table and (symbol := kallsyms.name_at(table, address, _namesakes_in(file))):
            return Name(f"[{module}]", symbol, "kernel")
        return Name(f"[{module}]", reason="no kernel symbol in the recording covers it")
