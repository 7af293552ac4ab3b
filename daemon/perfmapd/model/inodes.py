"""Tells apart the files and segments that have had one device and number."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from perfmapd.model.file_id import path_crc
from perfmapd.model.mapping import SYSV_PREFIX, Backing, major_of

# Stamps of our own lie above every generation.
_BY_PATH, _BY_TIME = 1 << 32, 1 << 33
_MIN_RANDOM = 1 << 25  # 30 years of transactions, at one each 30 s
_LOOP = 7  # the major number of devices that show one image after another


class _KnownInode(NamedTuple):
    stamp: int
    generation: int
    path: bytes
    is_huge: bool


def _key(backing: Backing) -> tuple[int, int, int]:
    # A segment's number is its id, which a memfd on the same device may have too.
    is_segment = backing.path.startswith(SYSV_PREFIX)
    return backing.device, backing.inode, backing.namespace if is_segment else -1


def _needs_no_generation(backing: Backing) -> bool:
    """Says whether device and inode are enough.

    hugetlbfs never uses a number twice, and on a disk its second use has a generation.
    """
    is_segment = backing.path.startswith(SYSV_PREFIX)
    return not is_segment and (backing.is_huge or major_of(backing.device) not in (0, _LOOP))


def may_have_twins(backing: Backing) -> bool:
    """Says whether another file may have the same device, number and stamp.

    btrfs subvolumes and the layers of an overlay share one device and number their inodes apart,
    and a loop device shows one image after another. tmpfs has such a device too, but draws each
    generation at random, whereas that of btrfs counts transactions, and a snapshot keeps it.
    """
    major = major_of(backing.device)
    return major == _LOOP or (not major and not _MIN_RANDOM <= backing.stamp < _BY_PATH)


def _first_stamp(backing: Backing, earlier: _KnownInode | None, time_ns: int) -> int:
    if backing.stamp or _needs_no_generation(backing):
        return backing.stamp
    by_path = _BY_PATH + path_crc(backing)
    is_telling = not backing.path.startswith(SYSV_PREFIX) and not (
        earlier and earlier.stamp == by_path
    )
    return by_path if is_telling else _BY_TIME + time_ns


class Inodes:
    """Gives each backing a stamp, which tells it from others that have had its number.

    The stamp is the inode's generation. Some filesystems have none, and /proc may hide it.
    """

    def __init__(self, mapped_now: Callable[[], Iterable[Backing]]) -> None:
        self._mapped_now = mapped_now
        self._known: dict[tuple[int, int, int], _KnownInode] = {}
        self.settled: dict[int, Backing] = {}  # by inode: those that need nothing done

    def stamp(self, backing: Backing, time_ns: int) -> Backing:
        """Returns the backing with its stamp. It takes one whose stamp is its generation, or 0."""
        key, generation = _key(backing), backing.stamp
        known = self._known.get(key)
        if not (known and self._is_the_same(known, backing)):
            stamp = _first_stamp(backing, known, time_ns)
            known = self._known[key] = _KnownInode(stamp, generation, backing.path, backing.is_huge)
        elif generation != known.generation and generation:
            self._known[key] = known._replace(generation=generation)
        if known.stamp != generation:
            self.settled.pop(backing.inode, None)
            return backing._replace(stamp=known.stamp)
        self.settled[backing.inode] = backing
        return backing

    def _is_the_same(self, known: _KnownInode, backing: Backing) -> bool:
        if known.generation and backing.stamp:
            return known.generation == backing.stamp
        key = _key(backing)
        if not backing.path.startswith(SYSV_PREFIX) and not backing.stamp:
            is_sure = known.is_huge or _needs_no_generation(backing)
            return is_sure or backing.path in (known.path, known.path + b" (deleted)")
        # A number is not given out again while something has it mapped.
        return any(b.stamp == known.stamp and _key(b) == key for b in self._mapped_now())

    def forget_unmapped(self) -> None:
        mapped = {_key(backing) for backing in self._mapped_now() if backing.device}
        self._known = {key: known for key, known in self._known.items() if key in mapped}
        self.settled.clear()


class StampedInodes(Inodes):
    """For a tracker whose backings come with their stamps."""

    def __init__(self) -> None:
        super().__init__(tuple)

    def stamp(self, backing: Backing, time_ns: int) -> Backing:
        self.settled[backing.inode] = backing
        return backing
