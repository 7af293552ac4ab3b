"""Finds since when a function has been loaded, which tells whether its source is still its own."""

from collections.abc import Iterable

from perfmapd.model.mapping import FOREVER
from perfmapd.native.query.call_tree import TOTAL
from perfmapd.query.cgroups import container_of
from perfmapd.query.functions.calls import Calls
from perfmapd.query.processes import Process
from perfmapd.query.selection import Part
from perfmapd.query.symbolize.stacks import Stacks


def _began_ns(part: Part, process: Process, time_ns: int) -> int:
    """Gives when a process began or, for a forked worker, when its server did."""
    began_ns, program = process.fact.started_ns or process.fact.seen_ns, process.program(time_ns)
    seen = {process.fact.id}
    while parent := part.processes.at(process.fact.ppid or 0, process.fact.seen_ns):
        forked_ns = process.fact.seen_ns
        is_its_server = parent.program(forked_ns) == program
        if parent.fact.id in seen or not (
            is_its_server and part.access.allows(parent.fact.id, time_ns)
        ):
            break
        process, began_ns = parent, parent.fact.started_ns or parent.fact.seen_ns
        seen.add(parent.fact.id)
    return began_ns


class Runners:
    """Remembers which threads ran which stacks."""

    def __init__(self) -> None:
        self._began_wall_ns: dict[int, int] = {}  # by thread
        self._ran: set[tuple[int, int]] = set()  # a thread, and a node

    def add(self, part: Part, stacks: Stacks) -> None:
        """Notes which threads ran which stacks, in the round that the stacks hold."""
        ran = {total[:2] for total in TOTAL.iter_unpack(stacks.builder.totals())}
        self._ran |= ran
        summary = part.segment.summary
        for number in {thread for thread, _ in ran} - self._began_wall_ns.keys():
            thread, began_ns = stacks.threads[number], summary.started_ns
            for process in part.processes.holders(thread.pid):
                if process.fact.id == thread.holder:
                    last_ns = min(process.fact.ended_ns or FOREVER, summary.tracked_ns) - 1
                    began_ns = _began_ns(part, process, last_ns)
            self._began_wall_ns[number] = summary.wall_ns(began_ns)

    def of(self, calls: Calls, stacks: Stacks, labels: Iterable[int]) -> tuple[int, bool]:
        """Gives when the first process that ran these frames began, and if any is a container's."""
        sought = set(labels)
        is_under: list[bool] = []
        for up, label in zip(calls.parents, calls.labels, strict=True):
            is_under.append(label in sought or (up >= 0 and is_under[up]))
        threads = {thread for thread, node in self._ran if is_under[node - 1]}
        began_ns = min((self._began_wall_ns[thread] for thread in threads), default=0)
        return began_ns, any(container_of(stacks.threads[thread].cgroup) for thread in threads)
