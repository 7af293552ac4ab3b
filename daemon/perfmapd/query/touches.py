"""The data samples of a selection, each with the region that it fell in."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import chain

from perfmapd.errors import PerfmapdError
from perfmapd.maps.mapping import FOREVER
from perfmapd.native.samples import Touch
from perfmapd.query.context import Context
from perfmapd.query.names import Name
from perfmapd.query.naming import Namer
from perfmapd.query.processes import Process
from perfmapd.query.regions import Region, Regions
from perfmapd.query.selection import Part, Selection

SIGHTING = -1  # in place of an event. Its period is how long the look into pagemap took


class Touches:
    """Of one segment."""

    def __init__(self, context: Context, part: Part) -> None:
        self.part, self.namer = part, Namer(context, part.segment)
        self.regions = Regions(context, part.segment, self.namer)
        self._cuts: dict[Process, list[int] | None] = {}
        self._code: dict[tuple[Process, int, int], Name] = {}

    def code(self, process: Process, ip: int, in_kernel: bool, time_ns: int) -> Name:
        """The function that touched. Few instructions make most of the samples."""
        if process not in self._cuts:
            times = {*process.changes(of_code=True), *self.namer.kernel.changes()}
            times |= self.namer.write_times
            self._cuts[process] = None if self.namer.has_announcements(process) else sorted(times)
        if (cuts := self._cuts[process]) is None:
            return self.namer.of_code(process, ip, in_kernel, time_ns)
        if not (name := self._code.get(key := (process, ip, bisect_right(cuts, time_ns)))):
            name = self._code[key] = self.namer.of_code(process, ip, in_kernel, time_ns)
        return name

    def _batches(self, with_sightings: bool) -> Iterator[list[Touch]]:
        part = self.part
        # The last sight of a frame is stored when the next comes, which may be a segment later.
        first_ns = max(part.since_ns, part.segment.summary.started_ns)
        sightings = part.segment.sightings(first_ns, part.until_ns) if with_sightings else iter(())
        sighting = next(sightings, None)
        blocks = (
            part.segment.sample_blocks(part.since_ns, part.until_ns) if part.data_events else ()
        )
        for touches in chain(filter(None, (block.touches() for block in blocks)), [[]]):
            last_ns = touches[-1][0] if touches else FOREVER
            due: list[Touch] = []
            while sighting and sighting.since_ns <= last_ns:
                _, pid, since_ns, until_ns, frames = sighting
                rest = (0, until_ns - since_ns, pid, pid, SIGHTING, 0, False, 0)
                due += [(since_ns, address, frame, *rest) for address, frame in frames]
                sighting = next(sightings, None)
            yield sorted(touches + due) if due else touches

    def _taken(self, touches: list[Touch]) -> list[Touch]:
        part, events = self.part, {*self.part.data_events, SIGHTING}
        pids = set(filter(part.takes_pid, {touch[5] for touch in touches}))
        since_ns, until_ns = part.since_ns, part.until_ns
        touches = [
            t for t in touches if since_ns <= t[0] <= until_ns and t[5] in pids and t[7] in events
        ]
        if part.takes_every_thread:
            return touches
        return [t for t in touches if part.takes_thread(part.processes.at(t[5], t[0]), t[6], t[0])]

    def located(self, with_sightings: bool = False) -> Iterator[tuple[Touch, Region | None]]:
        """In time order. The namer has settled when this ends."""
        find, processes = self.regions.at, self.part.processes
        for touches in map(self._taken, self._batches(with_sightings)):
            latest: dict[int, Region | None] = {}  # by pid
            for touch in touches:
                time_ns, address, pid = touch[0], touch[1], touch[5]
                region = latest.get(pid)
                if not (region and region[0] <= address < region[1] and time_ns < region[3]):
                    region = latest[pid] = find(processes, pid, time_ns, address)
                yield touch, region
            if touches:
                self.regions.forget_ended(touches[-1][0])
        self.namer.settle()


def touches_of(context: Context, selection: Selection, insists: bool = True) -> Iterator[Touches]:
    """Unless it `insists`, a recording with no data samples gets a note and not an error."""
    recorded: dict[str, None] | None = None
    for part in selection.parts(context):
        recorded = (recorded or {}) | dict.fromkeys(part.segment.summary.setup.data_events)
        yield Touches(context, part)
    if recorded and selection.event not in (None, *recorded):
        raise PerfmapdError(
            f"the samples of {selection.event} have no data addresses.\n"
            f"Leave --event out, or choose from: {', '.join(recorded)}."
        )
    if recorded == {} and insists:
        raise PerfmapdError("no data addresses were sampled.\nRecord with `perfmapd --data`.")
    if recorded == {}:
        context.notes.append("to see who touched what, record with `perfmapd --data`")
