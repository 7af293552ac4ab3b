"""Opens the very file that a process mapped, whatever has happened to its path since."""

import fcntl
import os
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack

from perfmapd.errors import is_out_of_descriptors
from perfmapd.kernel import proc
from perfmapd.kernel.mount_table import device_in
from perfmapd.model.events import Mmap
from perfmapd.model.mapping import Backing, major_of, may_end_with, undeleted
from perfmapd.model.procmaps import parse_maps
from perfmapd.native import syscalls
from perfmapd.native.perf_map_watcher import FILE_CLOCK_LAG_NS

_FS_IOC_GETVERSION = 0x80087601
_BELOW_XINO = (1 << 52) - 1  # with xino, an overlay numbers its layers in an inode's top bits


def _ways_to(event: Mmap, relative: int | None) -> Iterator[tuple[str | bytes, bool]]:
    """Paths that may lead to it, each with whether it is the process's own path to the file."""
    mapping = event.mapping
    path = undeleted(mapping.backing.path)
    for task in dict.fromkeys((event.tid, event.pid)):
        link = f"/proc/{task}/map_files/{mapping.start:x}-{mapping.end:x}"  # root only
        yield link, _leads_to(link, mapping.backing)
        yield b"/proc/%d/root%s" % (task, path), True
    if relative:
        yield b"/proc/%d/root%s" % (relative, path), True
    yield path, False
    # It has been deleted or moved, and the mapping has been split, or we are not root.
    yield (link := f"/proc/{event.pid}/exe"), _leads_to(link, mapping.backing)
    for other in still_mapped(event):
        yield (link := f"/proc/{event.pid}/map_files/{other}"), _leads_to(link, mapping.backing)
    for link in proc.descriptors(event.pid, event.pid):
        yield link, False


def _leads_to(link: str, backing: Backing) -> bool:
    """Tells whether a link in /proc has the mapping's path, where that tells files apart.

    It is spelled from our root, and the mapping's from the process's.
    """
    if major_of(backing.device):
        return True
    try:
        return may_end_with(os.readlink(os.fsencode(link)), backing.path)
    except OSError:
        return False


def still_mapped(event: Mmap) -> list[str]:
    """Returns the ranges at which the process has that file mapped now."""
    try:
        now = parse_maps(proc.maps(event.pid, [event.tid, event.pid])[0], 0)
    except OSError:
        return []
    then = event.mapping
    same = (
        m
        for m in now
        if m.backing.device_and_inode == then.backing.device_and_inode or m.is_overlay_of(then)
    )
    return [f"{mapping.start:x}-{mapping.end:x}" for mapping in same]


def has_made_up_device(found: os.stat_result, backing: Backing) -> bool:
    """Tells whether stat gives another device than the mapping, as on btrfs and some overlays.

    Then other files may show the same device and inode in a mapping.
    """
    return device_in(found) != backing.device


def _has_its_numbers(found: os.stat_result, backing: Backing, is_own_view: bool) -> bool:
    if not has_made_up_device(found, backing):
        return found.st_ino == backing.inode
    is_its_inode = backing.inode in (found.st_ino, found.st_ino & _BELOW_XINO)
    return is_own_view and not os.major(found.st_dev) and is_its_inode


def _maps_alike(fd: int, event: Mmap) -> bool:
    """Tells whether the kernel says the same of a mapping of this file as it did of that one."""
    device, inode, generation = syscalls.identify_by_mapping(fd)
    is_same_inode = (device, inode) == event.mapping.backing.device_and_inode
    return is_same_inode and event.generation in (0, generation)


def _is_reborn(fd: int, event: Mmap) -> bool:
    """Tells whether the inode number has since passed to another file."""
    try:
        generation = int.from_bytes(fcntl.ioctl(fd, _FS_IOC_GETVERSION, bytes(8))[:4], "little")
    except OSError:
        return False
    return bool(event.generation and generation and generation != event.generation)


def _open_if_mapped(handle: int, event: Mmap, is_own_view: bool) -> int | None:
    """Opens the file behind an O_PATH descriptor, if it is the one that was mapped."""
    found = os.fstat(handle)
    if not stat.S_ISREG(found.st_mode):
        return None
    has_numbers = _has_its_numbers(found, event.mapping.backing, is_own_view)
    # Before Linux 6.12.55 MMAP2 tells of an overlay's layer, and stat may not.
    if not has_numbers and not (is_own_view and syscalls.is_on_overlay(handle)):
        return None
    with ExitStack() as if_another:
        fd = os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK)
        if_another.callback(os.close, fd)
        is_the_file = not _is_reborn(fd, event) if has_numbers else _maps_alike(fd, event)
        if not is_the_file:
            return None
        if_another.pop_all()
    return fd


def open_mapped(event: Mmap, relative: int | None = None) -> int:
    """Opens the mapped file for reading. Raises OSError: FileNotFoundError if it has gone.

    `relative` is a task that sees the same files, and may have outlived the process.
    """
    failure: OSError = FileNotFoundError()
    for path, is_own_view in _ways_to(event, relative):
        try:
            # Until it is known for what it is, opening it could block, or set off a device.
            handle = os.open(path, os.O_PATH)
        except OSError as error:
            if is_out_of_descriptors(error):
                raise
            continue
        try:
            if (fd := _open_if_mapped(handle, event, is_own_view)) is not None:
                return fd
        except OSError as error:
            failure = error
        finally:
            os.close(handle)
    raise failure


def changed_ns(found: os.stat_result) -> int:
    """Gives a file's ctime by CLOCK_MONOTONIC."""
    return found.st_ctime_ns - time.time_ns() + time.monotonic_ns()


def is_as_mapped(found: os.stat_result, event: Mmap) -> bool:
    """Tells whether the file still holds the bytes that it held when it was mapped."""
    now_ns = time.time_ns()
    mapped_ns = event.time_ns + now_ns - time.monotonic_ns()
    if found.st_ctime_ns + FILE_CLOCK_LAG_NS <= mapped_ns:
        return True
    if mapped_ns < found.st_mtime_ns <= now_ns:
        return False
    # Something changed about then. It may be a rename or chmod, or a copy that kept an old mtime.
    return not found.st_nlink or bool(still_mapped(event))
