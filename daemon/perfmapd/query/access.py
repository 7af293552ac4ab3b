"""Which processes a viewer may see, and at which times. What is not known is not shown."""

from collections import defaultdict
from collections.abc import Iterator

from perfmapd.errors import PerfmapdError
from perfmapd.model.facts import MmBinding, Ownership
from perfmapd.model.mapping import FOREVER
from perfmapd.query.context import Context
from perfmapd.store.segment import Segment

_OTHERS = "Root, and the group that is perfmapd's access_group, see everything"
ONLY_OWN = f"only your own processes are shown, and no kernel code. {_OTHERS}"
HIDDEN_KERNEL = f"kernel code is not shown to you. {_OTHERS}"
HIDDEN_PHYSICAL = (
    "physical addresses are shown only to root and, by a recorder, to its access_group"
)


def not_recorded(context: Context, pid: int) -> PerfmapdError:
    """An ordinary user is not told which of the two it is."""
    if context.viewer.user:
        return PerfmapdError(
            f"pid {pid} is not in this recording, or was not yours to ptrace at that time.\n"
            f"`perfmapctl ps` lists those that you may see. {_OTHERS}."
        )
    return PerfmapdError(
        f"pid {pid} is not in this recording.\n`perfmapctl ps` lists those that are."
    )


class Access:
    """To one segment. Processes are known by their ids, and intervals include both ends."""

    def __init__(self, context: Context, segment: Segment) -> None:
        self.is_whole = context.viewer.user is None
        self._owned: dict[int, list[Ownership]] = defaultdict(list)
        if not (user := context.viewer.user):
            return
        # One that is open as a segment ends is confirmed as the next begins.
        following = context.recording.following(segment)
        later = {known[:2]: known for known in following.ownerships(*user)} if following else {}
        for known in segment.ownerships(*user):
            if (latest := later.get(known[:2], known)).until_ns:  # or it was taken back
                self._owned[known.process].append(latest)

    def intervals(self, process: int, since_ns: int, until_ns: int) -> Iterator[tuple[int, int]]:
        """The parts of this one that may be seen."""
        spans = [(0, FOREVER)] if self.is_whole else [o[1:3] for o in self._owned.get(process, ())]
        for low, high in spans:
            if max(low, since_ns) <= min(high, until_ns):
                yield max(low, since_ns), min(high, until_ns)

    def parts_of(self, mm_binding: MmBinding) -> Iterator[tuple[int, int]]:
        """Its last moment is that of its exit, or else the first of the next program."""
        parts = self.intervals(mm_binding.process, mm_binding.since_ns, mm_binding.until_ns)
        return (part for part in parts if self.is_whole or part[0] < mm_binding.until_ns)

    def allows(self, process: int, time_ns: int) -> bool:
        return self.is_whole or any(self.intervals(process, time_ns, time_ns))

    def last_by(self, process: int, time_ns: int) -> int | None:
        """That time, or the last look at a process that was then still the viewer's."""
        if self.allows(process, time_ns):
            return time_ns
        for known in self._owned.get(process, ())[-1:]:
            if known.is_open and known.until_ns < time_ns:
                return known.until_ns
        return None

    def changes(self, process: int) -> Iterator[int]:
        for known in self._owned.get(process, ()):
            yield from (known.since_ns, known.until_ns + 1)
