"""A finished segment's load, added up beforehand. Without the file it is worked out again."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from perfmapd.native.blocks import compress_sized, decompress_sized
from perfmapd.store import layout
from perfmapd.times import SECOND

STEP_NS = 10 * SECOND

Group = tuple[str, str | None, str | None]  # an event, a program and a cgroup


class Rollup(NamedTuple):
    """Sums of periods, by step of the wall clock and by group."""

    step_ns: int
    groups: list[Group]
    cells: bytes  # whose series are indexes in `groups`


def write_load(folder: Path, rollup: Rollup) -> None:
    plain = json.dumps(rollup.groups).encode() + b"\n" + rollup.cells
    draft = folder / f"{layout.LOAD}.new"
    with open(draft, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        file.write(compress_sized(plain))
    draft.rename(folder / layout.LOAD)


def read_load(folder: Path) -> Rollup | None:
    """Returns None if the file is missing or damaged."""
    with suppress(OSError, ValueError, TypeError):
        plain = decompress_sized((folder / layout.LOAD).read_bytes())
        text, _, cells = bytes(plain or b"").partition(b"\n")
        groups = [(event, program, cgroup) for event, program, cgroup in json.loads(text)]
        return Rollup(STEP_NS, groups, cells)
    return None
