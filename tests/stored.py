"""Events go through the tracker into a real index, and are read back as a query would."""

from types import SimpleNamespace

from perfmapd.model import events as e
from perfmapd.model.changes import Kind
from perfmapd.model.facts import SpaceFact
from perfmapd.model.machine import Hook, Machine
from perfmapd.model.mapping import Backing, Mapping
from perfmapd.query.context import Context
from perfmapd.query.instant import Instant
from perfmapd.query.memory.regions import Regions
from perfmapd.query.memory.reverse_lookup import ReverseLookup
from perfmapd.query.processes import Processes
from perfmapd.query.symbolize.naming import Namer
from perfmapd.store import layout
from perfmapd.store.index import IndexWriter
from perfmapd.store.segment import Segment
from perfmapd.store.summary import Setup, Summary, TargetKind
from perfmapd.store.totals import Totals
from perfmapd.tracker.tracker import Tracker

PAGE, MS = 4096, 1_000_000
LIB, OTHER = Backing(8 << 20, 1, b"/lib"), Backing(8 << 20, 2, b"/other")
SETUP = Setup(
    host="host",
    boot_id="boot",
    architecture="x86_64",
    kernel="6.1",
    target_kind=TargetKind.MACHINE,
    target="the whole machine",
    cgroup=None,
    events=[],
    event_units={},
    frequency=99,
    period=None,
    call_graph="fp",
    samples_kernel=True,
    unmap_source="bcc",
    unmap_hook="lock",
    unmap_reason="",
)


def pages(first, last, time, backing=LIB, perms=5):
    return Mapping(first * PAGE, last * PAGE, 0, perms, backing, time, time)


def mmap(time, pid, first, last, backing=LIB, perms=5):
    return e.Mmap(time, pid, pid, pages(first, last, time, backing, perms))


def munmap(time, pid, first, last, total=0, tid=None):
    return e.Unmapped(time, pid, tid or pid, first * PAGE, last * PAGE, Kind.MUNMAP, total * PAGE)


def launch(time, pid):
    return [e.Exec(time, pid, "program"), e.ExecDone(time + 1, pid, 0, 0)]


def fork(time, parent, child):
    return e.Fork(time, child, child, parent, parent)


class Stored:
    def __init__(self, folder, hook=Hook.LOCK):
        self.tracker, self._folder, self._count = Tracker(Machine(hook)), folder, 0
        self._setup = SETUP._replace(unmap_hook=hook)
        self.rotate()

    def rotate(self):
        self._count += 1
        self._segment = self._folder / str(self._count)
        self._segment.mkdir()
        self._index = IndexWriter(self._segment / layout.INDEX)
        self._index._db.execute("PRAGMA synchronous = OFF")
        self.tracker.checkpoint()

    def feed(self, *events):
        self.tracker.apply(events)
        self._index.commit(
            self.tracker.take_facts(),
            [],
            Summary(self._setup, 1, [e.ClockSync(0, 0, 0)], 0, 2**62, 0, Totals()),
        )
        self.segment = Segment(self._segment, [])

    def spaces(self):
        return [SpaceFact(*row) for row in self.segment._db.execute("SELECT * FROM spaces")]

    def instant(self, pid, time):
        process = Processes(self.segment).at(pid, time)
        timeline = process.timeline(process.mm_binding_at(time), False, time, time)
        return Instant(self.segment, process, timeline, time)

    def regions(self):
        context = Context(
            SimpleNamespace(directory=self._folder, symbol_tables=lambda _: None), None
        )
        return Regions(context, self.segment, Namer(context, self.segment)), Processes(self.segment)

    def object_at(self, pid, page, time):
        regions, processes = self.regions()
        region = regions.at(processes, pid, time, page * PAGE)
        return region and region.object

    def timeline(self, pid, time):
        return self.instant(pid, time).timeline

    def is_exact(self, pid, time):
        return self.instant(pid, time).is_exact

    def origin(self, pid, page, time):
        return ReverseLookup(self.instant(pid, time)).origin(page * PAGE)

    def spans(self, pid, time):
        found = self.timeline(pid, time).mappings_at(time)
        return [(m.start // PAGE, m.end // PAGE) for m in found]
