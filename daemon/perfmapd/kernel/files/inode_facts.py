"""Finds what an MMAP2 record says of a mapped file, and /proc/PID/maps does not."""

import os
import re
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from perfmapd.kernel.mount_table import device_in, mounts_of
from perfmapd.kernel.pagemap import written_mappings
from perfmapd.model.mapping import SYSV_PREFIX, Mapping, major_of
from perfmapd.model.procmaps import parse_maps
from perfmapd.native.syscalls import file_handle

# An inode's generation, whether it is huge, its IPC namespace, and whether it has been written.
Traits = tuple[int, bool, int, bool]
_NO_TRAITS = (0, False, 0, False)

_OF_FILES = re.compile(rb"^\S+ \S+ \S+ (?!00:00 ).*\n", re.MULTILINE)
_MFD_HUGE_SHIFT = 26
_MOUNTS_LAST_SECONDS = 1.0  # a device's number is soon given to another mount


def generation_in(handle: list[int], inode: int) -> int:
    """Returns the inode generation in a file handle, or 0.

    Each filesystem has its own layout. The inode's number shows that this one is understood.
    """
    low, high = inode & 0xFFFFFFFF, inode >> 32
    match handle:
        case [generation, *number] if number == [low, high]:  # tmpfs
            return generation
        case [number, generation] if number == inode:  # ext4, f2fs
            return generation
        case [a, b, generation] | [a, b, _, _, generation] if (a, b) == (low, high):  # xfs, btrfs
            return generation
    return 0


def _device_of_memfd(flags: int) -> int:
    fd = os.memfd_create("", flags)
    device = device_in(os.fstat(fd))
    os.close(fd)
    return device


@cache
def _hidden_mounts() -> dict[int, bytes]:
    """Returns the types of the kernel's mounts for memfds, segments and shared memory."""
    kinds = {os.MFD_CLOEXEC: b"tmpfs"}
    for folder in Path("/sys/kernel/mm/hugepages").glob("hugepages-*kB"):
        bits = (int(folder.name[10:-2]) << 10).bit_length() - 1
        flags = os.MFD_CLOEXEC | os.MFD_HUGETLB | bits << _MFD_HUGE_SHIFT
        kinds[flags] = b"hugetlbfs"
    mounts = {}
    for flags, kind in kinds.items():
        with suppress(OSError):
            mounts[_device_of_memfd(flags)] = kind
    return mounts


class InodeFacts:
    """Looks up those facts, without touching a file system that has a server behind it."""

    def __init__(self) -> None:
        self._mounts: dict[int, dict[int, bytes]] = {}  # by namespace, and then by device
        self._stale_at = 0.0

    def read(self, tid: int, maps: bytes, has_unseen_past: bool) -> dict[int, Traits]:
        """Returns the traits of each mapping, by its start.

        Without an unseen past, events have told what was writable.
        """
        if time.monotonic() > self._stale_at:
            self._mounts, self._stale_at = {}, time.monotonic() + _MOUNTS_LAST_SECONDS
        known: dict[object, Traits] = {}
        found = {}
        for mapping in parse_maps(b"".join(_OF_FILES.findall(maps)), 0):
            # Two segments of different namespaces may look alike.
            key = mapping if mapping.backing.path.startswith(SYSV_PREFIX) else mapping.backing
            if key not in known:
                known[key] = self._traits(tid, mapping)
            if any(known[key]):
                found[mapping.start] = known[key]
        if has_unseen_past and maps:
            for start in written_mappings(tid, maps):
                generation, is_huge, namespace, _ = found.get(start, _NO_TRAITS)
                found[start] = generation, is_huge, namespace, True
        return found

    def _traits(self, tid: int, mapping: Mapping) -> Traits:
        device, inode, path, *_ = mapping.backing
        kind = b"disk" if major_of(device) else self._kind(tid, device)
        namespace = generation = 0
        if path.startswith(SYSV_PREFIX):
            with suppress(OSError):
                namespace = os.stat(f"/proc/{tid}/ns/ipc").st_ino
        # A filesystem with a server behind it could keep us waiting for ever.
        if kind in (b"disk", b"tmpfs", b"btrfs"):
            with suppress(OSError):
                try:
                    handle = file_handle(b"/proc/%d/map_files/%x-%x" % (tid, *mapping.span))
                except PermissionError:  # that way is for root
                    handle = file_handle(b"/proc/%d/root%s" % (tid, path))
                generation = generation_in(handle, inode)
        return generation, kind == b"hugetlbfs", namespace, False

    def _kind(self, tid: int, device: int) -> bytes | None:
        if kind := _hidden_mounts().get(device):
            return kind
        for task in (tid, os.getpid()):
            with suppress(OSError):
                if (namespace := os.stat(f"/proc/{task}/ns/mnt").st_ino) not in self._mounts:
                    self._mounts[namespace] = {m.device: m.kind for m in mounts_of(task)}
                if kind := self._mounts[namespace].get(device):
                    return kind
        return None
