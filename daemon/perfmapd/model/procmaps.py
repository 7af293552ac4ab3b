"""Parses and formats the fields of /proc/PID/maps."""

import re
from functools import lru_cache

from perfmapd.model.mapping import (
    EXECUTE,
    READ,
    SHARED,
    WRITE,
    Mapping,
    backing_of,
    device_of,
    major_of,
    minor_of,
)

_LINE = re.compile(
    rb"^([0-9a-f]{1,16})-([0-9a-f]{1,16}) ([r-][w-][x-][sp]) ([0-9a-f]{1,16}) "
    rb"([0-9a-f]+):([0-9a-f]+) (\d{1,20}) *(.*)$",
    re.MULTILINE,
)


def format_perms(perms: int) -> str:
    letters = (("r", READ), ("w", WRITE), ("x", EXECUTE))
    access = "".join(letter if perms & bit else "-" for letter, bit in letters)
    return access + ("s" if perms & SHARED else "p")


_PERMS = {format_perms(perms).encode(): perms for perms in range(16)}


def format_device(device: int) -> str:
    return f"{major_of(device):02x}:{minor_of(device):02x}"


@lru_cache(4096)
def format_path(path: bytes) -> str:
    return path.replace(b"\n", b"\\012").decode(errors="backslashreplace")


def parse_maps(
    text: bytes, time_ns: int, traits: dict[int, tuple[int, bool, int, bool]] | None = None
) -> list[Mapping]:
    """Parses the file. `traits` has more of a backing's fields, by the start of its mapping."""
    more = (traits or {}).get
    return [
        Mapping(
            at := int(start, 16),
            int(end, 16),
            int(offset, 16),
            _PERMS[perms],
            backing_of(device_of(int(major, 16), int(minor, 16)), int(inode), path, *more(at, ())),
            time_ns,
            time_ns,
        )
        for start, end, perms, offset, major, minor, inode, path in _LINE.findall(text)
    ]
