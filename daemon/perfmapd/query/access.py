"""The access rule: what a viewer may see. What is not known to be theirs is not shown.

`Access` decides which processes, and at which times. `KernelAccess` decides what is left of the
kernel's frames and addresses in the samples of those.
"""

from collections import defaultdict
from collections.abc import Iterator

from perfmapd.errors import PerfmapdError
from perfmapd.model.facts import MmBinding, Ownership
from perfmapd.model.frames import FrameKind, is_kernel_address
from perfmapd.model.mapping import FOREVER
from perfmapd.query.context import Context, Viewer
from perfmapd.store.segment import Segment

_WHO_SEES_ALL = "Root, and the group that is perfmapd's access_group, see everything"
ONLY_OWN = f"only your own processes are shown, and no kernel code. {_WHO_SEES_ALL}"
HIDDEN_KERNEL = f"kernel code is not shown to you. {_WHO_SEES_ALL}"
HIDDEN_PHYSICAL = (
    "physical addresses are shown only to root and, by a recorder, to its access_group"
)


def not_recorded(context: Context, pid: int) -> PerfmapdError:
    """Makes the error for an unknown pid.

    An ordinary user is not told whether it is absent or hidden.
    """
    behind = f" Or ask again: {context.lag_note}." if context.lag_note else ""
    if context.viewer.user:
        return PerfmapdError(
            f"pid {pid} is not in this recording, or was not yours to ptrace at that time.\n"
            f"`perfmapctl ps` lists those that you may see. {_WHO_SEES_ALL}.{behind}"
        )
    return PerfmapdError(
        f"pid {pid} is not in this recording.\n`perfmapctl ps` lists those that are.{behind}"
    )


class KernelAccess:
    """Keeps the kernel's layout from an ordinary user.

    They see the kernel's frames of a stack as one, with no name, and no address in its half of the
    space. Even a name for a guessed address would tell where the kernel lies.
    """

    def __init__(self, viewer: Viewer) -> None:
        self.is_whole = viewer.user is None

    def shows_name(self, kind: FrameKind) -> bool:
        return self.is_whole or kind is not FrameKind.KERNEL

    def shows_frame(self, kind: FrameKind, is_leaf: bool) -> bool:
        return is_leaf or self.shows_name(kind)

    def shows_address(self, address: int, kind: FrameKind = FrameKind.NATIVE) -> bool:
        """Says whether to show the address of some data, or of a frame of this kind."""
        return self.is_whole or (self.shows_name(kind) and not is_kernel_address(address))


class Access:
    """Which processes a viewer may see in one segment, and when.

    Processes are known by their ids, and intervals include both ends.
    """

    def __init__(self, context: Context, segment: Segment) -> None:
        self.is_whole = context.viewer.user is None
        self._owned: dict[int, list[Ownership]] = defaultdict(list)
        if not (user := context.viewer.user):
            return
        # An ownership that is still open as a segment ends is confirmed as the next begins.
        following = context.recording.following(segment)
        confirmed = following.ownerships(*user) if following else []
        later = {(known.process, known.since_ns): known for known in confirmed}
        for known in segment.ownerships(*user):
            latest = later.get((known.process, known.since_ns), known)
            if latest.until_ns:  # 0 means that the ownership was withdrawn
                self._owned[known.process].append(latest)

    def intervals(self, process: int, since_ns: int, until_ns: int) -> Iterator[tuple[int, int]]:
        """Yields the parts of an interval in which the process may be seen."""
        if self.is_whole:
            spans = [(0, FOREVER)]
        else:
            spans = [(known.since_ns, known.until_ns) for known in self._owned.get(process, ())]
        for low, high in spans:
            if max(low, since_ns) <= min(high, until_ns):
                yield max(low, since_ns), min(high, until_ns)

    def parts_of(self, mm_binding: MmBinding) -> Iterator[tuple[int, int]]:
        """Yields the parts of a process's use of a space that may be seen.

        A binding's last moment is that of its exit, or else the first of the next program. So a
        part that has only that moment is left out.
        """
        parts = self.intervals(mm_binding.process, mm_binding.since_ns, mm_binding.until_ns)
        return (part for part in parts if self.is_whole or part[0] < mm_binding.until_ns)

    def allows(self, process: int, time_ns: int) -> bool:
        return self.is_whole or any(self.intervals(process, time_ns, time_ns))

    def horizon(self, process: int, time_ns: int) -> int:
        """Gives the start of the latest interval, by that time, in which it may be seen."""
        since_ns, _ = max(self.intervals(process, 0, time_ns))
        return since_ns

    def last_by(self, process: int, time_ns: int) -> int | None:
        """Gives the latest time, up to `time_ns`, at which the process may be seen.

        An earlier time is given only if the process is not known to have changed hands since.
        """
        if self.allows(process, time_ns):
            return time_ns
        owned = self._owned.get(process)
        if owned and owned[-1].is_open and owned[-1].until_ns < time_ns:
            return owned[-1].until_ns
        return None

    def changes(self, process: int) -> Iterator[int]:
        """Yields each time at which a process comes into the viewer's sight, or leaves it."""
        for known in self._owned.get(process, ()):
            yield from (known.since_ns, known.until_ns + 1)
