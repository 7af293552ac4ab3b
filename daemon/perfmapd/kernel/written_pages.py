"""Finds the read-only private mappings of files that hold pages which the process has written.

/proc/PID/maps does not say what was once writable. smaps would, but walks all of a process's
memory to do so, so only these mappings are looked up, in pagemap.
"""

import os
import re
import sys
from contextlib import suppress

from perfmapd.kernel.system import PAGE_SIZE

_READ_ONLY_PRIVATE_FILE = re.compile(rb"^(\w+)-(\w+) .-.p \S+ (?!00:00 )", re.MULTILINE)
_ENTRY_BYTES = 8
_TOP_BYTE = _ENTRY_BYTES - 1 if sys.byteorder == "little" else 0
_PRESENT, _SWAPPED, _OF_FILE = 0x80, 0x40, 0x20  # in an entry's top byte
_NOT_WRITTEN = bytes(top for top in range(256) if top & _OF_FILE or not top & (_PRESENT | _SWAPPED))
_MAX_BYTES = 1 << 30  # of one mapping, which may be terabytes of nothing


def _has_written_page(pagemap: int, start: int, end: int) -> bool:
    count = min(end - start, _MAX_BYTES) // PAGE_SIZE
    entries = os.pread(pagemap, count * _ENTRY_BYTES, start // PAGE_SIZE * _ENTRY_BYTES)
    return bool(entries[_TOP_BYTE::_ENTRY_BYTES].translate(None, _NOT_WRITTEN))


def written_mappings(tid: int, maps: bytes) -> list[int]:
    """Returns their starts. `maps` is the text of the thread's /proc/PID/maps."""
    spans = [(int(a, 16), int(b, 16)) for a, b in _READ_ONLY_PRIVATE_FILE.findall(maps)]
    with suppress(OSError), open(f"/proc/{tid}/pagemap", "rb", buffering=0) as file:
        return [start for start, end in spans if _has_written_page(file.fileno(), start, end)]
    return []
