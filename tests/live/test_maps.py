"""The map equals the kernel's, now and at any earlier time."""

import os
import random
import signal
import sys
import threading
from mmap import PROT_EXEC, PROT_READ, PROT_WRITE

import pytest

from harness import (
    NO_PROBE,
    PAGE,
    PIPES,
    Puppet,
    kernel_map,
    now,
    our_map,
    perfmapctl,
    require_program,
    require_root,
    wait_until,
)

RW, RX = PROT_READ | PROT_WRITE, PROT_READ | PROT_EXEC


@pytest.fixture(params=["attached", "launched"])
def watched(request, record, build, spawn):
    require_root()
    if request.param == "launched":
        run = record("--unmap-source", "bcc", "--", build("puppet.c"), **PIPES)
        return run, Puppet(run.process)
    puppet = Puppet(spawn(build("puppet.c"), **PIPES))
    return record("--unmap-source", "bcc", "--pid", puppet.pid).begun(), puppet


def three_mappings(puppet):
    """Of four pages each, with a hole on either side."""
    base = puppet.do("mmap", 0, 14 * PAGE, 0) + PAGE
    for number, perms in enumerate((RW, PROT_READ, RX)):
        puppet.do("mmap", base + 4 * number * PAGE, 4 * PAGE, perms)
    puppet.do("munmap", base - PAGE, PAGE)
    puppet.do("munmap", base + 12 * PAGE, PAGE)
    return base


