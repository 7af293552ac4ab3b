"""The timeline's sums are those of the samples, whether or not they were added up beforehand."""

import shutil
import struct
from collections import Counter
from contextlib import closing

import pytest

from harness import NO_PROBE, SHORTEN_SEGMENTS, patched, wait_until
from perfmapd.query.load.writer import store_loads
from perfmapd.query.rows.profiles import LOAD
from perfmapd.sources.directory import DirectorySource
from viewing import CONTAINER

STEP_NS = 10**10


def load_of(state, **filters):
    series, counts, seconds = [], Counter(), Counter()
    with closing(DirectorySource(state)) as source:
        for row in source.rows(LOAD, {"step_ns": STEP_NS} | filters):
            series += row["series"]
            for step, amount, number, count in struct.iter_unpack("<qdII", row["cells"]):
                counts[step, series[number]["program"]] += count
                seconds[series[number]["program"]] += amount
    return +counts, seconds


@pytest.mark.parametrize(
    "filters", [{}, {"unit": "web"}, {"container": CONTAINER[:12]}, {"program": "split"}]
)
def test_stored_sums_agree_with_the_samples_and_damaged_ones_are_ignored(host, tmp_path, filters):
    state = shutil.copytree(host.state, tmp_path / "state")
    counts, seconds = load_of(state, **filters)
    assert counts
    store_loads(state)
    stored = list(state.glob("segments/*/load"))
    assert len(stored) == len(list(state.glob("segments/*")))
    for damage in (lambda whole: whole, lambda whole: whole[:-3], lambda _: b""):
        for path in stored:
            path.write_bytes(damage(path.read_bytes()))
        assert load_of(state, **filters) == (counts, pytest.approx(seconds))


def test_each_step_has_its_own_samples(host):
    counts, seconds = load_of(host.state, program="split")
    own = [sample for sample in host.samples if sample["comm"] == "split"]
    assert counts == Counter((sample["wall_ns"] // STEP_NS, "split") for sample in own)
    (row,) = host.ask("report", "--by", "comm", "--comm", "split")
    assert seconds["split"] == pytest.approx(row["self_seconds"])


def test_a_recorder_stores_the_sums_of_each_segment_that_ends(record, build, spawn):
    eager = patched(SHORTEN_SEGMENTS, "replace('recorder.load_rollups.INTERVAL_SECONDS', 0)")
    recorder = record(*NO_PROBE, "--pid", spawn(build("split.c"), 900).pid, prefix=eager).begun()
    wait_until((recorder.state / "segments/00000001/load").exists)
    assert recorder.stop().status()["worker_failures"] == {}
