"""Turns (address space, time, address) into a name, or into the reason that there is none."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from perfmapd.maps.mapping import EXECUTE, VDSO, Backing, Lifetime
from perfmapd.maps.procmaps import spell_path
from perfmapd.native.samples import LOWEST_MARKER, USER_MARKER, Sample
from perfmapd.query.context import Context
from perfmapd.query.processes import Process
from perfmapd.query.timeline import Timeline
from perfmapd.store.index import VDSO_KEY, Image, file_key, parse_kernel_key
from perfmapd.store.segment import Segment
from perfmapd.store.vault import read_table, vault_path
from perfmapd.symbols import kallsyms
from perfmapd.symbols.elf import UnreadableError


@dataclass(slots=True, eq=False)
class Name:
    """A name from an ELF file is filled in by Namer.settle."""

    path: str | None
    symbol: str | None = None
    source: str | None = None
    reason: str | None = None


NOT_CODE = Name(None, reason="no executable mapping holds it")
Frame = tuple[int, Name]


class Namer:
    """For one segment. Looks each distinct (file, offset) up once, and in batches."""

    def __init__(self, context: Context, segment: Segment) -> None:
        self._context, self._segment = context, segment
        self._images: dict[Backing, list[Image]] = {}
        self._names: dict[tuple[object, ...], Name] = {}
        self._unsettled: dict[str, list[tuple[int, str, Name]]] = defaultdict(list)
        self._tables: dict[str, bytearray | None] = {}

    def stack(self, sample: Sample, process: Process | None) -> list[Frame]:
        """Leaf first."""
        time_ns, in_kernel = sample.time_ns, sample.in_kernel
        # Past what the tracker has seen, the map may be stale.
        is_tracked = time_ns <= self._segment.summary.tracked_ns
        tenancy = process.tenancy_at(time_ns) if process and is_tracked else None
        code = process.code(tenancy) if process and tenancy else None
        frames = []
        back = 0
        for address in (sample.ip, *sample.callers):
            if address >= LOWEST_MARKER:
                in_kernel, back = address != USER_MARKER, 0
                continue
            if in_kernel:
                name = self.of_kernel(address - back, time_ns)
            elif code and (life := code.holder(address - back, time_ns)):
                name = self.of_mapped(code, life, address - back, time_ns)
            else:
                name = NOT_CODE
            frames.append((address, name))
            # A return address may lie past the end of the caller. Its call does not.
            back = 1
        return frames

    def of_mapped(self, timeline: Timeline, life: Lifetime, address: int, time_ns: int) -> Name:
        if reason := timeline.why_distrust(life, time_ns):
            return Name(None, reason=reason)
        key = (life.mapping, address)
        if (name := self._names.get(key)) is None:
            name = self._names[key] = self._look_up(life, address)
        return name

    def _look_up(self, life: Lifetime, address: int) -> Name:
        mapping = life.mapping
        backing = mapping.backing
        name = Name(spell_path(backing.path))
        if not mapping.perms & EXECUTE:
            name.reason = "the mapping is not executable, and only code is named"
        elif backing == VDSO and not mapping.start >> 32:
            name.reason = "the vDSO of a 32-bit process is not kept"
        elif backing != VDSO and not backing.inode:
            name.reason = "anonymous memory has no symbol table"
        elif not (image := self._image(backing, mapping.reported_ns)):
            name.reason = "the file was not secured in time"
        elif not image.file:
            name.reason = f"the file was not secured: {image.problem}"
        else:
            offset = mapping.offset + address - mapping.start
            # Every process that maps this file shares the one look-up.
            key = (image.file, offset, backing)
            if key in self._names:
                return self._names[key]
            self._names[key] = name
            source = "vdso" if backing == VDSO else "elf"
            self._unsettled[image.file].append((offset, source, name))
        return name

    def _image(self, backing: Backing, mapped_ns: int) -> Image | None:
        if backing not in self._images:
            key = VDSO_KEY if backing == VDSO else file_key(backing)
            self._images[backing] = self._segment.images(key)
        fitting = [i for i in self._images[backing] if i.first_ns <= mapped_ns <= i.last_ns]
        # Should two versions of a file both claim the moment, neither is believed.
        files = {image.file for image in fitting if image.file}
        return (
            max(fitting, key=lambda i: i.file is not None) if fitting and len(files) < 2 else None
        )

    def settle(self) -> None:
        while self._unsettled:
            file, wanted = self._unsettled.popitem()
            path = vault_path(self._context.recording.directory, file)
            symbols: list[str | None] = [None] * len(wanted)
            reason = "no symbol in the file covers it; the file may be stripped"
            try:
                symbols = self._context.elf.names(path, [offset for offset, _, _ in wanted])
            except UnreadableError as error:
                reason = f"the file gives no names: {error}"
                self._context.notes.append(f"{wanted[0][2].path} gives no names: {error}")
            for (_, source, name), symbol in zip(wanted, symbols, strict=True):
                if symbol:
                    name.symbol, name.source = symbol, source
                else:
                    name.reason = reason

    @cached_property
    def _kernel_code(self) -> list[tuple[str, int, int, Image]]:
        return [(*parse_kernel_key(image.key), image) for image in self._segment.kernel_images()]

    def kernel_changes(self) -> set[int]:
        return {t for *_, image in self._kernel_code for t in (image.first_ns, image.last_ns + 1)}

    def of_kernel(self, address: int, time_ns: int) -> Name:
        for module, start, end, image in self._kernel_code:
            if start <= address < end and image.first_ns <= time_ns <= image.last_ns and image.file:
                key = (image.id, address)
                if key not in self._names:
                    self._names[key] = self._look_up_kernel(module, image.file, address)
                return self._names[key]
        if self._kernel_code:
            return Name(
                "[kernel]", reason="it is in neither the kernel's text nor a known module's"
            )
        return Name("[kernel]", reason="the recorder could not read the kernel's symbols")

    def _look_up_kernel(self, module: str, file: str, address: int) -> Name:
        if file not in self._tables:
            self._tables[file] = read_table(self._context.recording.directory, file)
        table = self._tables[file]
        if table and (symbol := kallsyms.name_at(table, address)):
            return Name(f"[{module}]", symbol, "kernel")
        return Name(f"[{module}]", reason="no kernel symbol in the recording covers it")
