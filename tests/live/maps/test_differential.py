"""A real process does everything it can to its address space, and /proc says who is right."""

import pytest

from chaos import (
    A_CHECKPOINT,
    OPERATIONS,
    SEED,
    SLOW_DRAIN,
    TIMEOUT,
    Chaos,
    build_for_32_bits,
    converge,
    hold_to_proc,
    launch,
    meet_at_work,
)
from harness import NO_PROBE, PIPES, SHORT_SEGMENTS, avoidable_losses, kernel_map, our_map
from oracle import Oracle, family

pytestmark = TIMEOUT


@pytest.mark.parametrize("threads", [1, 4])
def test_the_map_equals_the_kernels_through_every_kind_of_change(record, build, threads):
    status = hold_to_proc(*launch(record, build("chaos.c")), threads)
    assert (status["unmap_source"], status["unmap_hook"]) == ("bcc", "lock")
    assert avoidable_losses(status) == 0


def test_the_map_of_a_32_bit_process_equals_the_kernels(record, build):
    hold_to_proc(*launch(record, build_for_32_bits(build)), threads=4, operations=OPERATIONS // 2)


@pytest.mark.parametrize("target", ["--pid", "--cgroup"])
def test_a_running_process_is_followed_exactly_across_segments(
    record, build, spawn, cgroup, target
):
    chaos = Chaos(spawn(build("chaos.c"), SEED, **PIPES))
    (cgroup / "cgroup.procs").write_text(str(chaos.pid))
    arguments = ("--unmap-source", "bcc", target, chaos.pid if target == "--pid" else cgroup)
    run = record(*arguments, prefix=SHORT_SEGMENTS)
    meet_at_work(run, chaos)
    chaos.do("exec", SEED)  # to be rid of advice that the recorder never saw
    hold_to_proc(run, chaos, threads=4, operations=OPERATIONS // 2)


def test_with_no_probe_the_map_converges_and_never_claims_to_be_exact(record, build):
    run = record(*NO_PROBE, "--", build("chaos.c"), SEED, **PIPES)
    chaos = Chaos(run.process)
    for _ in range(5):
        chaos.do("run", A_CHECKPOINT, 4)
        for pid in family(chaos.pid):
            rows = run.ask("maps", pid)
            assert our_map(rows) == kernel_map(pid)
            assert not any(row["exact"] for row in rows)


@pytest.mark.parametrize("is_stopped", [False, True])
def test_with_a_tiny_ring_the_loss_is_counted_and_the_map_converges(record, build, is_stopped):
    run, chaos = launch(record, build("chaos.c"), "--ring-size", "8K", prefix=SLOW_DRAIN)
    at_once, later = Oracle(run, allows_inexact=True), Oracle(run)
    for _ in range(6):
        if is_stopped:
            run.pause()
        chaos.do("run", 2000, 4)
        run.resume()
        at_once.check(chaos.pid)
        converge(later, chaos)
    chaos.process.stdin.close()
    assert run.wait().status()["lost_by_cause"]["map_ring"] > 0
    at_once.check_again()
    later.check_again()
