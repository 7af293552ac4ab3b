"""Physical memory: which frame is behind a process's page, and which NUMA node has a frame."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from perfmapd.kernel import proc
from perfmapd.kernel.system import PAGE_SIZE

_PRESENT, _FRAME = 1 << 63, (1 << 55) - 1  # in an entry of pagemap
_WIDEST_GAP = 16 * PAGE_SIZE  # one read is cheaper than two, up to about here
_ZONE = re.compile(r"^Node (\d+), zone(.*?)(?=^Node|\Z)", re.MULTILINE | re.DOTALL)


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
        entries = memoryview(os.pread(fd, 8 * (last + 1 - first), 8 * first)).cast("Q")
        for page in run if len(entries) > last - first else ():
            # Without CAP_SYS_ADMIN every frame reads as 0.
            if (entry := entries[page // PAGE_SIZE - first]) & _PRESENT and entry & _FRAME:
                found[page] = (entry & _FRAME) * PAGE_SIZE
    return found


def read_pfns(pid: int, pages: list[int]) -> dict[int, int]:
    """Returns physical addresses by virtual, of the sorted pages that are present."""
    for tid in proc.thread_ids(pid):  # a leader that has exited shows none
        with suppress(OSError), open(f"/proc/{pid}/task/{tid}/pagemap", "rb", 0) as file:
            if os.pread(file.fileno(), 8, 0):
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
