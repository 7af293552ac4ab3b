"""Samples from a hardware PMU, wherever perf gets any. cpu-clock shows that the checks are fair."""

from functools import cache

import pytest

from harness import NO_PROBE, avoidable_losses, patched, require, require_program, require_root, run

hardware = pytest.mark.hardware
EVENTS = ["cpu-clock", *(pytest.param(name, marks=hardware) for name in ("cycles", "instructions"))]


@pytest.fixture(scope="module")
def require_samples(tmp_path_factory, build):
    """Skips a test unless perf gets samples of an event.

    Asked for cycles by name, perf falls back on a clock, so its samples must be read.
    """
    require_root()
    require_program("perf")
    data = tmp_path_factory.mktemp("perf") / "data"

    @cache
    def sampled(*verb):
        run("perf", *verb, "-N", "-o", data, build("split.c"), 0.3)
        return run("perf", "script", "-i", data, "-F", "event").stdout.split()

    def require_samples(event, *verb):
        count = sum(event in name for name in sampled(*(verb or ("record", "-e", event))))
        require(count > 100, f"needs a PMU that samples {event}")

    return require_samples


@pytest.mark.parametrize("event", EVENTS)
def test_each_function_gets_its_share_and_its_callers(record, build, require_samples, event):
    require_samples(event)
    arguments = "--event", f"{event}:u", "--freq", 499, "--call-graph", "dwarf"
    program = build("split.c", "-falign-functions=64")  # so that its three loops run equally fast
    recorder = record(*NO_PROBE, *arguments, "--", program, 2, 20).wait()
    status, shares = recorder.status(), recorder.shares()
    assert status["event"] == f"{event}:u"
    assert avoidable_losses(status) == status["lost_by_cause"]["throttled"]
    for name, share in {"sixty": 0.6, "thirty": 0.3, "ten": 0.1}.items():
        assert shares[name] == pytest.approx(share, abs=0.1)
    (main,) = (row for row in recorder.ask("report") if row["symbol"] == "main")
    assert main["total_share"] > 0.9


@hardware
def test_cycles_are_the_default_and_doctor_agrees(record, build, require_samples):
    require_samples("cycles")
    recorder = record(*NO_PROBE, "--", build("split.c"), 0.5).wait()
    assert recorder.status()["event"] == "cycles"
    assert "sixty" in recorder.shares()
    assert {row["check"]: row["ok"] for row in recorder.ask("doctor")}["hardware_pmu"]


@hardware
@pytest.mark.parametrize(
    ("ours", "perfs", "verb"),
    [("mem-stores", "mem-stores", ("mem", "-t", "store", "record")), ("mem-ops", "ibs_op//", ())],
)
def test_stores_have_addresses(record, build, require_samples, ours, perfs, verb):
    require_samples(perfs, *verb)
    recorder = record(*NO_PROBE, "--data", "--freq", 499, "--", build("split.c"), 2).wait()
    stores = [row for row in recorder.ask("samples") if row["event"] == ours]
    assert any((row["symbol"], row["object_kind"]) == ("sixty", "stack") for row in stores)


def test_a_counter_that_opens_and_never_counts_gives_way_to_the_clock(record, build):
    dummy = "counters=[event.counters[0]._replace(type=1, config=(9, 0, 0))]"
    prefix = patched(
        f"def dead(event): return event._replace({dummy}) if event.is_cycles else event",
        "wrap('kernel.perf.pmu.parse_event', lambda real, name: dead(real(name)))",
    )
    arguments = *NO_PROBE, "--event", "cycles", "--", build("split.c"), 0.2
    recorder = record(*arguments, prefix=prefix).wait()
    assert "cycles are never counted here" in recorder.log
    assert (recorder.status()["event"], "sixty" in recorder.shares()) == ("cpu-clock", True)
