"""Debian's Python, under this kernel's verifier and on this machine."""

from cpython import (
    CHURN,
    SYSTEM,
    USUAL_SCENES,
    assert_calls_are_real,
    assert_whole,
    let_play,
    scenes,
)
from harness import PIPES, output
from vm.guest import PROGRAMS, ask, status_of


def test_each_scene_has_its_whole_stack(machine, spawn):
    assert status_of(machine.socket)["python_problem"] is None
    process = spawn(*scenes(SYSTEM, 1, *USUAL_SCENES), **PIPES)
    truths = let_play(process, machine)
    assert_whole(ask(machine.socket, "samples", comm="python3", lines=True), truths)


def test_no_call_is_made_up_in_a_program_that_has_just_been_launched(machine, spawn):
    (process := spawn(SYSTEM, CHURN, 15)).wait()
    assert_calls_are_real(ask(machine.socket, "samples", pids=[process.pid], lines=True), 1000)


def test_samples_that_the_kernel_drops_for_the_program_are_counted(record):
    run = record("--event", "cpu-clock", "--freq", 99).begun()
    seconds = float(output(PROGRAMS / "map_calls", 10))
    kept = len(list(ask(run.socket, "samples", comm="map_calls")))
    dropped = run.stop().status()["lost_by_cause"]["dropped"]
    assert dropped > 50
    assert 0.8 < (kept + dropped) / (99 * seconds) < 1.2
