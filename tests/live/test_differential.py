"""A real process does everything it can to its address space, and /proc says who is right.

PERFMAPD_OPERATIONS and PERFMAPD_SEED make a longer run, or another.
"""

import os

import pytest

from harness import (
    NO_PROBE,
    PIPES,
    SHORT_SEGMENTS,
    avoidable_losses,
    kernel_map,
    our_map,
    patched,
    require,
    require_root,
    wait_until,
)
from oracle import Oracle, family, is_exact

OPERATIONS = int(os.environ.get("PERFMAPD_OPERATIONS", 20_000))
SEED = int(os.environ.get("PERFMAPD_SEED", 1))
A_CHECKPOINT = 500
OLD_KERNEL = {"env": os.environ | {"PERFMAPD_PROBE_HOOK": "syscalls"}}
# At real-time priority it may keep up with any ring.
SLOW_DRAIN = patched("from perfmapd.kernel import system; system.make_thread_real_time = lambda: 0")

pytestmark = pytest.mark.timeout(300 + OPERATIONS // 200)


class Chaos:
    def __init__(self, process):
        self.process = process
        self.pid = int(process.stdout.readline())

    def do(self, *words):
        print(*words, file=self.process.stdin, flush=True)
        assert int(self.process.stdout.readline()) == self.pid


def hold_to_proc(run, chaos, threads, operations=OPERATIONS, excuses_doubt=False):
    oracle = Oracle(run, excuses_doubt)
    oracle.check(chaos.pid)
    before = run.status()
    for checkpoint in range(operations // A_CHECKPOINT):
        if checkpoint % 16 == 15:
            chaos.do("exec", SEED * 100_000 + checkpoint)
        chaos.do("run", A_CHECKPOINT, threads)
        oracle.check(*family(chaos.pid))
    status = run.status()
    chaos.process.stdin.close()
    run.wait()
    oracle.check_again()
    assert avoidable_losses(status) == avoidable_losses(before)
    assert excuses_doubt or status["unexplained_changes"] == before["unexplained_changes"]
    print(f"{len(oracle.moments)} maps, {oracle.doubted} doubts, {status['map_events']} events")
    return status


def converge(oracle, chaos):
    for pid in family(chaos.pid):
        wait_until(lambda pid=pid: is_exact(oracle.run.ask("maps", pid)))
    oracle.check(*family(chaos.pid))


def launch(record, program, *arguments, **options):
    require_root()
    run = record("--unmap-source", "bcc", *arguments, "--", program, SEED, **PIPES, **options)
    return run, Chaos(run.process)


@pytest.mark.parametrize("threads", [1, 4])
def test_the_map_equals_the_kernels_through_every_kind_of_change(record, build, threads):
    status = hold_to_proc(*launch(record, build("chaos.c")), threads)
    assert (status["unmap_source"], status["unmap_hook"], avoidable_losses(status)) == (
        "bcc",
        "lock",
        0,
    )


def test_a_32_bit_process_is_followed_as_well(record, build):
    require(os.uname().machine == "x86_64", "needs x86_64")
    program = build("chaos.c", "-m32", "-idirafter", "/usr/include/x86_64-linux-gnu")
    hold_to_proc(*launch(record, program), threads=4, operations=OPERATIONS // 2)


@pytest.mark.parametrize("target", ["--pid", "--cgroup"])
def test_so_is_one_that_is_met_at_work_and_across_segments(record, build, spawn, cgroup, target):
    chaos = Chaos(spawn(build("chaos.c"), SEED, **PIPES))
    (cgroup / "cgroup.procs").write_text(str(chaos.pid))
    arguments = ("--unmap-source", "bcc", target, chaos.pid if target == "--pid" else cgroup)
    run = record(*arguments, prefix=SHORT_SEGMENTS)
    while not run.socket.exists() and run.process.poll() is None:
        chaos.do("run", A_CHECKPOINT, 4)
    converge(Oracle(run), chaos)
    chaos.do("exec", SEED)  # to be rid of advice that the recorder never saw
    hold_to_proc(run, chaos, threads=4, operations=OPERATIONS // 2)


def test_the_hooks_for_older_kernels_are_exact_for_one_thread(record, build):
    status = hold_to_proc(*launch(record, build("chaos.c"), **OLD_KERNEL), threads=1)
    assert (status["unmap_source"], status["unmap_hook"]) == ("bcc", "syscalls")
    assert "5.15" in status["unmap_reason"]


def test_with_those_hooks_racing_threads_get_a_right_answer_or_an_inexact_one(record, build):
    run, chaos = launch(record, build("chaos.c"), **OLD_KERNEL)
    hold_to_proc(run, chaos, threads=4, excuses_doubt=True)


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
    at_once, later = Oracle(run, excuses_doubt=True), Oracle(run)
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
