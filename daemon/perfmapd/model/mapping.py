"""A mapping is a rectangle, addresses by time. It never changes; it only ends."""

from functools import lru_cache, partial
from typing import Any, NamedTuple

READ, WRITE, EXECUTE, SHARED = 1, 2, 4, 8
ACCESSIBLE = READ | WRITE | EXECUTE  # memory with none of these is only reserved
SMALLEST_PAGE_BITS = 12  # on any machine
FOREVER = 2**63 - 1
NO_DEVICE = 2**32 - 1  # of an imported file that came with no inode, and was given a made-up one


class Backing(NamedTuple):
    """What a mapping shows. Device 0 is private anonymous memory, or the kernel's own."""

    device: int  # major << 20 | minor
    inode: int
    path: bytes
    stamp: int = 0  # tells it from others that have had its number; see inodes.py
    is_huge: bool = False  # it is on hugetlbfs
    namespace: int = 0  # of a System V segment
    was_writable: bool = False  # of a private mapping that no longer is

    @property
    def device_and_inode(self) -> tuple[int, int]:
        return self.device, self.inode


ANONYMOUS = Backing(0, 0, b"")
HEAP = Backing(0, 0, b"[heap]")
STACK = Backing(0, 0, b"[stack]")
VDSO = Backing(0, 0, b"[vdso]")
_USUAL = {backing.path: backing for backing in (ANONYMOUS, HEAP, STACK, VDSO)}
_USUAL[b"//anon"] = ANONYMOUS  # as perf_event names it


def backing_of(device: int, inode: int, path: bytes, *more: Any) -> Backing:
    """Makes a backing. The constants above come back as themselves, so `is` can test for them."""
    return (not (device or inode) and _USUAL.get(path)) or Backing(device, inode, path, *more)


@lru_cache(1 << 14)
def interned(backing: Backing) -> Backing:
    """Returns one object for equal backings, as far as they are in recent use."""
    return backing


def device_of(major: int, minor: int) -> int:
    return major << 20 | minor


def major_of(device: int) -> int:
    """Gives a device's major number, which is 0 unless it is a block device."""
    return device >> 20


def minor_of(device: int) -> int:
    return device & 0xFFFFF


def undeleted(path: bytes) -> bytes:
    return path.removesuffix(b" (deleted)")


def may_end_with(path: bytes, reported: bytes) -> bool:
    """Says whether a path ends with one that an MMAP2 gave, from another root or from a layer.

    In an overlay's layer, a file that has just been copied up is "/ (deleted)".
    """
    return undeleted(path).endswith(undeleted(reported).rstrip(b"/"))


def as_copy(backing: Backing) -> Backing:
    """Returns the backing with `was_writable` set."""
    return tuple.__new__(Backing, (*backing[:-1], True))


SYSV_PREFIX = b"/SYSV"
_SHARED_ANONYMOUS = (b"/dev/zero", SYSV_PREFIX, b"/anon_hugepage")


def is_memfd(backing: Backing) -> bool:
    return backing.path.startswith(b"/memfd:")


def is_anonymous(backing: Backing) -> bool:
    """Says whether it is a process's own memory, private or shared, with no file to open."""
    if backing.device:
        return backing.path.startswith(_SHARED_ANONYMOUS)
    return not backing.path.startswith((b"[v", b"[u"))  # vdso, vsyscall, uprobes


class Mapping(NamedTuple):
    """A range of addresses with one backing and one set of permissions, from its birth on."""

    start: int
    end: int
    offset: int
    perms: int
    backing: Backing
    born_ns: int
    reported_ns: int  # when the backing was seen; a remnant keeps that of the whole

    @property
    def span(self) -> tuple[int, int]:
        return self.start, self.end

    @property
    def is_copy(self) -> bool:
        """Says whether it is private and has been writable, so that any page may be its own."""
        return not self.perms & SHARED and (bool(self.perms & WRITE) or self.backing.was_writable)

    def offset_of(self, address: int) -> int:
        """Gives the offset of an address in the mapped file."""
        return self.offset + address - self.start

    def cut_to(self, start: int, end: int) -> "Mapping":
        offset = self.offset_of(start) if self.backing.device else 0
        return Mapping(start, end, offset, *self[3:])

    def shows_the_same(self, other: "Mapping") -> bool:
        """Compares two mappings. A file's path is ignored: a rename or unlink changes it."""
        told_by = 2 if self.backing.device else 3  # fields: device, inode and perhaps path
        return self[:4] == other[:4] and self.backing[:told_by] == other.backing[:told_by]

    def is_overlay_of(self, reported: "Mapping") -> bool:
        """Says whether this may be how /proc shows a mapping whose MMAP2 told of a layer.

        They differ so from Linux 6.8 to 6.12.54, unless the probe corrects the report.
        """
        own, other = self.backing, reported.backing
        return (
            bool(own.inode and other.inode)
            and not major_of(own.device)
            and own.device != other.device
            and self.start - self.offset == reported.start - reported.offset
            and may_end_with(own.path, other.path)
        )


# Makes a mapping of a tuple of its fields, twice as fast as calling the class.
new_mapping = partial(tuple.__new__, Mapping)


class Lifetime(NamedTuple):
    """A mapping, and when it ended."""

    mapping: Mapping
    died_ns: int = FOREVER
