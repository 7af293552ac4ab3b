"""Every view and export has the shares of `report` where periods vary, or time is unsampled."""

import json
import re
from collections import Counter
from types import SimpleNamespace

import pytest

from harness import NO_PROBE, Run, ask_directory, output, perfmapctl, require_root
from perf_data import MS, PerfData
from readers import documented_queries, perf_report, pprof
from viewing import Tab


def asked(state):
    report = ask_directory(state, "report")
    return SimpleNamespace(state=state, report=report, totals=report[0])


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    """One function has a tenth of the samples, and three quarters of the time."""
    data = PerfData()
    data.start(7, "few")
    data.start(8, "many")
    for _ in range(10):
        data.sample(7, ["heavy", "main"], 27 * MS)
        for _ in range(9):
            data.sample(8, ["light", "main"], MS)
    return asked(data.imported(tmp_path_factory.mktemp("uneven")))


@pytest.fixture(scope="module")
def unsampled(tmp_path_factory, build):
    """About half of the time is that of processes which end within one period."""
    require_root()
    command = *NO_PROBE, "--", build("burn.c"), "processes", 400, 400
    return asked(Run(tmp_path_factory.mktemp("unsampled"), command).wait().state)


@pytest.fixture(params=["uneven", "unsampled"])
def recording(request):
    return request.getfixturevalue(request.param)


def export(recording, format, path):
    done = perfmapctl("--state-dir", recording.state, "export", "--format", format, "-o", path)
    assert done.stdout.startswith(f"Wrote {recording.totals['event_samples']} samples")
    return done.stderr


def assert_agrees(recording, pairs, tolerance=1e-4):
    """Checks that pairs of a name and a weight add up to the self shares of the report."""
    weights, shares = Counter(), Counter()
    for name, weight in pairs:
        weights[name] += float(weight)
    for row in recording.report:
        shares[row["symbol"]] += row["self_share"]
    for name in shares.keys() - {None}:
        assert weights[name] / weights.total() == pytest.approx(shares[name], abs=tolerance), name


def test_a_report_weighs_samples_by_their_periods(uneven):
    heavy = uneven.report[0]
    assert (heavy["symbol"], heavy["self"], heavy["self_share"]) == ("heavy", 10, 0.75)


def test_unsampled_time_has_a_row_and_is_neither_unnamed_nor_truncated(unsampled):
    (row,) = (row for row in unsampled.report if row["symbol"] == "[unsampled]")
    assert (row["self"], row["self_seconds"]) == (0, row["unsampled_seconds"])
    assert row["self_share"] == row["unsampled_share"] > 0.2
    unnamed = sum(r["self_share"] for r in unsampled.report if not r["symbol"])
    assert row["unnamed_share"] == pytest.approx(unnamed)
    assert all(r["total_share"] < 0.1 for r in unsampled.report if r["path"] == "[truncated]")
    done = perfmapctl("--state-dir", unsampled.state, "report")
    assert re.search(r"[\d.]+% unsampled$", done.stdout.splitlines()[0])
    assert "is [unsampled]" in done.stderr
    assert "sudo" in done.stderr


def test_unsampled_time_belongs_to_its_process(unsampled):
    rows = ask_directory(unsampled.state, "report", "--by", "process")
    short = [row for row in rows if row["comm"] == "short"]
    assert sum(row["self_seconds"] for row in short) > 0.8 * 400 * 400e-6


def test_ps_has_the_shares_and_seconds_of_a_report_by_process(recording):
    seconds = Counter()
    for row in ask_directory(recording.state, "report", "--by", "process"):
        seconds[row["pid"]] += row["self_seconds"]
    processes = ask_directory(recording.state, "ps")
    assert {row["pid"] for row in processes} >= seconds.keys()
    for row in processes:
        assert row["seconds"] == pytest.approx(seconds[row["pid"]])
        assert row["share"] == pytest.approx(seconds[row["pid"]] / seconds.total())


def test_top_has_the_rows_of_a_report(recording):
    rows = ask_directory(recording.state, "top", "--count", 1)
    assert [{field: row[field] for field in recording.totals} for row in rows] == recording.report


