"""Parses /proc/PID/mountinfo."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from perfmapd.model.mapping import device_of

_LINE = re.compile(rb"^\d+ \d+ (\d+):(\d+) ([^ ]+) ([^ ]+) .*? - ([^ ]+)", re.MULTILINE)
_ESCAPE = re.compile(rb"\\([0-7]{3})")


class MountEntry(NamedTuple):
    """One line of the table."""

    device: int  # as a mapping gives it
    root: bytes  # the folder of the file system that is mounted
    point: bytes
    kind: bytes  # the type of the file system


def device_in(found: os.stat_result) -> int:
    """Gives the device of a file in the form that a mapping has, which is not that of stat."""
    return device_of(os.major(found.st_dev), os.minor(found.st_dev))


def _unescaped(path: bytes) -> bytes:
    return _ESCAPE.sub(lambda code: bytes([int(code[1], 8)]), path)


def mounts_of(task: int | str = "self") -> list[MountEntry]:
    """Lists the mounts that a task sees, earlier ones first. Raises OSError."""
    lines = _LINE.findall(Path(f"/proc/{task}/mountinfo").read_bytes())
    return [
        MountEntry(device_of(int(major), int(minor)), _unescaped(root), _unescaped(point), kind)
        for major, minor, root, point, kind in lines
    ]
