"""Identifies the memory object behind a mapping, which may be mapped elsewhere too."""

from collections.abc import Callable
from typing import NamedTuple

from perfmapd.model.facts import SpaceFact
from perfmapd.model.file_id import path_crc
from perfmapd.model.inodes import may_have_twins
from perfmapd.model.mapping import (
    HEAP,
    SHARED,
    STACK,
    SYSV_PREFIX,
    Backing,
    Mapping,
    is_anonymous,
    major_of,
    undeleted,
)
from perfmapd.model.memory import Origin
from perfmapd.model.procmaps import format_path

SHARED_KINDS = frozenset({"sysv", "posix", "memfd", "anon", "hugetlb", "file"})
_KINDS = {
    b"/memfd:": "memfd",
    b"/dev/shm/": "posix",
    b"/run/shm/": "posix",
    b"/dev/zero": "anon",
    b"[anon_shmem:": "anon",
}
# Each opening of these may show other memory, under one inode.
_DEVICES = (b"/dev/", b"anon_inode:")


class MemoryObject(NamedTuple):
    """A file, a shared segment or a piece of private memory, with an id that users see."""

    id: str
    kind: str
    name: str


def _name(backing: Backing) -> str:
    return format_path(undeleted(backing.path))


def _kind(backing: Backing) -> str:
    if major_of(backing.device):  # a disk's, whatever it is called
        return "file"
    if backing.path.startswith(SYSV_PREFIX):
        return "sysv"
    if backing.is_huge:
        return "hugetlb"
    usual = "device" if backing.path.startswith(_DEVICES) else "file"
    return next((kind for start, kind in _KINDS.items() if backing.path.startswith(start)), usual)


def shared_object(
    mapping: Mapping, boot_id: str, mount_namespace: Callable[[int], int]
) -> MemoryObject | None:
    """Gives a mapping's object, or None unless every process that maps it so has the same pages.

    `mount_namespace` gives that of the process at a time.
    """
    backing = mapping.backing
    is_own = not mapping.perms & SHARED and (mapping.is_copy or is_anonymous(backing))
    if is_own or not backing.device or (kind := _kind(backing)) == "device":
        return None
    family = "sysv" if kind == "sysv" else "inode"
    id = f"{family}:{boot_id[:8]}:{backing.device:x}:{backing.inode}:{backing.stamp:x}"
    if kind == "file" and may_have_twins(backing):
        id += f":{mount_namespace(mapping.reported_ns):x}:{path_crc(backing):x}"
    return MemoryObject(id, kind, _name(backing))


def own_object(
    mapping: Mapping, address: int, origin: Origin, run: int, space: SpaceFact
) -> tuple[MemoryObject, int]:
    """Gives a private mapping's object, and an address's offset.

    A child's copy is another object.
    """
    backing, prefix = mapping.backing, f"private:{run}.{space.id}"
    # The kernel may report the heap's first growth as plain anonymous memory.
    is_heap = backing is HEAP or (mapping.start == space.heap and not backing.path)
    if is_heap and 0 < space.heap <= address:
        return MemoryObject(f"{prefix}:heap", "heap", "[heap]"), address - space.heap
    if backing is STACK:  # it grows downwards, so it has no first byte to count from
        return MemoryObject(f"{prefix}:stack", "stack", "[stack]"), address
    id = f"{prefix}:{origin.born_ns}:{origin.first:x}"
    if is_anonymous(backing):
        is_named = backing.path.startswith(b"[anon:")
        return MemoryObject(id, "private", _name(backing) if is_named else "[anon]"), origin.offset
    if not backing.device:
        return MemoryObject(id, "kernel", _name(backing)), origin.offset
    kind = "device" if _kind(backing) == "device" else "copy"
    return MemoryObject(id, kind, _name(backing)), mapping.offset_of(address)
