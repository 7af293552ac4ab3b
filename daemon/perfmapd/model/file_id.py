"""The one way in which a mapping's file is identified, from the ring to the query."""

import zlib
from typing import NamedTuple, Self

from perfmapd.model.mapping import Backing, major_of, undeleted


def path_crc(backing: Backing) -> int:
    return zlib.crc32(undeleted(backing.path))


class FileId(NamedTuple):
    """What a mapping tells of its file. With the time of the mapping, it picks one content.

    A device with major number 0 may show one inode number for several files at once: btrfs does,
    for its subvolumes, and so does an overlay of several file systems. There the path counts too.
    native/unwind/code_maps.c works out the same.
    """

    device: int
    inode: int
    path_crc: int = 0

    @classmethod
    def of(cls, backing: Backing) -> Self:
        if major_of(backing.device) or not backing.inode:
            return cls(backing.device, backing.inode)
        return cls(backing.device, backing.inode, path_crc(backing))

    @property
    def key(self) -> str:
        """Gives its name in a segment's table of images."""
        return f"{self.format_1_key}:{self.path_crc:08x}" if self.path_crc else self.format_1_key

    @property
    def format_1_key(self) -> str:
        """Gives its name in format 1, which goes by device and inode alone."""
        return f"file:{self.device}:{self.inode}"
