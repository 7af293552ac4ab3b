"""After perf has lost records, an import gives no name that a lost mapping could make wrong."""

from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from perf_data import MS, SAMPLING_ID, TRACKING_ID, PerfData
from perfmapd.importer.losses import Losses
from perfmapd.sources.directory import DirectorySource

OLD, NEW = 0x500008, 0x600008


def begun(**options):
    data = PerfData(**options)
    data.start(7, "app")
    data.mmap(7, "/old.so", OLD & -4096)
    return data


def ask(state, method, **parameters):
    with closing(DirectorySource(state)) as source:
        return list(source.rows(method, parameters))


def paths(data, folder):
    return [row["path"] for row in ask(data.imported(folder), "Samples")]


@pytest.mark.parametrize("has_cpus", [True, False])
def test_only_what_is_mapped_after_a_loss_is_named_after_it(tmp_path, has_cpus):
    data = begun(has_cpus=has_cpus)
    data.sample(7, ["jitted"])
    data.sample(7, [OLD])
    data.lost(5)
    data.mmap(7, "/new.so", NEW & -4096)
    data.fork(7, 8)
    for pid, address in ((7, OLD), (8, OLD), (7, "jitted"), (7, NEW), (8, NEW)):
        data.sample(pid, [address])
    data.exit(8)
    data.sample(7, [NEW], step_ms=5)
    rows = ask(state := data.imported(tmp_path), "Samples")
    assert [row["symbol"] or row["path"] for row in rows] == [
        *("jitted", "/old.so", None, None, None),
        *["/new.so"] * 3,
    ]
    assert {row["path"]: row["self"] for row in ask(state, "Report")}[None] == 3
    for pid, reason in ((7, "were lost"), (8, "exited")):
        (row,) = ask(state, "Resolve", pid=pid, addresses=[hex(OLD)], at="-1ms")
        assert (row["exact"], row["object_id"], reason in row["reason"]) == (False, None, True)
    assert "has no names" in data.notes[0]


@pytest.mark.parametrize("has_cpus", [True, False])
def test_a_loss_begins_when_its_ring_filled_however_late_it_is_told(tmp_path, has_cpus):
    """The thread loses a mapping on CPU 0, moves to CPU 1, and comes back much later."""
    data = begun(has_cpus=has_cpus)
    for count, cpu in ((3, 0), (3, 0), (20, 0), (3, 1), (3, 1), (3, 1)):
        for _ in range(count):
            data.sample(7, [OLD], cpu=cpu)
        data.end_round()
    data.lost(5, cpu=0)
    assert paths(data, tmp_path) == ["/old.so"] * 26 + [None] * 9


def test_a_pause_within_a_round_may_be_the_end_of_a_full_ring(tmp_path):
    data = begun(has_cpus=False)
    for step_ms in (1, 1, 1, 1, 9, 1):
        data.sample(7, [OLD], step_ms=step_ms)
    data.end_round()
    data.lost(5)
    assert paths(data, tmp_path) == ["/old.so"] * 4 + [None] * 2


def test_a_loss_that_only_the_totals_tell_of_lasts_to_the_end(tmp_path):
    data = begun()
    data.sample(7, [OLD], cpu=0)
    data.sample(7, [OLD], cpu=1)
    data.lost_in_all(5)
    assert paths(data, tmp_path) == ["/old.so", None]


@pytest.mark.parametrize(("lost_maps", "path"), [(0, "/old.so"), (2, None)])
def test_names_are_kept_if_the_totals_show_that_only_samples_were_lost(tmp_path, lost_maps, path):
    data = begun(has_dummy=True)
    data.lost(5 + lost_maps)
    data.sample(7, [OLD])
    data.lost_in_all(5, SAMPLING_ID)
    data.lost_in_all(lost_maps, TRACKING_ID)
    assert paths(data, tmp_path) == [path]
    with closing(DirectorySource(tmp_path / "state")) as source:
        status = source.status()
    assert (status["lost_samples"], status["lost_by_cause"]["map_ring"]) == (5, lost_maps)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 9)), min_size=1, max_size=200))
def test_a_few_spans_cover_every_loss(steps):
    losses, now_ns, latest, intervals = Losses(), 0, {}, []
    for cpu, step_ms in steps:
        now_ns += step_ms * MS
        losses.on_lost(1, cpu, cpu, now_ns)
        intervals.append((latest.get(cpu, 0) + 1, now_ns))
        latest[cpu] = now_ns = now_ns + MS
        losses.on_sample(now_ns, cpu, 40)
    spans = losses.lost_spans()
    assert len(spans) <= 64
    assert all(any(low <= a and b <= high for low, high in spans) for a, b in intervals)