def test_folded_has_the_shares_of_a_report(recording, tmp_path):
    notes = export(recording, "folded", path := tmp_path / "folded")
    lines = [line.rpartition(";")[2].rsplit(" ", 1) for line in path.read_text().splitlines()]
    assert_agrees(recording, lines, 0.005)
    if recording.totals["unsampled_share"]:  # its periods are all equal
        counts = (int(count) for name, count in lines if name != "[unsampled]")
        assert sum(counts) == recording.totals["event_samples"]
    else:
        assert "weights are nanoseconds" in notes


def test_pprof_has_the_shares_of_a_report(recording, tmp_path):
    export(recording, "pprof", path := tmp_path / "pprof")
    text = pprof(path, "-top", "-unit=ns", "-nodefraction=0", "-nodecount=0")
    rows = re.findall(r"^ *(\d+)(?:ns)? +\S+% +\S+% +\S+ +\S+%  (.*)$", text, re.M)
    assert_agrees(recording, ((name, ns) for ns, name in rows))


def test_the_firefox_profiler_has_the_shares_of_a_report(uneven, profiler, tmp_path):
    export(uneven, "firefox", path := tmp_path / "profile.json")
    ask = profiler(path)
    answers = (ask("thread", "functions", "--thread", f"t-{index}") for index in (0, 1))
    assert_agrees(uneven, ((f["name"], f["selfSamples"]) for a in answers for f in a["functions"]))


def test_the_firefox_export_weighs_unsampled_time(unsampled, tmp_path):
    export(unsampled, "firefox", path := tmp_path / "profile.json")
    pairs = []
    for thread in json.loads(path.read_text())["threads"]:
        names = [thread["stringArray"][name] for name in thread["funcTable"]["name"]]
        leaves = (thread["stackTable"]["frame"][stack] for stack in thread["samples"]["stack"])
        pairs += zip(map(names.__getitem__, leaves), thread["samples"]["weight"], strict=True)
    assert_agrees(unsampled, pairs)


def test_the_manuals_sql_has_the_shares_of_a_report(recording, tmp_path):
    export(recording, "parquet", tmp_path)
    db, (_, by_self, *_) = documented_queries(tmp_path)
    assert by_self[0][0] == recording.totals["symbol"]
    assert by_self[0][2] == pytest.approx(recording.totals["self_share"])
    assert_agrees(recording, db.sql("SELECT symbol, period FROM samples").fetchall())
    addressed = db.sql("SELECT count(ip) FROM samples").fetchall()[0][0]
    assert addressed == recording.totals["event_samples"]


def test_the_page_has_the_shares_of_a_report(recording, browser, tmp_path):
    export(recording, "html", path := tmp_path / "page.html")
    tab, top = Tab(browser.new_page(), path.as_uri()).go(flat=1), recording.totals
    assert tab.samples() == top["event_samples"]
    assert (
        tab.fill("#search", f"/^{re.escape(top['symbol'])}$/").samples("#matched") == top["total"]
    )
    assert tab.text("#matched").endswith(f" {top['total_share']:.1%}")


def test_perf_has_the_shares_of_a_report(uneven, tmp_path):
    export(uneven, "perf", path := tmp_path / "perf.data")
    text = perf_report(path, "--no-children", "-F", "overhead,sym")
    assert_agrees(uneven, ((n, s) for s, n in re.findall(r"([\d.]+)% +\[\.\] (\w+)", text)))


def test_the_perf_export_makes_up_no_sample_for_unsampled_time(unsampled, tmp_path):
    path = tmp_path / "perf.data"
    assert "was not sampled" in export(unsampled, "perf", path)
    assert "unsampled" not in perf_report(path)
    script = output("perf", "script", "-i", path, "-F", "tid")
    assert len(script.split()) == unsampled.totals["event_samples"]


@pytest.mark.parametrize("format", ["folded", "firefox", "perf"])
def test_an_export_escapes_the_control_characters_of_every_name(tmp_path, format):
    data = PerfData()
    data.start(7, "Z\x1b[31m\nZ")
    data.mmap(7, "/Z\x1b[31mZ", 0x500000)
    data.sample(7, ["Z\x1b[31mZ", 0x500008])
    export(asked(data.imported(tmp_path)), format, path := tmp_path / "out")
    for file in filter(lambda file: file.is_file(), [path, *tmp_path.glob("out.symbols/*/*")]):
        assert not re.search(rb"(\x1b|\\u001b)\[31m", file.read_bytes())
    assert re.search(rb"Z\\+x1b\[31m\\+x0aZ", path.read_bytes())
