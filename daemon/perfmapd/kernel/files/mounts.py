"""Identifies mounts, and knows since when each has been in place."""

import os
import re
import select
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from perfmapd.kernel.mount_table import mounts_of
from perfmapd.model.mapping import FOREVER
from perfmapd.native.syscalls import mount_id
from perfmapd.open_file import OpenFile

_MAX_MOUNTS = 4096
_SERVED = b"fuse", b"nfs", b"cifs", b"smb", b"ceph", b"9p", b"virtiofs", b"lustre", b"autofs"


class Mount(NamedTuple):
    """One mounting of one file system."""

    device: int
    id: int  # never used twice, from Linux 6.8 on
    disk_sequence: str  # changes with a block device's medium, from Linux 5.15 on

    @classmethod
    def of(cls, fd: int, device: int) -> Self:
        sequence = ""
        with suppress(OSError):
            folder = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}")
            disk = folder / ".." if (folder / "partition").exists() else folder
            sequence = (disk / "diskseq").read_text()
        return cls(device, mount_id(fd), sequence)


def _is_on_our_mount(fd: int) -> bool:
    found = re.search(rb"mnt_id:\s*(\d+)", Path(f"/proc/self/fdinfo/{fd}").read_bytes())
    # The table is not parsed, since it may be long and the opener is racing an unlink.
    table = b"\n" + Path("/proc/self/mountinfo").read_bytes()
    return bool(found and b"\n%s " % found[1] in table)


class MountTimes:
    """Since when each mount has been in place.

    Our own mount table says when it has changed. Of other mounts, only a mapping can tell.
    """

    def __init__(self) -> None:
        self._since_ns: dict[Mount, int] = {}
        self._table_fd = os.open("/proc/self/mountinfo", os.O_RDONLY)
        self._table_lock, self._table_changes = threading.Lock(), select.poll()
        self._table_changes.register(self._table_fd, select.POLLPRI)
        self._table_ns = time.monotonic_ns()  # it has not changed since

    def note(self, mount: Mount, time_ns: int) -> None:
        """Remembers that it was in place at that time."""
        if len(self._since_ns) >= _MAX_MOUNTS:
            self._since_ns.clear()
        self._since_ns[mount] = min(time_ns, self._since_ns.get(mount, FOREVER))

    def was_in_place(self, mount: Mount, file: OpenFile, time_ns: int) -> bool:
        """Tells whether the mount, which the file is on, is known to have been there then."""
        if time_ns < self._since_ns.get(mount, FOREVER) and file.apply(_is_on_our_mount):
            with self._table_lock:
                if self._table_changes.poll(0):
                    self._table_ns = time.monotonic_ns()
            self.note(mount, self._table_ns)
        return time_ns >= self._since_ns.get(mount, FOREVER)


class LocalMounts:
    """Tells from a path alone, without touching it, whether it has no server behind it."""

    def __init__(self) -> None:
        self._is_local = {mount.point: not mount.kind.startswith(_SERVED) for mount in mounts_of()}

    def holds(self, path: bytes) -> bool:
        place = os.path.normpath(path)
        while place not in self._is_local and place != os.path.dirname(place):
            place = os.path.dirname(place)
        return self._is_local.get(place, True)
