"""The lines of /tmp/perf-PID.map: `START SIZE NAME`, both numbers in hex."""

import re

from perfmapd.model.symbols.jit_symbols import LIMIT

LONGEST_LINE = 1 << 16
_NUMBER = rb"(?:0[xX])?([0-9a-fA-F]{1,32})"
# A writer whose file is truncated under it goes on at its old offset, after a run of NULs.
_PADDING = b"\0 \t\r"
_LINE = re.compile(rb"(?:\xef\xbb\xbf)?" + _NUMBER + rb"[ \t]+" + _NUMBER + rb"(?:[ \t]+|\r*$)")

Line = tuple[int, int, bytes | None]  # start, size, name


def parse_lines(text: bytes) -> tuple[list[Line], int]:
    """Gives the lines that have a range, and how many lines were damaged.

    A damaged line that has its range is kept with no name, since it still tells that the code is
    new.
    """
    lines: list[Line] = []
    damaged = 0
    match = _LINE.match
    for line in text.split(b"\n"):
        if not (line := line.lstrip(_PADDING)):
            continue
        if not (found := match(line)):
            damaged += 1
            continue
        start, size = int(found[1], 16), int(found[2], 16)
        name = line[found.end() :].rstrip(b"\r") if len(line) <= LONGEST_LINE else None
        is_placed = start + size < LIMIT
        damaged += not (name and is_placed)
        if size and is_placed:
            lines.append((start, size, name or None))
    return lines, damaged
