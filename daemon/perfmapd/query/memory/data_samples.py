"""The data samples of a selection, each with the region that it fell in."""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Final

from perfmapd.errors import PerfmapdError
from perfmapd.model.events import PfnsRead
from perfmapd.model.frames import kind_of_code
from perfmapd.model.mapping import FOREVER
from perfmapd.native.samples import DataSample
from perfmapd.query.context import Context
from perfmapd.query.memory.regions import Region, Regions
from perfmapd.query.processes import Process
from perfmapd.query.selection import Part, Selection
from perfmapd.query.symbolize.names import Name
from perfmapd.query.symbolize.naming import Namer

PFN_READING = -1  # in place of an event. Its period is how long the reading of pagemap took

# Positions in a DataSample, which is a plain tuple since there are millions.
_TIME: Final = 0
_ADDRESS: Final = 1
_PID: Final = 5
_TID: Final = 6
_EVENT: Final = 7


def _as_data_samples(reading: PfnsRead) -> list[DataSample]:
    _, pid, since_ns, until_ns, pages = reading
    return [
        (since_ns, address, physical, 0, until_ns - since_ns, pid, pid, PFN_READING, 0, False, 0)
        for address, physical in pages
    ]


class DataSamples:
    """The selected data samples of one segment."""

    def __init__(self, context: Context, part: Part) -> None:
        self.part, self.namer = part, Namer(context, part.segment)
        self.regions = Regions(context, part.segment, self.namer)
        self._cuts: dict[Process, list[int] | None] = {}
        self._code: dict[tuple[Process, int, int], Name] = {}

    def code(self, process: Process, ip: int, in_kernel: bool, time_ns: int) -> Name:
        """Names the function that made an access. Few instructions make most of the samples."""
        if process not in self._cuts:
            times, of_kernel = self.namer.renaming_times(process), self.namer.kernel.changes()
            self._cuts[process] = None if times is None else sorted(of_kernel.union(times))
        if (cuts := self._cuts[process]) is None:
            return self.namer.of_code(process, ip, kind_of_code(in_kernel), time_ns)
        if not (name := self._code.get(key := (process, ip, bisect_right(cuts, time_ns)))):
            name = self.namer.of_code(process, ip, kind_of_code(in_kernel), time_ns)
            self._code[key] = name
        return name

    def _batches(self, with_pfn_readings: bool) -> Iterator[list[DataSample]]:
        """Yields the data samples of each block, with the readings of pagemap merged in."""
        part, segment = self.part, self.part.segment
        readings: Iterator[PfnsRead] = iter(())
        if with_pfn_readings:
            # The last reading of a PFN is stored when the next comes, which may be a segment later.
            first_ns = max(part.since_ns, segment.summary.started_ns)
            readings = segment.pfn_readings(first_ns, part.until_ns)
        reading = next(readings, None)
        blocks = segment.sample_blocks(part.since_ns, part.until_ns) if part.data_events else ()
        batches = filter(None, (block.data_samples() for block in blocks))
        for batch in chain(batches, [[]]):  # the empty one takes the readings that are left
            last_ns = batch[-1][_TIME] if batch else FOREVER
            due: list[DataSample] = []
            while reading and reading.since_ns <= last_ns:
                due += _as_data_samples(reading)
                reading = next(readings, None)
            yield sorted(batch + due) if due else batch

    def _taken(self, batch: list[DataSample]) -> list[DataSample]:
        part, events = self.part, {*self.part.data_events, PFN_READING}
        pids = set(filter(part.takes_pid, {sample[_PID] for sample in batch}))
        since_ns, until_ns = part.since_ns, part.until_ns
        batch = [
            sample
            for sample in batch
            if since_ns <= sample[_TIME] <= until_ns
            and sample[_PID] in pids
            and sample[_EVENT] in events
        ]
        return batch if part.takes_every_thread else list(filter(self._takes_thread, batch))

    def _takes_thread(self, sample: DataSample) -> bool:
        process = self.part.processes.at(sample[_PID], sample[_TIME])
        return self.part.takes_thread(process, sample[_TID], sample[_TIME])

    def located(
        self, with_pfn_readings: bool = False, is_wanted: Callable[[int, int], bool] | None = None
    ) -> Iterator[tuple[DataSample, Region | None]]:
        """Yields each sample with its region, in time order. Names are filled in at the end.

        `is_wanted` chooses samples by their pid and address.
        """
        find, processes = self.regions.at, self.part.processes
        for batch in map(self._taken, self._batches(with_pfn_readings)):
            data_samples = (
                [s for s in batch if is_wanted(s[_PID], s[_ADDRESS])] if is_wanted else batch
            )
            latest: dict[int, Region | None] = {}  # by pid
            for data_sample in data_samples:
                time_ns, address, pid = data_sample[_TIME], data_sample[_ADDRESS], data_sample[_PID]
                region = latest.get(pid)
                if not (
                    region and region.start <= address < region.end and time_ns < region.until_ns
                ):
                    region = latest[pid] = find(processes, pid, time_ns, address)
                yield data_sample, region
            if data_samples:
                self.regions.forget_ended(data_samples[-1][_TIME])
        self.namer.resolve_pending()


def data_samples_of(
    context: Context, selection: Selection, is_required: bool = True
) -> Iterator[DataSamples]:
    """Yields each segment's data samples.

    A recording that has none is an error if they are required, and otherwise gets a note.
    """
    recorded: dict[str, None] | None = None
    for part in selection.parts(context):
        recorded = (recorded or {}) | dict.fromkeys(part.segment.summary.setup.data_events)
        yield DataSamples(context, part)
    if recorded and selection.event not in (None, *recorded):
        raise PerfmapdError(
            f"the samples of {selection.event} have no data addresses.\n"
            f"Leave --event out, or choose from: {', '.join(recorded)}."
        )
    if recorded == {} and is_required:
        raise PerfmapdError("no data addresses were sampled.\nRecord with `perfmapd --data`.")
    if recorded == {}:
        context.notes.append("to see who accessed what, record with `perfmapd --data`")
