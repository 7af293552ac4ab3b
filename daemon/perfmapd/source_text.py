"""Reads the source file of a sampled function, unless it may no longer be what ran."""

import os
import stat
from contextlib import suppress

from perfmapd.query.rows.reports import AnnotationRow

LINES_AROUND = 3  # that are shown on each side of a sampled one
_LARGEST = 16 << 20
_TICKS_NS = 20_000_000  # by which a process's start may be known too early


class NoSourceError(Exception):
    """Says why a file's text is not shown."""


def read_source(row: AnnotationRow, host: str) -> list[str]:
    """Gives the lines of a row's file, on the host that recorded it. Raises NoSourceError."""
    file, is_script = row["file"] or "", row["frame_kind"] != "native"
    if host != os.uname().nodename:
        raise NoSourceError(f"it was recorded on {host}")
    if not file.startswith("/"):
        raise NoSourceError("its folder is not known")
    if is_script and row["in_container"]:
        raise NoSourceError("it is in a container")
    try:
        if not stat.S_ISREG((found := os.stat(file)).st_mode) or found.st_size > _LARGEST:
            raise NoSourceError("it is no text file")
        # A deployment may keep a script's date, but cannot keep that of its inode.
        changed_ns = found.st_ctime_ns if is_script else found.st_mtime_ns
        if changed_ns > row["loaded_wall_ns"] + _TICKS_NS:
            raise NoSourceError("it has changed since the process began")
        with suppress(FileNotFoundError):
            if not is_script and changed_ns > os.stat(row["path"] or "").st_mtime_ns:
                raise NoSourceError("it is newer than the binary")
        with open(file, encoding="utf-8-sig", errors="backslashreplace") as text:
            return text.read(found.st_size).expandtabs().split("\n")
    except (OSError, ValueError) as error:
        raise NoSourceError(getattr(error, "strerror", None) or str(error)) from None