def spans(rows, base):
    found = [
        ((int(r["start"], 16) - base) // PAGE, (int(r["end"], 16) - base) // PAGE, r["perms"])
        for r in rows
    ]
    return [span for span in found if 0 <= span[0] < 12]


THREE = [(0, 4, "rw-p"), (4, 8, "r--p"), (8, 12, "r-xp")]
REMAINS = [(0, 2, "rw-p"), (10, 12, "r-xp")]


def test_an_unmap_across_three_mappings_leaves_both_ends_and_the_past_keeps_all(watched):
    run, puppet = watched
    base = three_mappings(puppet)
    before = now()
    puppet.do("munmap", base + 2 * PAGE, 8 * PAGE)
    for _ in ("live", "offline"):
        present, past = run.ask("maps", puppet.pid), run.ask("maps", puppet.pid, "--at", before)
        assert (spans(present, base), spans(past, base)) == (REMAINS, THREE)
        assert all(row["exact"] for row in present + past)
        (gone,) = run.ask("resolve", puppet.pid, hex(base + 5 * PAGE))
        assert not gone["mapped"]
        assert gone["reason"].startswith("unmapped ")
        assert run.ask("resolve", puppet.pid, hex(base + 5 * PAGE), "--at", before)[0]["mapped"]
        puppet.quit()
        run.wait()


def test_with_no_probe_an_unmap_is_inferred_and_marked_so(record, puppet):
    run = record(*NO_PROBE, "--pid", puppet.pid).begun()
    base = three_mappings(puppet)
    before = now()
    puppet.do("munmap", base + 2 * PAGE, 8 * PAGE)
    rows = run.ask("maps", puppet.pid)
    assert our_map(rows) == kernel_map(puppet.pid)
    assert not any(row["exact"] for row in rows)
    assert spans(run.ask("maps", puppet.pid, "--at", before), base)[:3] == THREE
    assert run.status()["unmap_source"] == "procfs"


def shuffle(puppet, chance, base, count):
    for _ in range(count):
        start, size = base + chance.randrange(64) * PAGE, chance.randint(1, 12) * PAGE
        perms = chance.choice([0, PROT_READ, RW, RX])
        puppet.do(
            *chance.choice(
                [
                    ("mmap", start, size, perms),
                    ("mmap", start, size, perms, chance.randrange(4) * PAGE, sys.executable),
                    ("mprotect", start, size, perms),
                    ("munmap", start, size - chance.randrange(PAGE)),
                    ("munmap", start + chance.choice([0, 1]), chance.choice([0, size])),
                ]
            )
        )


def test_random_changes_agree_with_proc_at_once_and_afterwards(watched):
    run, puppet = watched
    chance, base, past = random.Random(2), puppet.do("mmap", 0, 80 * PAGE, 0), {}
    for turn in range(6):
        shuffle(puppet, chance, base, 300)
        puppet.do("sbrk", (9, -4)[turn % 2] * PAGE)
        if turn == 3:
            puppet.pid = puppet.do("fork")
        past[puppet.pid, now()] = truth = kernel_map(puppet.pid)
        assert our_map(run.ask("maps", puppet.pid)) == truth
    puppet.quit()
    run.wait()
    for (pid, moment), truth in past.items():
        rows = run.ask("maps", pid, "--at", moment)
        assert our_map(rows) == truth
        assert all(row["exact"] for row in rows)


def test_nothing_falls_between_the_snapshot_and_the_stream(record, puppet):
    require_root()
    chance, base, stop = random.Random(3), puppet.do("mmap", 0, 80 * PAGE, 0), threading.Event()

    def keep_changing():
        while not stop.is_set():
            shuffle(puppet, chance, base, 1)

    (thread := threading.Thread(target=keep_changing)).start()
    try:
        run = record("--pid", puppet.pid).begun()
    finally:
        stop.set()
        thread.join()
    assert our_map(run.ask("maps", puppet.pid)) == kernel_map(puppet.pid)


def test_after_an_mremap_the_map_is_in_doubt_until_it_is_read_again(watched):
    run, puppet = watched
    puppet.do("mremap", three_mappings(puppet), 4 * PAGE, 400 * PAGE)
    just_after = now()
    wait_until(lambda: run.ask("maps", puppet.pid)[0]["exact"])
    assert our_map(run.ask("maps", puppet.pid)) == kernel_map(puppet.pid)
    rows = run.ask("maps", puppet.pid, "--at", just_after)
    assert not rows[0]["exact"] or our_map(rows) == kernel_map(puppet.pid)


@pytest.mark.parametrize("flags", ["-no-pie", "-fuse-ld=lld", "-Wl,-z,max-page-size=0x200000"])
def test_a_program_of_any_layout_is_loaded_as_the_kernel_loads_it(record, build, flags):
    require_root()
    if "lld" in flags:
        require_program("ld.lld")
    run = record("--", build("puppet.c", flags), **PIPES)
    pid = Puppet(run.process).pid
    assert our_map(run.ask("maps", pid)) == kernel_map(pid)


def test_an_overflow_is_counted_and_the_map_recovers(record, puppet):
    require_root()
    run = record("--ring-size", "16K", "--freq", 4000, "--pid", puppet.pid).begun()
    run.process.send_signal(signal.SIGSTOP)
    puppet.do("storm", 5000)
    base = three_mappings(puppet)
    during = now()
    puppet.do("burn", 300)
    run.process.send_signal(signal.SIGCONT)
    wait_until(lambda: run.ask("maps", puppet.pid)[0]["exact"])
    assert our_map(rows := run.ask("maps", puppet.pid)) == kernel_map(puppet.pid)
    assert spans(rows, base) == THREE
    assert not run.ask("maps", puppet.pid, "--at", during)[0]["exact"]
    status = run.stop().status()
    assert status["lost_by_cause"]["map_ring"] > 9000
    assert status["lost_by_cause"]["sample_ring"] > 500
    assert status["lost"] == sum(status["lost_by_cause"].values())
    assert "map_ring" in run.log


def test_a_32_bit_process_is_probed_too(record, build):
    require_root()
    if os.uname().machine != "x86_64":
        pytest.skip("needs x86_64")
    run = record("--", build("unmap32.c", "-m32", "-nostdlib", "-static", "-fno-pie"), **PIPES)
    run.process.stdout.read(1)
    (process,) = run.ask("ps")
    assert our_map(run.ask("maps", process["pid"])) == kernel_map(process["pid"])


def test_a_time_at_which_the_process_was_not_recorded_is_refused(record, puppet):
    early = now()
    run = record(*NO_PROBE, "--pid", puppet.pid).begun()
    puppet.quit()
    run.wait()
    for moment in (early, now()):
        done = perfmapctl(*run.where(), "maps", puppet.pid, "--at", moment)
        assert (done.returncode, done.stdout) == (1, "")
        assert "perfmapctl ps" in done.stderr
