"""The ELF images that one program's memory has shown, and whether it shows them still."""

import json
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from perfmapd.model.symbols.jit_symbols import JitSymbol
from perfmapd.symbols.anon_elf import Piece, Read
from perfmapd.symbols.copied_text import PAGE, joined, pages_of

_MAX_OTHER_SAMPLES = 256
MAX_FINDINGS = 1024


class FoundImage(NamedTuple):
    """An ELF image, or a copy of a file's text, that was found in memory."""

    key: tuple[int, int]  # its source, and where its file begins or would begin
    code: list[Piece]  # in order
    identity: object
    ends: list[int]  # addresses, a page from which will differ if another file takes its place
    path: bytes
    capture: Callable[[], str | None]  # gives its name in the binary store


@dataclass
class _KnownImage:
    finding: FoundImage
    file: str | None
    ends_crc: int = 0
    confirmed_ns: int = 0
    is_stored: bool = False  # since its memory was last mapped
    crcs: dict[Piece, int] = field(default_factory=dict)  # of each page, when it was first seen
    named: dict[int, dict[Piece, int]] = field(default_factory=dict)  # by page: last confirmed


def _crc_of_ends(finding: FoundImage, read: Read) -> int:
    return zlib.crc32(b"".join(read(PAGE, address) for address in finding.ends))


class Findings:
    """The images believed to be in a program's memory. Each change returns its JIT symbols."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, int], _KnownImage] = {}
        self._other_samples: deque[tuple[int, int]] = deque(maxlen=_MAX_OTHER_SAMPLES)

    def __len__(self) -> int:
        return len(self._known)

    def within(self, start: int, end: int) -> list[tuple[int, int]]:
        """Lists the keys of the images that have code in a range."""
        return [
            key
            for key, known in self._known.items()
            if (code := known.finding.code)[0].start < end and start < code[-1].end
            if any(piece.start < end and start < piece.end for piece in code)
        ]

    def forget_outside(self, regions: Iterable[tuple[int, int]]) -> None:
        kept = {key for region in regions for key in self.within(*region)}
        self._known = {key: self._known[key] for key in kept}

    def mark_unstored(self, keys: Iterable[tuple[int, int]]) -> None:
        """Has `adopt` give these images' JIT symbols again, though they have not changed."""
        for key in keys:
            self._known[key].is_stored = False

    def note_other_code(self, address: int, time_ns: int) -> None:
        """Notes that other code ran here, so an image found later was not there all along."""
        self._other_samples.append((time_ns, address))

    def confirm(self, key: tuple[int, int], address: int, read: Read) -> bool:
        """Checks that an image is still there, by its ends and by the page that was sampled."""
        known, time_ns = self._known[key], time.monotonic_ns()
        if _crc_of_ends(known.finding, read) != known.ends_crc:
            return False
        parts = known.named.get(address // PAGE, {})
        for part in parts:
            if zlib.crc32(read(part.end - part.start, part.start)) != known.crcs[part]:
                return False
            parts[part] = time_ns
        known.confirmed_ns = time_ns
        return bool(parts) or any(part.start <= address < part.end for part in known.crcs)

    def retract(self, key: tuple[int, int]) -> list[JitSymbol]:
        known = self._known.pop(key)
        return _nameless(key, _parts(known), known.confirmed_ns, time.monotonic_ns())

    def adopt(self, finding: FoundImage, read: Read, since_ns: int) -> list[JitSymbol]:
        """Takes in an image that was found by reading that began at `since_ns`."""
        key, jit_symbols = finding.key, []
        crcs = {
            part: zlib.crc32(content)
            for piece in finding.code
            for part, content in pages_of(piece, read)
        }
        ends_crc, seen_ns = _crc_of_ends(finding, read), time.monotonic_ns()
        known = self._known.get(key)
        if not known or known.finding.identity != finding.identity:
            rivals = {other for piece in finding.code for other in self.within(*piece[:2])}
            for other in rivals | (self._known.keys() & {key}):
                jit_symbols += self.retract(other)
            seen_ns = time.monotonic_ns()
            jit_symbols += self._after_other_code(finding)
            self._known[key] = known = _KnownImage(finding, finding.capture())
        # A page that differs from what the image first had there holds someone else's code.
        sound = [part for part, crc in crcs.items() if known.crcs.setdefault(part, crc) == crc]
        before = set(_parts(known))
        is_news = not known.is_stored or not before.issuperset(sound)
        for part in before.difference(sound):
            jit_symbols += _nameless(key, [part], known.named[part.start // PAGE][part], seen_ns)
        known.finding, known.ends_crc, known.confirmed_ns = finding, ends_crc, seen_ns
        known.named = {}
        for part in sound:
            known.named.setdefault(part.start // PAGE, {})[part] = seen_ns
        if known.file and is_news:
            for start, end, offset in joined(sound):
                detail = json.dumps([known.file, offset])
                jit_symbols.append(
                    JitSymbol(start, end - start, since_ns, seen_ns, key[0], finding.path, detail)
                )
        known.is_stored = True
        return jit_symbols

    def _after_other_code(self, finding: FoundImage) -> list[JitSymbol]:
        for time_ns, address in reversed(self._other_samples):
            if any(piece.start <= address < piece.end for piece in finding.code):
                return _nameless(finding.key, finding.code, time_ns, time_ns)
        return []


def _parts(known: _KnownImage) -> list[Piece]:
    return [part for parts in known.named.values() for part in parts]


def _nameless(
    key: tuple[int, int], pieces: Iterable[Piece], since_ns: int, seen_ns: int
) -> list[JitSymbol]:
    return [
        JitSymbol(start, end - start, since_ns, seen_ns, key[0], None)
        for start, end, _ in joined(list(pieces))
    ]
