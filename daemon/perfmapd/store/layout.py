"""Which files make a recording, and the version of their format."""

import fcntl
import json
import os
import struct
from contextlib import suppress
from pathlib import Path

from perfmapd.errors import PerfmapdError

# The format that this release writes. Each segment's summary has its own number. The marker has the
# latest in which the directory was written to, which keeps earlier releases out of it.
FORMAT = 2
READABLE_FORMATS = (1, 2)

MARKER = "format.json"
LOCK = "lock"
EXTENT = "extent"
BINARIES = "binaries"
SEGMENTS = "segments"
JIT_SYMBOLS = "listings"
NAMES = (MARKER, LOCK, EXTENT, BINARIES, SEGMENTS, JIT_SYMBOLS)
# In each segment:
SAMPLES = "samples"
JOURNAL = "journal"
MAP_STACKS = "map-stacks"
WAITS = "waits"
LOAD = "load"
INDEX = "index.db"
SUMMARY = "summary"

BLOCK = 4096  # the least that a file takes
_FLOCK = struct.Struct("hhqqi4x")


def segment_folder(directory: Path, number: int) -> Path:
    return directory / SEGMENTS / f"{number:08}"


def jit_symbols_path(directory: Path, run: int) -> Path:
    return directory / JIT_SYMBOLS / f"{run:08}.db"


def segment_numbers(directory: Path) -> list[int]:
    return sorted(int(name) for name in os.listdir(directory / SEGMENTS) if name.isdecimal())


def size_of(folder: Path) -> int:
    """Returns a folder's size with its files: by blocks or by length, whichever is more."""
    size = BLOCK
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                found = entry.stat(follow_symlinks=False)
                size += max(found.st_size, found.st_blocks * 512)
    return size


def free_space(directory: Path) -> int:
    """Returns the free space, without root's reserve, which is for emergencies."""
    found = os.statvfs(directory)
    return found.f_bavail * found.f_frsize if found.f_blocks else 1 << 62  # ramfs does not say


def check_format(directory: Path) -> int:
    """Returns the marker's format. Raises FileNotFoundError if there is no recording here."""
    marker = directory / MARKER
    try:
        found = json.loads(marker.read_bytes())["perfmapd_format"]
    except (ValueError, KeyError, TypeError):
        raise PerfmapdError(
            f"{marker} is damaged, or is not perfmapd's.\nName another directory with --state-dir."
        ) from None
    if found not in READABLE_FORMATS:
        raise PerfmapdError(
            f"{directory} holds a recording of format {found}, and this release knows those up to "
            f"{FORMAT}.\nUpgrade perfmapd, or name another directory with --state-dir."
        )
    return int(found)


def write_marker(directory: Path) -> None:
    draft = directory / f"{MARKER}.new"
    with draft.open("w") as file:
        print(json.dumps({"perfmapd_format": FORMAT}), file=file, flush=True)
        os.fsync(file.fileno())
    draft.rename(directory / MARKER)


# An open-file-description lock dies with its holder, and can be tested without being taken.
def take_lock(fd: int) -> bool:
    try:
        fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
    except BlockingIOError:
        return False
    return True


def is_locked(directory: Path) -> bool:
    try:
        with (directory / LOCK).open("rb") as file:
            held = fcntl.fcntl(file, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_RDLCK, 0, 0, 0, 0))
    except OSError:
        return False
    return bool(_FLOCK.unpack(held)[0] != fcntl.F_UNLCK)
