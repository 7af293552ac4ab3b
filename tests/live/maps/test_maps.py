"""The map equals the kernel's, now and at any earlier time."""

import random
import resource
import sys
import threading
import time
from mmap import MADV_DOFORK, MADV_DONTFORK, PROT_EXEC, PROT_READ, PROT_WRITE

import pytest

from harness import (
    NO_PROBE,
    PAGE,
    PIPES,
    Puppet,
    avoidable_losses,
    kernel_map,
    now,
    our_map,
    perfmapctl,
    require,
    require_program,
    require_root,
    rows_of,
    wait_until,
)
from oracle import Oracle
from perfmapd.kernel import system

RW, RX = PROT_READ | PROT_WRITE, PROT_READ | PROT_EXEC


def three_mappings(puppet):
    """Makes three mappings of four pages each, with a hole on either side."""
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


def shuffle(puppet, chance, base):
    start, size = base + chance.randrange(64) * PAGE, chance.randint(1, 12) * PAGE
    perms = chance.choice([0, PROT_READ, RW, RX])
    puppet.do(
        *chance.choice(
            [
                ("mmap", start, size, perms),
                ("mmap", start, size, perms, chance.randrange(4) * PAGE, sys.executable),
                ("mprotect", start, size, perms),
                ("munmap", start, size - chance.randrange(PAGE)),
            ]
        )
    )


def test_nothing_falls_between_the_snapshot_and_the_stream(record, puppet):
    require_root()
    chance, base, stop = random.Random(3), puppet.do("mmap", 0, 80 * PAGE, 0), threading.Event()

    def keep_changing():
        while not stop.is_set():
            shuffle(puppet, chance, base)

    (thread := threading.Thread(target=keep_changing)).start()
    try:
        run = record("--pid", puppet.pid).begun()
    finally:
        stop.set()
        thread.join()
    assert our_map(run.ask("maps", puppet.pid)) == kernel_map(puppet.pid)


@pytest.mark.parametrize(
    "flags",
    [
        "-no-pie",
        "-static",
        "-static-pie",
        "-fuse-ld=lld",
        "-Wl,-z,max-page-size=0x200000",
        "-static-pie -Wl,-z,max-page-size=0x200000",
        "-Wl,-z,execstack,-z,noseparate-code",
    ],
)
def test_a_program_of_any_layout_is_loaded_as_the_kernel_loads_it(record, build, flags):
    require_root()
    if "lld" in flags:
        require_program("ld.lld")
    run = record("--", build("puppet.c", *flags.split()), **PIPES)
    Oracle(run).check(Puppet(run.process).pid)
    assert run.status()["unexplained_changes"] == 0


def test_with_no_address_randomisation_the_heap_follows_the_program(record, build):
    require_root()
    run = record("--", "setarch", "-R", build("puppet.c", "-no-pie"), **PIPES)
    puppet = Puppet(run.process)
    for step in (5 * PAGE, -3 * PAGE):
        puppet.do("sbrk", step)
        Oracle(run).check(puppet.pid)


def test_calls_that_fail_at_the_limit_on_mappings_change_nothing(watched):
    run, puppet = watched
    require(system.sysctl("vm.max_map_count") <= 1 << 20, "needs a reachable vm.max_map_count")
    whole = puppet.do("fill")
    assert puppet.do("munmap", whole + PAGE, PAGE) == -1
    assert puppet.do("mmap", whole + PAGE, PAGE, RW) == -1
    assert puppet.do("mremap", whole + PAGE, PAGE, PAGE, whole + 9 * PAGE) == -1
    wait_until(lambda: run.ask("resolve", puppet.pid, hex(whole))[0]["exact"])
    Oracle(run).check(puppet.pid)


def test_a_map_fixed_that_only_splits_a_mapping_replaces_nothing_later(watched):
    run, puppet = watched
    middle = puppet.do("mmap", 0, 3 * PAGE, 0) + PAGE
    resource.prlimit(puppet.pid, resource.RLIMIT_AS, (PAGE, PAGE))
    assert puppet.do("mmap", middle, PAGE, RW) == -1
    assert puppet.do("mprotect", middle, PAGE, RW) == 0
    changes = run.ask("history", puppet.pid, hex(middle))
    assert [change["kind"] for change in changes[-2:]] == ["mmap", "mprotect"]


