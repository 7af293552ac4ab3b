"""Waits, on this kernel's hooks and this machine's registers."""

import time

import pytest

import harness
from cpython import SYSTEM
from harness import PIPES, Run, wait_until
from vm.guest import PROGRAMS, ask, status_of
from waiting import (
    SCENES,
    Waiter,
    assert_deadlock,
    assert_python_waits,
    assert_state_and_waker,
    assert_times_by_function,
    ring,
    seconds_by,
)


@pytest.fixture(scope="module")
def machine(public):
    """A recorder that has its first unwind rules, which emulation delays until stacks are cut."""
    run = Run(public / "waits", ("--off-cpu",)).begun()

    def is_unwinding():
        before = status_of(run.socket)
        harness.output(PROGRAMS / "waiter", "lock", input="\n")
        ask(run.socket, "waits")
        after = status_of(run.socket)
        return all(after[key] == before[key] for key in ("truncated_stacks", "fallback_stacks"))

    wait_until(is_unwinding)
    run.lost_at_first = status_of(run.socket)["lost_by_cause"]["waits"]
    yield run
    run.stop()


@pytest.mark.parametrize("scene", ["sleep", "lock", "pipe"])
def test_times_states_and_wakers_are_the_programs_own(machine, spawn, scene):
    its = Waiter(spawn(PROGRAMS / "waiter", scene, **PIPES)).play()
    chosen = {"pids": [its.pid], "event": "off-cpu"}
    assert_times_by_function(its, ask(machine.socket, "report", **chosen))
    assert_state_and_waker(its, ask(machine.socket, "samples", **chosen), *SCENES[scene])


def test_short_waits_add_up(machine, spawn):
    """A thread's own clock runs from when it is woken, which is 0.05 ms too soon in emulation."""
    its = Waiter(spawn(PROGRAMS / "waiter", "naps", **PIPES)).play()
    chosen = {"pids": [its.pid], "event": "off-cpu"}
    seconds = seconds_by(ask(machine.socket, "report", **chosen), "symbol")
    assert 0.95 < seconds["napper"] / (its.off.total() / 1e9) < 1.25
    assert seconds["longer_nap"] > seconds["shorter_nap"] > 0
    assert_state_and_waker(its, ask(machine.socket, "samples", **chosen), *SCENES["naps"])


def test_a_deadlock_shows_each_threads_wait(machine, spawn):
    (its := Waiter(spawn(PROGRAMS / "waiter", "deadlock", **PIPES))).begin()
    time.sleep(1)
    assert_deadlock(ask(machine.socket, "waits", pids=[its.pid]))


def test_a_waiting_python_has_its_frames(machine, spawn):
    stuck = spawn(SYSTEM, harness.PROGRAMS / "python/stuck.py", **PIPES)
    pid = int(stuck.stdout.readline())
    time.sleep(2)
    ring(stuck)
    assert_python_waits(ask(machine.socket, "waits", pids=[pid], top=1000))
    status = status_of(machine.socket)
    assert status["wait_source"] == "bpf"
    assert status["lost_by_cause"]["waits"] == machine.lost_at_first
