"""One recorder of the whole machine, with default settings, through all that the kernel does."""

import os

import pytest

from chaos import A_CHECKPOINT, SEED, Chaos
from frame_shapes import assert_right, names_in
from harness import (
    PIPES,
    Puppet,
    avoidable_losses,
    kernel_map,
    now,
    our_map,
    output,
    run,
    wait_until,
)
from oracle import Oracle, family
from vm.guest import (
    IS_ARM64,
    PROGRAMS,
    SHARES,
    USUAL_HOOKS,
    ask,
    cycle_cpu_1,
    exact_map,
    short_lives_that_nobody_sees,
    status_of,
)

SHAPES = "qsort,thread,signal,vdso,plt,kernel,realigned,child,last_call"


def test_it_hooks_functions_under_the_lock_and_not_the_locks_tracepoints(machine):
    status = status_of(machine.socket)
    assert status["unmap_hook"] == "lock"
    assert status["unmap_reason"].endswith(USUAL_HOOKS)
    assert status["event"] == ("cycles" if IS_ARM64 else "cpu-clock")
    hooks = run("grep", "-r", "tp_name", f"/proc/{machine.process.pid}/fdinfo").stdout
    assert "sched_process_fork" in hooks
    assert "mmap_lock" not in hooks


@pytest.mark.parametrize(("program", "threads"), [("chaos", 1), ("chaos", 4), ("chaos-32", 4)])
def test_the_map_equals_the_kernels_through_every_kind_of_change(machine, spawn, program, threads):
    if program == "chaos-32" and os.sysconf("SC_PAGESIZE") > 4096:
        pytest.skip("a kernel with larger pages runs no 32-bit program")
    before = status_of(machine.socket)
    chaos, oracle = Chaos(spawn(PROGRAMS / program, SEED, **PIPES)), Oracle(machine)
    for checkpoint in range(12):
        if checkpoint == 8:
            chaos.do("exec", checkpoint)
        chaos.do("run", A_CHECKPOINT, threads)
        oracle.check(*family(chaos.pid))
    chaos.process.stdin.close()
    chaos.process.wait()
    status = status_of(machine.socket)
    assert status["unexplained_changes"] == before["unexplained_changes"]
    assert avoidable_losses(status) == avoidable_losses(before)


def test_stacks_without_frame_pointers_are_unwound(machine):
    since = now()
    output(PROGRAMS / "frames", SHAPES, 1)
    samples = ask(machine.socket, "samples", since=since)
    for shape in SHAPES.split(","):
        own = [s for s in samples if s["comm"] == shape and s["truncated"] is not None]
        own = [s for s in own if shape != "thread" or s["tid"] != s["pid"]]
        assert_right(shape, [(names_in(s), s["truncated"]) for s in own], min_complete=0.95)
    assert any(sample["source"] == "kernel" for sample in samples)


def test_an_ordinary_user_sees_their_short_processes(machine):
    seen = short_lives_that_nobody_sees(machine.socket)
    assert (seen.count("true"), "dash" in seen, "echo" in seen) == (2, True, True), seen


def test_a_short_program_has_its_command_line(machine):
    output("/bin/true", "in", "a guest")
    assert "/bin/true in 'a guest'" in (row["cmdline"] for row in machine.ask("ps"))


def test_a_cpu_that_returns_is_recorded_within_a_limit_that_has_fallen(machine, spawn, sysctl):
    puppet = Puppet(spawn(PROGRAMS / "puppet", **PIPES))
    sysctl("kernel.perf_event_max_sample_rate", 50)
    cycle_cpu_1()
    wait_until(lambda: status_of(machine.socket)["lost_by_cause"]["cpu_online"] == 1)
    assert "sampling at 50 Hz and not 99" in machine.log
    assert our_map(exact_map(machine.socket, puppet.pid)) == kernel_map(puppet.pid)
    since = now()
    output("taskset", "--cpu-list", 1, PROGRAMS / "split", 2)
    samples = ask(machine.socket, "samples", since=since)
    cpus = [sample["cpu"] for sample in samples if sample["symbol"] in SHARES]
    assert cpus.count(1) == len(cpus) > 50
