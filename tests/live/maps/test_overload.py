"""What is given up when map events come too fast, and what is not."""

from mmap import PROT_READ

from harness import PAGE, PIPES, Puppet, kernel_map, now, our_map, patched, require_root, wait_until
from oracle import Oracle, is_exact

FLOOD = 600_000


def test_a_process_over_its_budget_loses_only_the_detail_of_its_own_data(record, build, spawn):
    require_root()
    flooder, bystander = (Puppet(spawn(build("puppet.c"), **PIPES)) for _ in range(2))
    run = record("--freq", 999, "--pid", f"{flooder.pid},{bystander.pid}").begun()
    oracle = Oracle(run)
    oracle.check(flooder.pid, bystander.pid)
    print("resize", 100 * FLOOD, file=flooder.process.stdin, flush=True)
    wait_until(lambda: run.status()["lost_by_cause"]["over_budget"])
    since = now()
    for _ in range(10):
        bystander.do("mmap", 0, PAGE, PROT_READ)
        oracle.check(bystander.pid)
    assert not is_exact(run.ask("maps", flooder.pid))
    stacks = [row["stack"] for row in run.ask("samples", "--pid", flooder.pid, "--since", since)]
    named = [stack for stack in stacks if "resize" in (frame["symbol"] for frame in stack)]
    assert len(named) > 0.9 * len(stacks) > 0
    assert f"pid {flooder.pid} changes its map faster than its budget" in run.stop().log
    oracle.check_again()


def test_once_a_flood_is_over_proc_settles_the_map(record, build):
    require_root()
    run = record("--", build("puppet.c"), **PIPES)
    puppet = Puppet(run.process)
    puppet.do("resize", FLOOD)
    during = now()
    wait_until(lambda: is_exact(run.ask("maps", puppet.pid)))
    buffer = puppet.do("resize", 100)
    rows = run.ask("maps", puppet.pid)
    assert is_exact(rows)
    assert our_map(rows) == kernel_map(puppet.pid)
    assert run.ask("history", puppet.pid, hex(buffer))[-1]["kind"] != "found"
    assert not is_exact(run.ask("maps", puppet.pid, "--at", during))
    status = run.status()
    assert status["lost_by_cause"]["over_budget"] + status["map_events"] >= FLOOD
    assert status["unexplained_changes"] == 0


def test_a_backlog_given_up_is_counted_and_the_map_converges(record, build, spawn, tmp_path):
    require_root()
    gate = tmp_path / "gate"
    impatient = patched(
        "replace('recorder.backlog._LONGEST_SECONDS', 0)",
        "replace('recorder.backlog._MANY_EVENTS', 5000)",
        f"hold_until('{gate}', 'recorder.recorder.Recorder._wait')",
    )
    puppet = Puppet(spawn(build("puppet.c"), **PIPES))
    run = record("--pid", puppet.pid, prefix=impatient).begun()
    puppet.do("resize", 20_000)
    during = now()
    puppet.do("resize", 10_000)
    gate.touch()
    wait_until(lambda: run.status()["lost_by_cause"]["untracked"])
    wait_until(lambda: is_exact(run.ask("maps", puppet.pid)))
    assert our_map(run.ask("maps", puppet.pid)) == kernel_map(puppet.pid)
    assert not is_exact(run.ask("maps", puppet.pid, "--at", during))


def test_a_stop_does_not_wait_for_a_backlog(record, build, spawn, tmp_path):
    require_root()
    puppet, gate = Puppet(spawn(build("puppet.c"), **PIPES)), tmp_path / "gate"
    late = patched(
        "replace('recorder.backlog._TRACKING_SECONDS', 0)",
        f"hold_until('{gate}', 'recorder.recorder.Recorder._wait')",
        f"before('kernel.perf.sampler.Sampler.pause', lambda: open('{gate}', 'w').close())",
    )
    run = record("--pid", puppet.pid, prefix=late).begun()
    puppet.do("resize", 20_000)
    during = now()
    puppet.do("resize", 10_000)
    untracked = run.stop().status()["lost_by_cause"]["untracked"]
    assert untracked >= 30_000 - 2000  # the last few are tracked
    assert not is_exact(run.ask("maps", puppet.pid, "--at", during))
