"""A mapping is a rectangle, addresses by time. It never changes; it only ends."""

from enum import IntEnum
from typing import NamedTuple

READ, WRITE, EXECUTE, SHARED = 1, 2, 4, 8
FOREVER = 2**63 - 1


class Backing(NamedTuple):
    """What a mapping shows. Device 0 is private anonymous memory, or the kernel's own."""

    device: int  # major << 20 | minor
    inode: int
    path: bytes


ANONYMOUS = Backing(0, 0, b"")
HEAP = Backing(0, 0, b"[heap]")
VDSO = Backing(0, 0, b"[vdso]")


class Mapping(NamedTuple):
    start: int
    end: int
    offset: int
    perms: int
    backing: Backing
    born_ns: int
    reported_ns: int  # when the backing was seen; a remnant keeps that of the whole

    def cut_to(self, start: int, end: int, born_ns: int) -> "Mapping":
        offset = self.offset + start - self.start if self.backing.device else 0
        return Mapping(start, end, offset, self.perms, self.backing, born_ns, self.reported_ns)

    def shows_the_same(self, other: "Mapping") -> bool:
        """Paths aside: they change with every rename and unlink."""
        return self[:4] == other[:4] and self.backing[:2] == other.backing[:2]


class Ending(IntEnum):
    """Why a mapping ended. The values are stored."""

    NONE = 0
    UNMAPPED = 1
    REPORTED_OVER = 2  # a new mapping, a merge or an mprotect: the kernel reports them alike
    CORRECTED = 3  # /proc showed otherwise


class Lifetime(NamedTuple):
    mapping: Mapping
    died_ns: int = FOREVER
    ending: Ending = Ending.NONE
