"""The data samples of a selection, each with the region that it fell in."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import chain

from perfmapd.errors import PerfmapdError
from perfmapd.model.frames import kind_of_code
from perfmapd.model.mapping import FOREVER
from perfmapd.native.samples import DataSample
from perfmapd.query.context import Context
from perfmapd.query.memory.regions import Region, Regions
from perfmapd.query.processes import Process
from perfmapd.query.selection import Part, Selection
from perfmapd.query.symbolize.names import Name
from perfmapd.query.symbolize.naming import Namer

SIGHTING = -1  # in place of an event. Its period is how long the look into pagemap took


class DataSamples:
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
            self._cuts[process] = None if self.namer.has_jit_symbols(process) else sorted(times)
        if (cuts := self._cuts[process]) is None:
            return self.namer.of_code(process, ip, kind_of_code(in_kernel), time_ns)
        if not (name := self._code.get(key := (process, ip, bisect_right(cuts, time_ns)))):
            name = self._code[key] = self.namer.of_code(
                process, ip, kind_of_code(in_kernel), time_ns
            )
        return name

    def _batches(self, with_pfn_readings: bool) -> Iterator[list[DataSample]]:
        part = self.part
        # The last sight of a frame is stored when the next comes, which may be a segment later.
        first_ns = max(part.since_ns, part.segment.summary.started_ns)
        pfn_readings = (
            part.segment.pfn_readings(first_ns, part.until_ns) if with_pfn_readings else iter(())
        )
        pfn_reading = next(pfn_readings, None)
        blocks = (
            part.segment.sample_blocks(part.since_ns, part.until_ns) if part.data_events else ()
        )
        for data_samples in chain(filter(None, (block.data_samples() for block in blocks)), [[]]):
            last_ns = data_samples[-1][0] if data_samples else FOREVER
            due: list[DataSample] = []
            while pfn_reading and pfn_reading.since_ns <= last_ns:
                _, pid, since_ns, until_ns, frames = pfn_reading
                rest = (0, until_ns - since_ns, pid, pid, SIGHTING, 0, False, 0)
                due += [(since_ns, address, frame, *rest) for address, frame in frames]
                pfn_reading = next(pfn_readings, None)
            yield sorted(data_samples + due) if due else data_samples

    def _taken(self, data_samples: list[DataSample]) -> list[DataSample]:
        part, events = self.part, {*self.part.data_events, SIGHTING}
        pids = set(filter(part.takes_pid, {data_sample[5] for data_sample in data_samples}))
        since_ns, until_ns = part.since_ns, part.until_ns
        data_samples = [
            t
            for t in data_samples
            if since_ns <= t[0] <= until_ns and t[5] in pids and t[7] in events
        ]
        if part.takes_every_thread:
            return data_samples
        return [
            t for t in data_samples if part.takes_thread(part.processes.at(t[5], t[0]), t[6], t[0])
        ]

    def located(
        self, with_pfn_readings: bool = False
    ) -> Iterator[tuple[DataSample, Region | None]]:
        """In time order. The namer has settled when this ends."""
        find, processes = self.regions.at, self.part.processes
        for data_samples in map(self._taken, self._batches(with_pfn_readings)):
            latest: dict[int, Region | None] = {}  # by pid
            for data_sample in data_samples:
                time_ns, address, pid = data_sample[0], data_sample[1], data_sample[5]
                region = latest.get(pid)
                if not (region and region[0] <= address < region[1] and time_ns < region[3]):
                    region = latest[pid] = find(processes, pid, time_ns, address)
                yield data_sample, region
            if data_samples:
                self.regions.forget_ended(data_samples[-1][0])
        self.namer.settle()


def data_samples_of(
    context: Context, selection: Selection, insists: bool = True
) -> Iterator[DataSamples]:
    """Unless it `insists`, a recording with no data samples gets a note and not an error."""
    recorded: dict[str, None] | None = None
    for part in selection.parts(context):
        recorded = (recorded or {}) | dict.fromkeys(part.segment.summary.setup.data_events)
        yield DataSamples(context, part)
    if recorded and selection.event not in (None, *recorded):
        raise PerfmapdError(
            f"the samples of {selection.event} have no data addresses.\n"
            f"Leave --event out, or choose from: {', '.join(recorded)}."
        )
    if recorded == {} and insists:
        raise PerfmapdError("no data addresses were sampled.\nRecord with `perfmapd --data`.")
    if recorded == {}:
        context.notes.append("to see who touched what, record with `perfmapd --data`")
