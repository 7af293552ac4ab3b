"""Shares from a hardware counter, whose period the kernel keeps retuning."""

import json
import re

import pytest

from harness import NO_PROBE, Run, output
from viewing import page_leaves
from vm.guest import PROGRAMS, SHARES, split_shares


@pytest.fixture(scope="module")
def recording(public):
    """Short runs, in each of which the period starts afresh, so that counts would mislead."""
    script = f"for i in 1 2 3 4 5 6; do {PROGRAMS}/split 1; done"
    run = Run(public / "cycles", (*NO_PROBE, "--event", "cycles", "--", "sh", "-c", script)).wait()
    run.report = run.ask("report")
    run.split = split_shares((row["symbol"], row["self_share"]) for row in run.report)
    return run


def exported(recording, format):
    return recording.export(format, recording.state.with_name(format))


def assert_as_reported(recording, weights):
    assert split_shares(weights) == pytest.approx(recording.split, abs=0.003)


def test_a_report_has_the_true_shares_though_periods_vary(recording):
    assert recording.status()["event"] == "cycles"
    assert len({sample["period"] for sample in recording.ask("samples")}) > 20
    assert recording.split == pytest.approx(SHARES, abs=0.03)


def test_the_folded_export_has_the_reports_shares(recording):
    lines = exported(recording, "folded").read_text().splitlines()
    assert_as_reported(recording, (line.rpartition(";")[2].rsplit(" ", 1) for line in lines))


def test_the_firefox_export_has_the_reports_shares(recording):
    weights = []
    for thread in json.loads(exported(recording, "firefox").read_text())["threads"]:
        names = [thread["stringArray"][name] for name in thread["funcTable"]["name"]]
        leaves = (thread["stackTable"]["frame"][stack] for stack in thread["samples"]["stack"])
        weights += zip(map(names.__getitem__, leaves), thread["samples"]["weight"], strict=True)
    assert_as_reported(recording, weights)


def test_the_perf_export_has_the_reports_shares(recording):
    flags = "--stdio", "--quiet", "--call-graph=none", "--no-children", "--fields=period,sym"
    text = output("perf", "report", "--input", exported(recording, "perf"), *flags)
    assert_as_reported(recording, ((n, p) for p, n in re.findall(r"(\d+) +\[\.\] (\w+)", text)))


def test_the_parquet_export_has_the_reports_shares(recording):
    import pyarrow.dataset  # slow to import

    table = pyarrow.dataset.dataset(exported(recording, "parquet") / "samples").to_table()
    columns = (table[name].to_pylist() for name in ("symbol", "period"))
    assert_as_reported(recording, zip(*columns, strict=True))


def test_the_pprof_export_has_the_reports_shares(recording):
    flags = "-top", "-unit=count", "-nodefraction=0"
    text = output(PROGRAMS / "pprof", *flags, exported(recording, "pprof"))
    rows = re.findall(r"(?m)^ *(\d+)\w* +\S+% +\S+% +\S+ +\S+%  (.*)$", text)
    assert_as_reported(recording, ((name, weight) for weight, name in rows))


def test_the_html_export_has_the_reports_shares(recording):
    leaves = page_leaves(exported(recording, "html"))  # a guest has no browser
    assert_as_reported(recording, ((frame["symbol"], amount) for frame, amount in leaves))
