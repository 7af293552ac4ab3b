"""`report`, `ps` and `diff` give CPU time, on recordings whose periods are known."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import ask_directory, perfmapctl, rows_of
from perf_data import CPU_CLOCK, CYCLES, MS, PerfData
from perfmapd.query.functions.names import is_called
from perfmapd.store.summary import read_summary, write_summary


def job(folder, milliseconds, event=CPU_CLOCK, ends=True, idle_ms=0):
    """Runs each function for that long on one core, and then idles."""
    data = PerfData(event)
    data.start(7, "app")
    for name, length in milliseconds.items():
        for _ in range(length // 10):
            data.sample(7, [name, "main"], 10 * MS, step_ms=10)
    data.time_ns += idle_ms * MS
    if ends:
        data.exit(7)
    else:
        data.sample(7, ["main"], 1)
    return data.imported(folder)


def amend(state, **fields):
    (folder,) = state.glob("segments/*")
    write_summary(folder, read_summary(folder)._replace(**fields))


def by_symbol(rows):
    return {row["symbol"]: row for row in rows}


def diff(*arguments):
    return rows_of(perfmapctl("diff", *arguments, "--json").stdout)


def test_a_report_gives_seconds_and_cores(tmp_path):
    state = job(tmp_path, {"parse": 600, "emit": 400}, idle_ms=1000)
    rows = by_symbol(ask_directory(state, "report"))
    assert rows["parse"]["self_seconds"] == pytest.approx(0.6)
    assert (rows["main"]["self_seconds"], rows["main"]["total_seconds"]) == pytest.approx((0, 1))
    assert rows["parse"]["self_cores"] == pytest.approx(0.3, abs=0.001)
    text = perfmapctl("--state-dir", state, "report").stdout
    assert "1.000 s of CPU in 2.002 s (0.50 cores)" in text
    assert re.search(r"60.0% +60.0% +0.600 +0.600 +0.300 +60 .* parse", text)


def test_cores_are_of_the_window_that_was_recorded(tmp_path):
    state = job(tmp_path, {"parse": 600, "emit": 400})
    row = ask_directory(state, "report", "--since", "-200ms", "--until", "2200-01-01")[0]
    assert (row["symbol"], row["whole_job"]) == ("emit", False)
    assert (row["elapsed_seconds"], row["self_cores"]) == pytest.approx((0.2, 1), abs=0.01)


def test_cycles_have_a_time_only_if_the_clock_rate_was_measured(tmp_path):
    state = job(tmp_path, {"parse": 600}, CYCLES)
    row = ask_directory(state, "report")[0]
    assert (row["self_seconds"], row["self_cores"], row["event_seconds"]) == (None, None, None)
    assert "CORES" not in perfmapctl("--state-dir", state, "report").stdout
    amend(state, cycle_ns=0.5)
    assert ask_directory(state, "report")[0]["self_seconds"] == pytest.approx(0.3)


@pytest.mark.parametrize(("event", "measure"), [(CPU_CLOCK, "seconds"), (CYCLES, "period")])
def test_diff_of_two_jobs_shows_no_change_in_an_unchanged_function(tmp_path, event, measure):
    before = job(tmp_path / "before", {"same": 400, "faster": 600}, event)
    after = job(tmp_path / "after", {"same": 400, "faster": 100}, event)
    rows = diff(before, after)
    assert [(row["symbol"], row["ranked_by"]) for row in rows[:2]] == [
        ("faster", measure),
        ("main", measure),
    ]
    same = by_symbol(rows)["same"]
    assert same[f"self_{measure}_change"] == pytest.approx(0)
    assert same["self_change"] == pytest.approx(0.4)
    assert re.search(r" \+0(\.000)? +\+0(\.000)? .* same", perfmapctl("diff", before, after).stdout)


@pytest.mark.parametrize(("event", "measure"), [(CPU_CLOCK, "cores"), (CYCLES, "rate")])
def test_diff_of_unequal_stretches_compares_time_per_second(tmp_path, event, measure):
    before = job(tmp_path / "before", {"same": 500, "slower": 100}, event, False, 400)
    after = job(tmp_path / "after", {"same": 2000, "slower": 1200}, event, False, 800)
    first = diff(before, after)[0]
    assert (first["symbol"], first["ranked_by"]) == ("slower", measure)
    unit = 1 if measure == "cores" else 1e9
    assert first[f"self_{measure}_change"] / unit == pytest.approx(0.2, abs=0.001)


def test_diff_keeps_apart_two_binaries_of_one_name(tmp_path):
    data = PerfData()
    data.start(7, "app")
    for start, path in ((0x500000, "/a/plugin.so"), (0x600000, "/b/plugin.so")):
        data.mmap(7, path, start)
        data.sample(7, [start])
    state = data.imported(tmp_path)
    rows = diff(state, state, "--by", "binary")
    assert {row["path"]: row["after_self"] for row in rows} == {
        "/a/plugin.so": 1,
        "/b/plugin.so": 1,
    }


def test_lost_share_counts_no_map_events(tmp_path):
    state = job(tmp_path, {"parse": 600})
    totals = read_summary(state / "segments/00000001").totals
    lost = {"unstored": 5030, "map_ring": 900, "sample_ring": 10}
    amend(state, totals=totals._replace(lost=lost, unstored_samples=30))
    assert ask_directory(state, "report")[0]["lost_share"] == pytest.approx(0.4)
    assert ask_directory(state, "status")[0]["lost_samples"] == 40


def test_a_bare_name_means_every_function_of_that_name(tmp_path):
    data = PerfData()
    data.start(7, "app")
    names = ("solve(int)", "solve (a.c)", "solver", "solve(int)::Local::run()")
    for index, name in enumerate(names):
        data.sample(7, [name, f"caller{index}"])
    state = data.imported(tmp_path)
    done = perfmapctl("--state-dir", state, "report", "--callers", "solve", "--json")
    assert by_symbol(rows_of(done.stdout)).keys() == {"caller0", "caller1"}
    assert "solve means 2 functions" in done.stderr
    assert by_symbol(ask_directory(state, "report", "--callers", names[0])).keys() == {"caller0"}


@given(st.text("ab:() ", min_size=1, max_size=12), st.sampled_from(["", "(x::y) const", " (a.c)"]))
def test_a_name_means_itself_with_any_qualifier_and_no_longer_name(name, qualifier):
    assert is_called(name + qualifier, name)
    assert not is_called(name + "c" + qualifier, name)
