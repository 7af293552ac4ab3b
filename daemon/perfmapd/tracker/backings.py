"""Decides which file each of one space's mappings shows."""

from perfmapd.model.inodes import Inodes
from perfmapd.model.mapping import READ, SYSV_PREFIX, WRITE, Mapping, as_copy
from perfmapd.tracker.space import AddressSpace


class Backings:
    """Gives each file mapping of one space a backing that tells its file from others."""

    __slots__ = ("_space", "inodes", "is_attaching", "namespace")

    def __init__(self, inodes: Inodes, space: AddressSpace) -> None:
        self.inodes, self._space = inodes, space
        self.namespace = 0  # of IPC, as far as is known
        self.is_attaching = False  # the next segment to be reported is of an shmat

    def identify(self, mapping: Mapping, is_new: bool = False) -> Mapping:
        """Returns a file's mapping with a stamped backing. Unless new, it may be an mprotect's."""
        start, end, _, perms, backing, time_ns, _ = mapping
        if backing.path.startswith(SYSV_PREFIX) and not backing.namespace:
            backing = backing._replace(namespace=self.namespace)
            is_new, self.is_attaching = is_new or self.is_attaching, False
        if not is_new and not backing.stamp:
            for old in self._space.mappings.within(start, end):
                if old.perms != perms and old.backing.device_and_inode == backing.device_and_inode:
                    stamp, namespace = old.backing.stamp, old.backing.namespace
                    same = backing._replace(stamp=stamp, namespace=namespace)
                    return mapping._replace(backing=same)
        return mapping._replace(backing=self.inodes.stamp(backing, time_ns))

    def identify_found(self, mappings: list[Mapping]) -> list[Mapping]:
        """Identifies the files of a snapshot's mappings.

        /proc does not say what was once writable, but a loader's RELRO lies just below data.
        """
        identified: list[Mapping] = []
        above: Mapping | None = None
        for found in reversed(mappings):
            mapping = self.identify(found) if found.backing.device else found
            is_below_data = above and above.perms == READ | WRITE and above.backing == found.backing
            if is_below_data and found.perms == READ and found.backing.device:
                mapping = mapping._replace(backing=as_copy(mapping.backing))
            identified.append(mapping)
            above = found if found.perms else above
        return identified[::-1]
