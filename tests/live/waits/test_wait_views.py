"""Waits in `diff`, `top`, the exports and the page."""

import gzip
import json
from collections import Counter

import pyarrow.parquet as pq
import pytest
import varlink

from harness import BIN, PIPES, Run, output, require_root
from perfmapd import Client
from viewing import Tab, stamp
from waiting import FLAGS, Waiter, seconds_by


@pytest.fixture(scope="module")
def lock(tmp_path_factory, build):
    """A finished recording of a contended lock, with the seconds that each function waited."""
    require_root()
    command = "--off-cpu", "--", build("waiter.c", *FLAGS), "lock"
    recorder = Run(tmp_path_factory.mktemp("lock"), command, **PIPES)
    Waiter(recorder.process).play()
    recorder.process.stdin.close()
    recorder.report = recorder.wait().ask("report", "--event", "off-cpu")
    recorder.seconds = seconds_by(recorder.report, "symbol")
    return recorder


def test_report_top_samples_and_waits_show_waits_as_text(lock):
    def text(*question):
        return output(BIN / "perfmapctl", *lock.where(), *question)

    assert "s off the CPU in" in text("report", "--event", "off-cpu")
    by_state = text("report", "--wall", "--by", "state")
    assert all(word in by_state for word in ("THREADS", "sleeping", "running"))
    assert "take_lock" in text(
        "top", "--count", 1, "--wall", "--frames", "native", "--under", "contender"
    )
    assert lock.ask("report", "--wall", "--callees", "contender")[0]["symbol"] == "take_lock"
    assert "WAKER" in text("samples", "--event", "off-cpu")
    waits = text("waits", "--under", "take_lock", "-n", 1)
    assert all(word in waits for word in ("(contender) slept for", "woken by", "give_lock"))


def test_diff_compares_waiting(lock):
    (wait,) = lock.ask("waits", "--under", "main", "--state", "sleeping", "-n", 1)
    third = wait["duration_ns"] // 3
    since, middle, until = (f"mono:{wait['since_ns'] + n * third}" for n in range(3))
    question = "diff", f"{since}..{middle}", f"{middle}..{until}", "--event", "off-cpu"
    (row,) = [row for row in lock.ask(*question) if row["symbol"] == "main"]
    assert (row["before_total_cores"], row["after_total_cores"]) == pytest.approx((1, 1))


def test_exports_have_the_time_that_report_has(lock, tmp_path):
    def exported(format):
        return lock.export(format, tmp_path / format, "--event", "off-cpu")

    lines = [line.rsplit(" ", 1) for line in exported("folded").read_text().splitlines()]
    in_lock = sum(int(ns) for stack, ns in lines if ";take_lock;" in stack)
    assert in_lock / 1e9 == pytest.approx(lock.seconds["take_lock"])
    assert b"\x07off-cpu" in (pprof := gzip.decompress(exported("pprof").read_bytes()))
    assert all(text in pprof for text in (b"\x0bnanoseconds", b"\x05state", b"\x08sleeping"))
    periods = pq.read_table(exported("parquet") / "samples")["period"].to_pylist()
    assert sum(periods) == lock.report[0]["event_period"]
    assert "take_lock" in output("perf", "script", "-i", exported("perf"))


def test_parquet_counts_a_wait_once_however_the_windows_overlap(lock, tmp_path):
    (wait,) = lock.ask("waits", "--under", "main", "--state", "sleeping", "-n", 1)
    early, late = (f"mono:{wait['since_ns'] + n * wait['duration_ns'] // 3}" for n in (1, 2))
    for window in (("--until", late), ("--since", early)):
        lock.export("parquet", tmp_path / "tables", "--event", "off-cpu", *window)
    periods = pq.read_table(tmp_path / "tables/samples")["period"].to_pylist()
    assert sum(periods) == lock.report[0]["event_period"]


def test_firefox_has_each_wait_on_its_threads_timeline(lock, profiler, tmp_path):
    path = lock.export("firefox", tmp_path / "profile.json", "--wall")
    threads = json.loads(path.read_text())["threads"]
    index, contender = next(pair for pair in enumerate(threads) if pair[1]["name"] == "contender")
    markers, ms = contender["markers"], Counter()
    for name, start, end in zip(*map(markers.get, ("name", "startTime", "endTime")), strict=True):
        ms[contender["stringArray"][name]] += end - start
    assert ms["sleeping"] / 1000 == pytest.approx(lock.seconds["take_lock"], rel=0.1)
    ask = profiler(path)
    functions = ask("thread", "functions", "--thread", f"t-{index}", "--limit", 1000)["functions"]
    (total,) = [
        function["totalSamples"] for function in functions if function["name"] == "take_lock"
    ]
    assert total / 1000 == pytest.approx(lock.seconds["take_lock"], rel=0.02)
    assert "sleeping" in json.dumps(ask("thread", "markers", "--thread", f"t-{index}"))


def test_the_page_counts_only_the_part_of_a_wait_that_is_in_its_window(lock, browser, tmp_path):
    path = lock.export("html", tmp_path / "page.html", "--event", "off-cpu")
    tab = Tab(browser.new_page(timezone_id="UTC"), path.as_uri()).go(search="/^take_lock$/")
    seconds = float(tab.text("#matched").split()[2])
    assert seconds == pytest.approx(lock.seconds["take_lock"], rel=0.01)
    _, end_ns = tab.window_ns()
    window = {"since": stamp(end_ns - 500_000_000), "until": stamp(end_ns - 300_000_000)}
    tab.go(search="/^main$/", **window)  # which sleeps throughout, in one wait
    assert float(tab.text("#matched").split()[2]) == pytest.approx(0.2, abs=0.01)


def test_the_client_asks_about_waits(record, build):
    require_root()
    recorder = record("--off-cpu", "--", build("waiter.c", *FLAGS), "pipe", **PIPES).begun()
    Waiter(recorder.process).play()
    with Client(recorder.socket) as client:
        waits = client.waits(under="read_pipe", top=3, frames="native")
        by_state = client.report(event="wall", by="state", under="read_pipe")
        sample = next(client.samples(event="off-cpu"))
    with varlink.Client(f"unix:{recorder.socket}") as stock:
        members = stock.get_interface("io.perfmapd").members
    for kind, row in (("Wait", waits[0]), ("Waker", waits[0]["waker"])):
        assert set(members[kind].type.fields) == set(row)
    assert {"state", "estimated", "waker"} < set(sample) < set(members["Sample"].type.fields)
    assert [row["waker"]["comm"] for row in waits] == ["writer"] * 3
    assert by_state[0]["state"] == "sleeping"
