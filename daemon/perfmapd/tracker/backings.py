"""Settles which file each of one space's mappings shows."""

from perfmapd.model.inodes import Inodes
from perfmapd.model.mapping import READ, SYSV_PREFIX, WRITE, Mapping, as_copy
from perfmapd.tracker.space import AddressSpace


class Backings:
    def __init__(self, inodes: Inodes, space: AddressSpace) -> None:
        self.inodes, self._space = inodes, space
        self.namespace = 0  # of IPC, as far as is known
        self.is_attaching = False  # the next segment to be reported is of an shmat

    def settle(self, mapping: Mapping, is_new: bool = False) -> Mapping:
        """Before a file's mapping is reported. Unless `is_new`, that may be for an mprotect."""
        start, end, _, perms, backing, time_ns, _ = mapping
        if backing.path.startswith(SYSV_PREFIX) and not backing.namespace:
            backing = backing._replace(namespace=self.namespace)
            is_new, self.is_attaching = is_new or self.is_attaching, False
        for old in () if is_new or backing.stamp else self._space.mappings.within(start, end):
            if old.perms != perms and old.backing[:2] == backing[:2]:
                same = backing._replace(stamp=old.backing.stamp, namespace=old.backing.namespace)
                return mapping._replace(backing=same)
        return mapping._replace(backing=self.inodes.stamp(backing, time_ns))

    def settle_found(self, mappings: list[Mapping]) -> list[Mapping]:
        """/proc does not say what was once writable, but a loader's RELRO lies just below data."""
        settled: list[Mapping] = []
        above: Mapping | None = None
        for found in reversed(mappings):
            mapping = self.settle(found) if found.backing.device else found
            is_below_data = above and above.perms == READ | WRITE and above.backing == found.backing
            if is_below_data and found.perms == READ and found.backing.device:
                mapping = mapping._replace(backing=as_copy(mapping.backing))
            settled.append(mapping)
            above = found if found.perms else above
        return settled[::-1]
