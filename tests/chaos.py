"""Drives programs/chaos.c, and holds the recorder to /proc all the while.

PERFMAPD_OPERATIONS and PERFMAPD_SEED make a longer run, or another.
"""

import os

import pytest

from harness import PIPES, avoidable_losses, patched, require, require_root, wait_until
from oracle import Oracle, family, is_exact

OPERATIONS = int(os.environ.get("PERFMAPD_OPERATIONS", 20_000))
SEED = int(os.environ.get("PERFMAPD_SEED", 1))
A_CHECKPOINT = 500
MAX_INEXACT_SHARE = 0.25  # where that is allowed at all. Racing threads give about 0.05
# At real-time priority it may keep up with any ring.
SLOW_DRAIN = patched("replace('kernel.system.make_thread_real_time', lambda: 0)")

TIMEOUT = pytest.mark.timeout(300 + OPERATIONS // 200)


class Chaos:
    def __init__(self, process):
        self.process = process
        self.pid = int(process.stdout.readline())

    def do(self, *words):
        print(*words, file=self.process.stdin, flush=True)
        assert int(self.process.stdout.readline()) == self.pid


def hold_to_proc(run, chaos, threads, operations=OPERATIONS, allows_inexact=False):
    oracle = Oracle(run, allows_inexact)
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
    assert allows_inexact or status["unexplained_changes"] == before["unexplained_changes"]
    answers = 2 * len(oracle.moments)  # live, and from the directory
    assert oracle.inexact <= answers * MAX_INEXACT_SHARE
    print(f"{len(oracle.moments)} maps, {oracle.inexact} inexact, {status['map_events']} events")
    return status


def converge(oracle, chaos):
    for pid in family(chaos.pid):
        wait_until(lambda pid=pid: is_exact(oracle.run.ask("maps", pid)))
    oracle.check(*family(chaos.pid))


def meet_at_work(run, chaos):
    """Keeps it busy while the recorder starts, then waits for exact maps."""
    while not run.socket.exists() and run.process.poll() is None:
        chaos.do("run", A_CHECKPOINT, 4)
    converge(Oracle(run), chaos)


def launch(record, program, *arguments, **options):
    require_root()
    run = record("--unmap-source", "bcc", *arguments, "--", program, SEED, **PIPES, **options)
    return run, Chaos(run.process)


def build_for_32_bits(build):
    require(os.uname().machine == "x86_64", "needs x86_64")
    return build("chaos.c", "-m32", "-idirafter", "/usr/include/x86_64-linux-gnu")
