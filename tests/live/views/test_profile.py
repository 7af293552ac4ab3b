"""The samples are the right ones, in the right amounts."""

import re

import pytest

from harness import (
    NO_PROBE,
    PIPES,
    Puppet,
    avoidable_losses,
    now,
    output,
    require_program,
    require_root,
)

SPLIT = {"sixty": 0.6, "thirty": 0.3, "ten": 0.1}


def test_a_60_30_10_split_is_within_3_points_of_the_clock_and_of_perf(record, build, tmp_path):
    require_root()
    require_program("perf")
    split, data = build("split.c"), tmp_path / "perf.data"
    run = record("--freq", 999, "--", split, 3, 30).wait()
    output("perf", "record", "-N", "-F", 999, "-o", data, "--", split, 3, 30)
    text = output("perf", "report", "-i", data, "--stdio", "--sort", "symbol")
    perfs = {
        name: float(share) / 100 for share, name in re.findall(r"([\d.]+)%\s+\[\.\] (\w+)", text)
    }
    ours = run.shares()
    for name, share in SPLIT.items():
        assert ours[name] == pytest.approx(share, abs=0.03)
        assert ours[name] == pytest.approx(perfs[name], abs=0.03)
    assert re.search(r"\d%.* sixty\n.* thirty\n.* ten\n", run.log)
    assert avoidable_losses(run.status()) == 0


def test_report_samples_ps_and_status_agree(record, build):
    run = record(*NO_PROBE, "--freq", 999, "--", build("split.c"), 0.5).wait()
    samples, report = run.ask("samples"), run.ask("report")
    assert len(samples) == run.status()["samples"] == run.ask("ps")[0]["samples"]
    assert [s["time_ns"] for s in samples] == sorted(s["time_ns"] for s in samples)
    whole = sum(sample["period"] for sample in samples) / (1 - report[0]["unsampled_share"])
    assert SPLIT.keys() <= {row["symbol"] for row in report}
    for row in (row for row in report if row["symbol"] not in (None, "[unsampled]")):
        own = [s for s in samples if s["symbol"] == row["symbol"] and s["path"] == row["path"]]
        under = [
            s
            for s in samples
            if any(f["symbol"] == row["symbol"] and f["path"] == row["path"] for f in s["stack"])
        ]
        assert (row["self"], row["total"]) == (len(own), len(under))
        assert row["self_share"] == pytest.approx(sum(s["period"] for s in own) / whole)
    assert sum(row["self"] for row in report) == len(samples)


def test_stacks_run_from_the_leaf_and_name_a_caller_by_its_call(record, build):
    run = record(*NO_PROBE, "--", build("busy.c", "-fno-toplevel-reorder", "-O0")).wait()
    samples = [s for s in run.ask("samples") if s["symbol"] == "never_returns"]
    assert samples
    for sample in samples:
        assert sample["stack"][0]["address"] == sample["ip"]
        assert [f["symbol"] for f in sample["stack"][:3]] == [
            "never_returns",
            "ends_in_a_call",
            "main",
        ]


def test_call_graph_none_keeps_the_leaf_alone(record, build):
    run = record(*NO_PROBE, "--call-graph", "none", "--", build("split.c"), 0.2).wait()
    assert {len(sample["stack"]) for sample in run.ask("samples")} == {1}


def test_events_are_kept_apart_and_a_period_is_kept_to(record):
    touch = "data = bytearray(40 << 20); sum(range(10**7))"
    events = ("--event", "page-faults", "--event", "context-switches", "--period", 50)
    run = record(*NO_PROBE, *events, "--", "/usr/bin/python3", "-c", touch).wait()
    faults = run.ask("samples", "--event", "page-faults")
    assert {(s["event"], s["period"]) for s in faults} == {("page-faults", 50)}
    assert 5 < len(faults) < 500  # of some thousands of faults
    assert sum(
        row["self_share"] for row in run.ask("report") if row["event"] == "page-faults"
    ) == pytest.approx(1)
    assert run.status()["events"] == ["page-faults", "context-switches"]


def test_an_event_from_sysfs_is_sampled(record, build):
    run = record(*NO_PROBE, "--event", "software/config=0/u", "--", build("split.c"), 0.3).wait()
    assert run.shares()["sixty"] > 0.4
    assert not any(row["path"] == "[kernel.kallsyms]" for row in run.ask("report"))


def test_the_fallback_to_cpu_clock_is_said_once(record):
    run = record(*NO_PROBE, "--event", "cycles", "--", "true").wait()
    assert (
        run.log.count("cpu-clock is used") == {"cycles": 0, "cpu-clock": 1}[run.status()["event"]]
    )


def test_filters_choose_by_process_thread_name_and_time(record, build):
    run = record(*NO_PROBE, "--freq", 499, "--", build("puppet.c"), **PIPES)
    puppet = Puppet(run.process)
    puppet.do("burn", 100)
    middle = now()
    child = puppet.do("child", 100)
    puppet.do("threads", 1)
    puppet.do("finish", 100)

    def burners(*filters):
        return {name for name in run.shares(*filters) if name and name.startswith("burn")}

    assert burners("--pid", child) == {"burn_in_child"}
    assert burners("--comm", "worker") == {"burn_in_thread"}
    assert burners("--until", middle) == {"burn"}
    assert burners("--since", middle, "--comm", "puppet") == {"burn_in_child", "burn_in_thread"}
    assert burners("--since", "-1h", "--pid", f"{child},{puppet.pid}") == burners()
    assert burners("--cgroup", "/no/such") == set()
