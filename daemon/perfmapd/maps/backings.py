"""Settles which file each of one space's mappings shows, and whether it may be a copy of it."""

from perfmapd.maps.inodes import Inodes
from perfmapd.maps.mapping import READ, SHARED, SYSV_PREFIX, WRITE, Mapping
from perfmapd.maps.space import AddressSpace


class Backings:
    def __init__(self, inodes: Inodes, space: AddressSpace) -> None:
        self.inodes, self._space = inodes, space
        self.namespace = 0  # of IPC, as far as is known
        self.is_attaching = False  # the next segment to be reported is of an shmat

    def settle(self, mapping: Mapping, replaced: tuple[int, int] = (0, 0)) -> Mapping:
        """Before a file's mapping is reported, which may be for an mprotect or a merge."""
        start, end, _, perms, backing, time_ns, _ = mapping
        if backing.path.startswith(SYSV_PREFIX) and not backing.namespace:
            backing = backing._replace(namespace=self.namespace)
            replaced = (start, end) if self.is_attaching else replaced
            self.is_attaching = False
        parts = [
            part
            for part in self._space.mappings.within(start, end)
            if part.backing[:2] == backing[:2]
            and not replaced[0] <= max(part.start, start) < min(part.end, end) <= replaced[1]
        ]
        if not backing.stamp and (old := next((p for p in parts if p.perms != perms), None)):
            backing = backing._replace(stamp=old.backing.stamp, namespace=old.backing.namespace)
        else:
            backing = self.inodes.stamp(backing, time_ns)
        if parts and not perms & (WRITE | SHARED) and any(part.is_copy for part in parts):
            backing = backing._replace(was_writable=True)
        return mapping if backing is mapping.backing else mapping._replace(backing=backing)

    def settle_found(self, mappings: list[Mapping]) -> list[Mapping]:
        """/proc does not say what was once writable, but a loader's RELRO lies just below data."""
        settled: list[Mapping] = []
        above: Mapping | None = None
        for found in reversed(mappings):
            mapping = self.settle(found) if found.backing.device else found
            is_below_data = above and above.perms == READ | WRITE and above.backing == found.backing
            if is_below_data and found.perms == READ and found.backing.device:
                mapping = mapping._replace(backing=mapping.backing._replace(was_writable=True))
            settled.append(mapping)
            above = found if found.perms else above
        return settled[::-1]
