"""Reads /proc/PID/pagemap, which says what is behind each page, and which NUMA node has a PFN."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from perfmapd.kernel import proc
from perfmapd.kernel.system import PAGE_SIZE

_ENTRY_BYTES = 8
_TOP_BYTE = _ENTRY_BYTES - 1 if sys.byteorder == "little" else 0
_PRESENT, _SWAPPED, _OF_FILE = 0x80, 0x40, 0x20  # in an entry's top byte
_PFN = (1 << 55) - 1
_NOT_WRITTEN = bytes(top for top in range(256) if top & _OF_FILE or not top & (_PRESENT | _SWAPPED))
_READ_ONLY_PRIVATE_FILE = re.compile(rb"^(\w+)-(\w+) .-.p \S+ (?!00:00 )", re.MULTILINE)
_MAX_BYTES = 1 << 30  # that are looked up of one mapping, which may be terabytes of nothing
_WIDEST_GAP = 16 * PAGE_SIZE  # one read is cheaper than two, up to about here
_ZONE = re.compile(r"^Node (\d+), zone(.*?)(?=^Node|\Z)", re.MULTILINE | re.DOTALL)


def _entries(fd: int, start: int, end: int) -> bytes:
    first, last = start // PAGE_SIZE, (end - 1) // PAGE_SIZE
    return os.pread(fd, _ENTRY_BYTES * (last + 1 - first), _ENTRY_BYTES * first)


def page_flags(fd: int, start: int, end: int) -> bytes:
    """Reads the top byte of the entry of each page in a range."""
    return _entries(fd, start, end)[_TOP_BYTE::_ENTRY_BYTES]


def has_space(fd: int) -> bool:
    """Tells whether the address space of an open pagemap is still there."""
    return bool(_entries(fd, 0, 1))


def written_mappings(tid: int, maps: bytes) -> list[int]:
    """Returns the starts of the read-only private mappings of files that hold written pages.

    `maps` is the text of the thread's /proc/PID/maps, which does not say what was once writable.
    smaps would, but walks all of a process's memory to do so.
    """
    spans = [(int(a, 16), int(b, 16)) for a, b in _READ_ONLY_PRIVATE_FILE.findall(maps)]
    with suppress(OSError), open(f"/proc/{tid}/pagemap", "rb", buffering=0) as file:
        return [start for start, end in spans if _has_written_page(file.fileno(), start, end)]
    return []


def _has_written_page(fd: int, start: int, end: int) -> bool:
    flags = page_flags(fd, start, min(end, start + _MAX_BYTES))
    return bool(flags.translate(None, _NOT_WRITTEN))


def _runs(pages: list[int]) -> Iterator[list[int]]:
    first = 0
    for index in range(1, len(pages) + 1):
        if index == len(pages) or pages[index] - pages[index - 1] > _WIDEST_GAP:
            yield pages[first:index]
            first = index


def _read(fd: int, pages: list[int]) -> dict[int, int]:
    found = {}
    for run in _runs(pages):
        first, last = run[0] // PAGE_SIZE, run[-1] // PAGE_SIZE
        entries = memoryview(_entries(fd, run[0], run[-1] + 1)).cast("Q")
        if len(entries) <= last - first:  # the process has just ended
            continue
        for page in run:
            entry = entries[page // PAGE_SIZE - first]
            # Without CAP_SYS_ADMIN every PFN reads as 0.
            if entry >> 56 & _PRESENT and entry & _PFN:
                found[page] = (entry & _PFN) * PAGE_SIZE
    return found


def read_pfns(pid: int, pages: list[int]) -> dict[int, int]:
    """Returns physical addresses by virtual, of the sorted pages that are present."""
    for tid in proc.thread_ids(pid):  # a leader that has exited shows none
        with suppress(OSError), open(f"/proc/{pid}/task/{tid}/pagemap", "rb", 0) as file:
            if has_space(file.fileno()):
                return _read(file.fileno(), pages)
    return {}


def parse_zones(text: str) -> list[tuple[int, int, int]]:
    """Returns the node of each zone, and the physical addresses that it spans."""
    zones = []
    for node, body in _ZONE.findall(text):
        if found := re.search(r"spanned +(\d{1,19})\b.*?start_pfn: +(\d{1,19})", body, re.DOTALL):
            start = int(found[2]) * PAGE_SIZE
            zones.append((int(node), start, start + int(found[1]) * PAGE_SIZE))
    return zones


def zones() -> list[tuple[int, int, int]]:
    try:
        return parse_zones(Path("/proc/zoneinfo").read_text())
    except OSError:
        return []
