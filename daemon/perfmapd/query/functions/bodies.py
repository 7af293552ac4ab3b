"""Finds the machine code that sampled frames are in, and disassembles it."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from perfmapd.native.elf import Place
from perfmapd.query.context import Context
from perfmapd.query.symbolize.file_names import FileNames
from perfmapd.query.symbolize.late_debug_files import DebugFiles
from perfmapd.query.symbolize.tree_frames import CodeLocation
from perfmapd.symbols import jitdump
from perfmapd.symbols.code.disassembler import ARCHITECTURES, Disassembler, Instruction
from perfmapd.symbols.elf_headers import Headers

LARGEST = 1 << 20  # of the functions that are disassembled
_BRANCH = re.compile(r"(?:call|jmp|j[a-z]+|bl?) #?(0x[0-9a-f]+)")


class Listed(NamedTuple):
    """An instruction, and where in the source it is."""

    address: int
    code: bytes
    text: str | None
    places: tuple[Place, ...]


class Body(NamedTuple):
    """One run of a function's instructions."""

    listing: list[Listed]
    addresses: dict[CodeLocation, int]  # of the sampled places that are in it


class Bodies:
    """Reads code from the binary store and from the JIT symbols."""

    def __init__(self, context: Context, disassembler: Disassembler) -> None:
        self._context, self._disassembler = context, disassembler
        self._setup = context.latest.summary.setup
        self._names = FileNames(context, True, self._setup.debug_dirs)

    def around(self, locations: set[CodeLocation], path: str) -> Iterator[Body]:
        """Yields the bodies that hold these places, where their bytes were kept."""
        groups = defaultdict(list)
        for location in locations:
            groups[location.copy, location.generated].append(location)
        for (copy, generated), own in groups.items():
            if copy:
                with suppress(OSError, ValueError):  # naming it has already added a note
                    yield from self._in_copy(copy, path, own)
            elif generated:
                yield from self._generated(generated, own)

    def _in_copy(self, copy: str, path: str, locations: list[CodeLocation]) -> Iterator[Body]:
        context = self._context
        folders = list(map(os.fsencode, self._setup.debug_dirs))
        offsets = [location.position for location in locations]
        with DebugFiles(context, copy, os.fsencode(path), folders) as debug:
            debug.seek()
            extents = context.elf.extents(context.copy_path(copy), offsets, debug.fds)
        with context.open_copy(copy) as file:
            machine = Headers.of_file(file.fd).machine
            for offset, address, size in sorted(extents):
                if size > LARGEST or offset < 0 or machine not in ARCHITECTURES:
                    continue
                code, shift = os.pread(file.fd, size, offset), address - offset
                addresses = {
                    o: o.position + shift for o in locations if 0 <= o.position - offset < size
                }
                if found := self._decode(ARCHITECTURES[machine], address, code, addresses):
                    yield Body(self._listing(copy, path, shift, code, found), addresses)

    def _listing(
        self, copy: str, path: str, shift: int, code: bytes, found: list[Instruction]
    ) -> list[Listed]:
        """Adds the source lines, and the name of each function that is called."""
        start = found[0].address
        names = [self._names.name(copy, at - shift, path, "elf") for at, _, _ in found]
        targets = {
            at: self._names.name(copy, target - shift, path, "elf")
            for at, _, text in found
            if (branch := _BRANCH.fullmatch(text))
            and not start <= (target := int(branch[1], 16)) < start + len(code)
            and 0 <= target - shift < 1 << 48
        }
        self._names.resolve_pending()
        listing = []
        for (at, size, text), name in zip(found, names, strict=True):
            if at in targets and (callee := targets[at].symbol or targets[at].label):
                text += f" <{callee}>"
            own = code[at - start : at - start + size]
            listing.append(Listed(at, own, text or None, name.places))
        return listing

    def _generated(
        self, generated: tuple[int, ...], locations: list[CodeLocation]
    ) -> Iterator[Body]:
        run, pid, start, size, seen_ns = generated
        kept = self._context.recording.symbol_tables(run).code_of(pid, start, seen_ns)
        if not kept or self._setup.architecture not in ARCHITECTURES.values():
            return
        code, lines = kept
        if len(code) != size:
            return
        addresses = {o: o.position for o in locations if start <= o.position < start + size}
        listing = []
        for at, length, text in self._decode(self._setup.architecture, start, code, addresses):
            places = ((None, *jitdump.line_at(lines, at - start)),) if lines else ()
            listing.append(Listed(at, code[at - start : at - start + length], text or None, places))
        if listing:
            yield Body(listing, addresses)

    def _decode(
        self, architecture: str, address: int, code: bytes, addresses: dict[CodeLocation, int]
    ) -> list[Instruction]:
        starts = {at for location, at in addresses.items() if not location.is_caller}
        return self._disassembler.instructions(architecture, address, code, starts)
