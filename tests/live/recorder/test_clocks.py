"""Times are right by the wall clock, however it is set, and across sleeps and reboots."""

import os
import struct
import time
from datetime import UTC, datetime

import pytest

from harness import BIN, NO_PROBE, perfmapctl, require_root

SECOND, HOUR = 10**9, 3600


class Clock:
    """The wall clock that a recorder sees. The machine's own is left alone."""

    def __init__(self, path, library):
        self._path = path
        self.environment = os.environ | {"LD_PRELOAD": str(library), "FALSE_CLOCK": str(path)}
        path.touch()
        self.set(0)

    def set(self, ahead, slept=0):
        with self._path.open("r+b") as file:
            file.write(struct.pack("qq", ahead, slept))
        self._ahead = ahead
        time.sleep(0.1)

    def during(self, puppet, *work):
        """Has a puppet work, and gives the times that the clock showed before and after."""
        before = time.time_ns()
        puppet.do(*work)
        span = [ns + self._ahead * SECOND for ns in (before - 10**6, time.time_ns() + 10**6)]
        time.sleep(0.05)
        return span


@pytest.fixture
def clock(tmp_path, build):
    return Clock(tmp_path / "clock", build("false_clock.c", "-shared", "-fPIC"))


def stamp(ns):
    return datetime.fromtimestamp(ns / SECOND, UTC).isoformat()


def assert_wall_times(run, spans):
    samples = run.ask("samples")
    for function, (since, until) in spans.items():
        own = [row["wall_ns"] for row in samples if row["symbol"] == function]
        assert own
        assert since <= min(own) <= max(own) <= until
        found = run.shares("--since", stamp(since), "--until", stamp(until))
        assert found.keys() & spans.keys() == {function}


@pytest.mark.parametrize("step", [5 * HOUR, -5 * HOUR])
def test_samples_keep_their_wall_times_when_the_clock_is_set(record, puppet, clock, step):
    run = record(*NO_PROBE, "--pid", puppet.pid, env=clock.environment).begun()
    spans = {"burn": clock.during(puppet, "burn", 200)}
    clock.set(step)
    spans["burn_in_child"] = clock.during(puppet, "child", 200)
    assert_wall_times(run, spans)
    assert spans.keys() <= run.shares("--since", "-1m").keys()
    assert_wall_times(run.stop(), spans)
    assert run.status()["gaps"] == []
    assert run.ask("maps", puppet.pid, "--at", stamp(spans["burn"][1]))
    hour = f"{datetime.fromtimestamp(spans['burn'][0] / SECOND):%H:%M}"
    assert hour in perfmapctl(*run.where(), "samples").stdout


def test_a_suspend_is_a_gap_and_samples_keep_their_wall_times(record, puppet, clock):
    run = record(*NO_PROBE, "--pid", puppet.pid, env=clock.environment).begun()
    spans = {"burn": clock.during(puppet, "burn", 200)}
    clock.set(HOUR, slept=HOUR)
    spans["burn_in_child"] = clock.during(puppet, "child", 200)
    assert_wall_times(run.stop(), spans)
    (gap,) = run.status()["gaps"]
    assert gap["cause"] == "suspended"
    assert gap["until_wall_ns"] - gap["since_wall_ns"] == pytest.approx(HOUR * SECOND, abs=10**6)
    assert run.shares("--since", "-30m").keys() & spans.keys() == {"burn_in_child"}
    assert spans.keys() <= run.shares("--since", "-61m").keys()


def test_a_reboot_is_a_gap_and_samples_keep_their_wall_times(record, puppet, clock, tmp_path):
    require_root()
    first = record(*NO_PROBE, "--pid", puppet.pid).begun()
    spans = {"burn": clock.during(puppet, "burn", 200)}
    first.stop()
    clock.set(48 * HOUR)
    (other := tmp_path / "boot_id").write_text("5f0c1a52-0000-4000-8000-000000000000\n")
    script = f'mount --bind {other} /proc/sys/kernel/random/boot_id && exec "$@"'
    rebooted = ("unshare", "--mount", "sh", "-c", script, "-", BIN / "perfmapd")
    options = {"prefix": rebooted, "state": first.state, "env": clock.environment}
    second = record(*NO_PROBE, "--pid", puppet.pid, **options).begun()
    spans["burn_in_child"] = clock.during(puppet, "child", 200)
    assert_wall_times(second, spans)
    assert_wall_times(second.stop(), spans)
    assert [gap["cause"] for gap in second.status()["gaps"]] == ["rebooted"]
    assert second.shares("--since", "-1h").keys() & spans.keys() == {"burn_in_child"}
    assert len(second.ask("ps", "--pid", puppet.pid)) == 2  # a pid means nothing across boots
    assert len(second.ask("ps", "--pid", puppet.pid, "--since", "-1h")) == 1
