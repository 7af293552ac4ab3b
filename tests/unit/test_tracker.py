"""Events go through the tracker into a real index, and are read back as a question would."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perfmapd.maps import events as e
from perfmapd.maps.history import Machine
from perfmapd.maps.mapping import ANONYMOUS, VDSO, Backing, Mapping
from perfmapd.maps.tracker import Tracker
from perfmapd.query.processes import Processes
from perfmapd.store import layout
from perfmapd.store.index import IndexWriter
from perfmapd.store.segment import Segment
from perfmapd.store.summary import Setup, Summary, Totals

PAGE, MS = 4096, 1_000_000
LIB, OTHER = Backing(8, 1, b"/lib"), Backing(8, 2, b"/other")
SETUP = Setup(
    "host", "boot", "x86_64", "6.1", "a test", None, [], 99, None, "fp", True, "bcc", None
)
TOP = 1000  # the vDSO's page


def pages(first, last, time, backing=LIB):
    return Mapping(first * PAGE, last * PAGE, 0, 5, backing, time, time)


def mmap(time, pid, first, last, backing=LIB):
    return e.Mmap(time, pid, pid, pages(first, last, time, backing))


def munmap(time, pid, first, last):
    return e.Munmap(time, pid, first * PAGE, (last - first) * PAGE)


def launch(time, pid):
    return [e.Exec(time, pid, "program"), mmap(time + 1, pid, TOP, TOP + 1, VDSO)]


def fork(time, parent, child):
    return e.Fork(time, child, child, parent, parent)


class Stored:
    def __init__(self, folder):
        self.tracker, self._folder, self._count = Tracker(Machine()), folder, 0
        self.rotate()

    def rotate(self):
        self._count += 1
        self._segment = self._folder / str(self._count)
        self._segment.mkdir()
        self._index = IndexWriter(self._segment / layout.INDEX)
        self.tracker.checkpoint()

    def feed(self, *events):
        self.tracker.apply(events)
        self._index.commit(self.tracker.take_facts(), [], Summary(SETUP, 1, 0, 0, 0, 0, Totals()))
        self.segment = Segment(self._segment, [])

    def timeline(self, pid, time):
        process = Processes(self.segment).at(pid, time)
        return process.timeline(process.space_at(time), False, time, time)

    def spans(self, pid, time):
        found = self.timeline(pid, time).mappings_at(time)
        return [(m.start // PAGE, m.end // PAGE) for m in found if m.backing != VDSO]


@pytest.fixture
def stored(tmp_path):
    return Stored(tmp_path)


def test_a_child_starts_with_its_parents_map_and_then_goes_its_own_way(stored):
    stored.feed(*launch(10, 1), mmap(20, 1, 1, 9), fork(30, 1, 2))
    stored.feed(munmap(40, 1, 1, 3), munmap(50, 2, 7, 9), fork(60, 2, 3))
    assert stored.spans(1, 70) == [(3, 9)]
    assert stored.spans(2, 45) == [(1, 9)]
    assert stored.spans(2, 70) == stored.spans(3, 70) == [(1, 7)]


def test_fork_stores_no_copy_of_the_map():
    tracker = Tracker(Machine())
    tracker.apply([*launch(10, 1), *(mmap(20 + n, 1, 2 * n, 2 * n + 1) for n in range(100))])
    tracker.take_facts()
    tracker.apply([fork(200, 1, 2), e.Exit(300, 2, 2, 1)])
    assert [lifetimes for _, lifetimes in tracker.take_facts().lifetimes] == [[]]


def test_exec_ends_the_map_but_not_the_process(stored):
    stored.feed(*launch(10, 1), mmap(20, 1, 1, 9), *launch(30, 1))
    assert (stored.spans(1, 25), stored.spans(1, 35)) == ([(1, 9)], [])
    assert len(stored.segment.processes()) == 1


def test_a_reused_pid_is_another_process(stored):
    stored.feed(
        *launch(10, 1), fork(20, 1, 2), mmap(25, 2, 1, 2), e.Exit(30, 2, 2, 1), fork(40, 1, 2)
    )
    assert [(p.started_ns, p.ended_ns) for p in stored.segment.processes(2)] == [
        (20, 30),
        (40, None),
    ]
    assert (stored.spans(2, 26), stored.spans(2, 41)) == ([(1, 2)], [])


def test_a_process_outlives_its_leader(stored):
    stored.feed(*launch(10, 1), e.Fork(20, 1, 7, 1, 1), e.Exit(30, 1, 1, 0), e.Exit(40, 1, 7, 0))
    assert [p.ended_ns for p in stored.segment.processes()] == [40]


def test_an_exit_before_a_setuid_exec_does_not_end_the_process(stored):
    stored.feed(*launch(10, 1), e.Exit(20, 1, 1, 0), *launch(21, 1))
    assert [p.ended_ns for p in stored.segment.processes()] == [None]


@pytest.mark.parametrize(("start", "length"), [(PAGE + 1, PAGE), (PAGE, 0), (PAGE, 2**64 - 1)])
def test_an_munmap_that_must_fail_removes_nothing(stored, start, length):
    stored.feed(*launch(10, 1), mmap(20, 1, 1, 9), e.Munmap(30, 1, start, length))
    assert stored.spans(1, 40) == [(1, 9)]


def test_changes_made_while_proc_is_read_win_over_what_it_showed(stored):
    stale = [pages(1, 5, 40), pages(10, 12, 40)]
    stored.feed(
        e.Looking(10, 1),
        munmap(20, 1, 2, 3),
        mmap(30, 1, 20, 22),
        e.Snapshot(40, 1, stale, {1: "old"}),
    )
    assert stored.spans(1, 41) == [(1, 2), (3, 5), (10, 12), (20, 22)]
    assert stored.timeline(1, 41).is_exact(41)
    # What no event touched was there from the first, but more may have been.
    assert stored.spans(1, 15) == [(1, 2), (3, 5), (10, 12)]
    assert not stored.timeline(1, 15).is_exact(15)


def test_a_snapshot_across_an_exec_is_not_believed(stored):
    stored.feed(e.Looking(10, 1), *launch(20, 1), e.Snapshot(40, 1, [pages(1, 5, 40)], {1: "old"}))
    assert stored.spans(1, 15) == stored.spans(1, 45) == []


def test_after_a_loss_only_what_proc_confirms_is_trusted(stored):
    stored.feed(*launch(10, 1), mmap(20, 1, 1, 2), mmap(21, 1, 5, 6), e.Overflow(100, 200))
    assert stored.tracker.doubted_pids() == {1}
    truth = [pages(1, 2, 400), pages(5, 6, 400, OTHER)]
    stored.feed(e.Looking(300, 1), e.Snapshot(400, 1, truth, {1: "program"}))
    timeline = stored.timeline(1, 150)
    assert not timeline.why_distrust(timeline.holder(1 * PAGE, 150), 150)
    assert "lost" in timeline.why_distrust(timeline.holder(5 * PAGE, 150), 150)
    assert [timeline.is_exact(time) for time in (50, 150, 450)] == [True, False, True]
    assert [event.mapping.backing for event in stored.tracker.take_code()] == [OTHER]


def test_a_snapshot_begun_during_a_loss_settles_nothing(stored):
    stored.feed(
        *launch(10, 1), e.Overflow(100, 500), e.Looking(300, 1), e.Snapshot(600, 1, [], {1: "p"})
    )
    assert stored.tracker.doubted_pids() == {1}


def test_nothing_that_an_mremap_lands_on_keeps_its_name(stored):
    moved = e.Mremap(30, 1, 20 * PAGE, PAGE, PAGE, 3, 2 * PAGE)
    stored.feed(*launch(10, 1), mmap(20, 1, 1, 4), mmap(21, 1, 20, 21, ANONYMOUS), moved)
    assert (2, 3) not in stored.spans(1, 40)
    assert stored.spans(1, 40)[:2] == [(1, 2), (3, 4)]
    assert not stored.timeline(1, 40).is_exact(40)


steps = st.tuples(
    st.sampled_from(["map", "map", "unmap", "fork", "exec", "exit", "commit", "rotate"]),
    st.integers(0, 100),
    st.integers(1, 12),
    st.integers(1, 5),
    st.booleans(),
)


@settings(max_examples=60)
@given(st.lists(steps, max_size=40))
def test_a_family_of_processes_reads_back_as_it_lived_from_one_segment_alone(script):
    with tempfile.TemporaryDirectory() as folder:
        stored, model, moments = Stored(Path(folder)), {1: set()}, []
        stored.tracker.apply(launch(1, 1))
        for number, (step, choice, first, size, twice) in enumerate(script, 1):
            time, pid, span = (
                number * MS,
                sorted(model)[choice % len(model)],
                range(first, first + size),
            )
            events = []
            if step == "map":
                events, model[pid] = [mmap(time, pid, first, first + size)], model[pid] | set(span)
            elif step == "unmap":
                events, model[pid] = (
                    [munmap(time, pid, first, first + size)],
                    model[pid] - set(span),
                )
            elif step == "fork" and first + 1 not in model:
                events, model[first + 1] = [fork(time, pid, first + 1)], model[pid]
            elif step == "exec":
                events, model[pid] = launch(time, pid), set()
            elif step == "exit" and pid != 1:
                events = [e.Exit(time, pid, pid, 1)]
                del model[pid]
            elif step in ("commit", "rotate"):
                stored.feed()
            if step == "rotate":
                stored.rotate()
                moments = []
            stored.tracker.apply(event for event in events for _ in range(1 + twice))
            moments.append((time + 100, dict(model)))
        stored.feed()
        for time, processes in moments:
            for pid, held in processes.items():
                assert [n for span in stored.spans(pid, time) for n in range(*span)] == sorted(held)
