"""Periods are scaled for the time that a counter was off."""

import pytest

from perfmapd.kernel.perf import multiplexing
from perfmapd.kernel.perf.multiplexing import CounterGroup, CounterMeter
from perfmapd.native.syscalls import CounterReading


@pytest.fixture
def metered(monkeypatch):
    """A meter of one thread's cycles on two CPUs, a way to read it, and the scales that it sets."""
    readings, scales = {}, {}
    monkeypatch.setattr(multiplexing, "read_event", readings.__getitem__)
    meter = CounterMeter(scales.__setitem__)
    meter.groups["cycles"] = CounterGroup(True, False, {3: 30, 4: 40})

    def read(enabled_ms, *running_ms):
        for fd, ms in zip((3, 4), running_ms, strict=True):
            readings[fd] = CounterReading(ms * 2_000_000, enabled_ms * 1_000_000, ms * 1_000_000)
        meter.read()

    return meter, read, scales


def test_a_thread_that_moves_between_cpus_is_not_taken_for_multiplexed(metered):
    meter, read, scales = metered
    read(1000, 300, 700)
    assert scales == {30: 1, 40: 1}
    assert meter.cycle_ns == pytest.approx(0.5)


def test_the_scale_follows_the_latest_interval(metered):
    meter, read, scales = metered
    read(1000, 1000, 0)
    read(2000, 1150, 100)
    assert scales == {30: 4, 40: 4}
    assert meter.cycle_ns == pytest.approx(0.5)


def test_a_cycle_has_no_length_until_enough_were_counted(metered):
    meter, read, _ = metered
    read(10, 10, 0)
    assert meter.cycle_ns is None