def test_a_child_has_an_aio_ring_only_if_the_kernel_lets_it(watched):
    run, puppet = watched
    assert puppet.do("aio")
    Oracle(run).check(puppet.pid, puppet.do("fork"))
    assert run.status()["unexplained_changes"] == 0


def assert_inexact_at_first(run, child):
    assert our_map(run.ask("maps", child)) == kernel_map(child)
    (first, *_) = run.ask("history", child)
    assert not run.ask("maps", child, "--at", f"mono:{first['time_ns']}")[0]["exact"]
    assert run.status()["unexplained_changes"] == 1


def test_advice_from_before_the_recording_is_noticed_in_the_child(record, puppet):
    require_root()
    start = puppet.do("mmap", 0, 4 * PAGE, RW)
    puppet.do("madvise", start, 4 * PAGE, MADV_DONTFORK)
    run = record("--pid", puppet.pid).begun()
    assert_inexact_at_first(run, puppet.do("fork"))


def test_advice_that_was_refused_is_noticed_in_the_child(watched):
    run, puppet = watched
    (start, end), *_ = (m[:2] for m in kernel_map(puppet.pid) if m[-1] == "[vvar]")
    vvar = int(start, 16), int(end, 16) - int(start, 16)
    assert puppet.do("madvise", *vvar, MADV_DONTFORK) == 0
    assert puppet.do("madvise", *vvar, MADV_DOFORK) == -1
    assert_inexact_at_first(run, puppet.do("fork"))


def test_an_overflow_is_counted_and_the_map_recovers(record, puppet):
    require_root()
    run = record("--ring-size", "16K", "--freq", 4000, "--pid", puppet.pid).begun()
    run.pause()
    puppet.do("storm", 5000)
    base = three_mappings(puppet)
    during = now()
    puppet.do("burn", 300)
    run.resume()
    wait_until(lambda: run.ask("maps", puppet.pid)[0]["exact"])
    assert our_map(rows := run.ask("maps", puppet.pid)) == kernel_map(puppet.pid)
    assert spans(rows, base) == THREE
    assert not run.ask("maps", puppet.pid, "--at", during)[0]["exact"]
    status = run.stop().status()
    assert status["lost_by_cause"]["map_ring"] > 9000
    assert status["lost_by_cause"]["sample_ring"] > 500
    assert status["lost"] == sum(status["lost_by_cause"].values())
    assert "map_ring" in run.log


def test_a_recorder_that_has_stopped_storing_does_not_vouch_for_the_present(record, puppet):
    require_root()
    run = record("--pid", puppet.pid).begun()
    run.pause()
    three_mappings(puppet)
    question = ("--state-dir", run.state, "maps", puppet.pid, "--json")
    at_once = perfmapctl(*question, "--at", now())
    time.sleep(3)
    for done in (at_once, perfmapctl(*question)):
        assert "holds up to" in done.stderr
        assert not rows_of(done.stdout)[0]["exact"]
    run.resume()
    Oracle(run).check(puppet.pid)
    assert avoidable_losses(run.status()) == 0


def test_a_time_at_which_the_process_was_not_recorded_is_refused(record, puppet):
    early = now()
    run = record(*NO_PROBE, "--pid", puppet.pid).begun()
    puppet.quit()
    run.wait()
    for moment in (early, now()):
        done = perfmapctl(*run.where(), "maps", puppet.pid, "--at", moment)
        assert (done.returncode, done.stdout) == (1, "")
        assert "perfmapctl ps" in done.stderr


def test_memory_that_had_merged_with_the_heap_is_never_exactly_called_the_heap(toucher, record):
    process = toucher()
    process.do("sbrk", -process.do("sbrk", 0) % PAGE + 4 * PAGE)
    above = process.map(4 * PAGE, at=process.do("sbrk", 0))
    recorder = record("--unmap-source", "bcc", "--pid", process.pid).begun()
    process.call("munmap", above, PAGE)
    moment, truth = now(), kernel_map(process.pid)
    rows = recorder.ask("maps", process.pid, "--at", moment)
    assert our_map(rows) == truth or not rows[0]["exact"]
    rows = recorder.ask("maps", process.pid)
    assert (our_map(rows), rows[0]["exact"]) == (truth, True)
