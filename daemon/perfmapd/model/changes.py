"""What happened to an address space, as opposed to what it then held."""

from enum import IntEnum
from typing import NamedTuple

from perfmapd.model.mapping import Mapping

EVERYTHING = (0, 2**64 - 1)


class Kind(IntEnum):
    """The kind of a change to an address space. The values are stored."""

    MMAP = 1
    MUNMAP = 2
    MPROTECT = 3  # `other` is 1 if the memory could not be accessed before
    REPLACED = 4
    MOVED_IN = 5  # `other` is where from
    MOVED_OUT = 6  # `other` is where to
    MREMAP_GREW = 7
    MREMAP_SHRANK = 8
    MREMAP_LEFT = 9  # what MREMAP_DONTUNMAP leaves behind: new, empty memory
    BRK_GREW = 10
    BRK_SHRANK = 11
    STACK_GREW = 12
    SHMDT = 13
    KERNEL_UNMAPPED = 14  # by the ELF loader, io_destroy, or a call that then failed
    WITHHELD = 15  # from a child, by MADV_DONTFORK or by the kernel
    FOUND = 16  # in /proc
    MISSING = 17  # from /proc
    FORK = 18  # from here on, of the whole space; `other` is the pid, where it is of one process
    EXEC = 19
    EXIT = 20
    LEFT = 21  # the recorded cgroup, or its events in a setuid exec
    LOSS = 22


BIRTHS = frozenset(
    {Kind.MMAP, Kind.MREMAP_GREW, Kind.MREMAP_LEFT, Kind.BRK_GREW, Kind.STACK_GREW, Kind.FOUND}
)
REMOVALS = frozenset(
    {
        *(Kind.MUNMAP, Kind.REPLACED, Kind.MOVED_OUT, Kind.MREMAP_SHRANK, Kind.BRK_SHRANK),
        *(Kind.SHMDT, Kind.KERNEL_UNMAPPED, Kind.WITHHELD, Kind.MISSING),
    }
)

# Time, kind, start, end, other, and the mapping concerned if there is just one. The tracker makes
# these by the million, and a plain tuple costs a fifth of a named one.
RawChange = tuple[int, Kind, int, int, int, Mapping | None]


class Change(NamedTuple):
    """A change to an address space, as it is read back from the index."""

    time_ns: int
    kind: Kind
    start: int
    end: int
    other: int
    perms: int | None
    path: bytes | None

    @property
    def is_opening(self) -> bool:
        """Whether it made reserved memory accessible, which is how allocators commit it."""
        return self.kind is Kind.MPROTECT and self.other == 1
