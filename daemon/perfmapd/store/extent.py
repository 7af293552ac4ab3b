"""Keeps the numbers of the oldest and newest segment that a recording should have.

Nothing else tells a segment that has expired from one that is missing, or shows that the last run
is. Each number is a line of fixed width, written in place, so a full disk does not stop it.
"""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from perfmapd.store import layout

_LINE = b"%012d\n"
_LINES = re.compile(rb"(\d{12})\n(\d{12})\n")


class SegmentRange(NamedTuple):
    """The numbers of the oldest and the newest segment."""

    oldest: int
    newest: int


def read_extent(directory: Path) -> SegmentRange | None:
    """Reads the file. Returns None if it is damaged, or is absent, as in format 1."""
    with suppress(OSError):
        if found := _LINES.fullmatch((directory / layout.EXTENT).read_bytes()):
            return SegmentRange(int(found[1]), int(found[2]))
    return None


def _write_line(directory: Path, line: int, number: int) -> None:
    text = _LINE % number
    with suppress(OSError):  # the recording is whole without it
        fd = os.open(directory / layout.EXTENT, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            os.pwrite(fd, text, line * len(text))
        finally:
            os.close(fd)


def write_oldest(directory: Path, number: int) -> None:
    """Stores the oldest number. Call it before dropping the segments that are older."""
    _write_line(directory, 0, number)


def write_newest(directory: Path, number: int) -> None:
    """Stores the newest number. Call it once that segment exists."""
    _write_line(directory, 1, number)
