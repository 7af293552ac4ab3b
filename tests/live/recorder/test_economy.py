"""What is done to save time costs no exactness: storms, idling, and answers in quick succession."""

import shutil
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

from harness import (
    PIPES,
    ROOT,
    Puppet,
    kernel_map,
    now,
    our_map,
    output,
    require_program,
    require_root,
    run,
    wait_until,
)
from perfmapd import Client
from perfmapd.store.recording import Recording


def test_every_step_of_two_storms_at_once_is_kept(record, build, spawn):
    require_root()
    puppets = [Puppet(spawn(build("puppet.c"), **PIPES)) for _ in range(2)]
    recorder = record("--ring-size", "16M", *(f"--pid={p.pid}" for p in puppets)).begun()
    since = now()
    for puppet in puppets:
        print("storm", 10_000, file=puppet.process.stdin, flush=True)
    for puppet in puppets:
        puppet.process.stdout.readline()
    for puppet in puppets:
        rows = recorder.ask("history", puppet.pid, "--since", since)
        assert Counter(row["kind"] for row in rows) == {"mmap": 10_000, "munmap": 10_000}
        for row in rows[12_344:12_346]:
            at = "--at", f"mono:{row['time_ns']}"
            (found,) = recorder.ask("resolve", puppet.pid, row["start"], *at)
            assert (found["mapped"], found["exact"]) == (row["kind"] == "mmap", True)
        assert our_map(recorder.ask("maps", puppet.pid)) == kernel_map(puppet.pid)
    with Recording(recorder.stop().state) as recording:
        query = "SELECT sum(count) FROM fleeting"
        assert next(recording.newest_first())._db.execute(query).fetchone()[0] > 10_000


def sleeps(pid):
    texts = (path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/status"))
    return sum(int(text.split("\nvoluntary_ctxt_switches:")[1].split()[0]) for text in texts)


def idles(recorder):
    before = sleeps(recorder.process.pid)
    time.sleep(0.5)
    return sleeps(recorder.process.pid) - before < 10  # an alert drain alone wakes 20 times


@pytest.mark.parametrize("target", ["--pid", "--cgroup"])
def test_an_idle_recorder_still_captures_a_library_that_is_soon_gone(
    record, puppet, build, tmp_path, cgroup, target
):
    (cgroup / "cgroup.procs").write_text(str(puppet.pid))
    paths = [tmp_path / f"{number}.so" for number in range(2)]
    for number, path in enumerate(paths):
        shutil.copy(build("plugin.c", "-shared", "-fPIC", f"-DNAME=brief{number}"), path)
    recorder = record("--freq", 999, target, puppet.pid if target == "--pid" else cgroup).begun()
    for number, path in enumerate(paths):
        wait_until(lambda: idles(recorder))
        puppet.do("plugin", 100, 1, 0, 0, path, f"brief{number}")
    assert {"brief0", "brief1"} <= recorder.stop().shares().keys()


def test_an_idle_recorder_notices_a_brief_absence_from_its_cgroup(record, puppet, cgroup):
    (members := cgroup / "inner/cgroup.procs").write_text(str(puppet.pid))
    recorder = record("--cgroup", cgroup / "inner").begun()
    for number in (1, 2):
        wait_until(lambda: idles(recorder))
        (cgroup / "cgroup.procs").write_text(str(puppet.pid))
        time.sleep(0.7)
        members.write_text(str(puppet.pid))
        recorder.ask("maps", puppet.pid)
        assert recorder.status()["unexplained_changes"] == number


def test_a_repeated_query_never_gets_a_stale_answer(record, runtime):
    recorder = record("--pid", runtime.pid).begun()
    with Client(recorder.socket) as client:

        def answers(address):
            rows = [client.resolve(runtime.pid, [address])[0] for _ in range(4)]
            return {(row["mapped"], row["symbol"], row["exact"]) for row in rows}

        for number in range(10):
            at = runtime.do("memory()")
            assert answers(at) == {(True, None, True)}
            runtime.do(f"announce({at}, 'name{number}')")
            assert answers(at) == {(True, f"name{number}", True)}
            runtime.do(f"unmap({at})")
            assert answers(at) == {(False, None, True)}


@pytest.mark.slow
def test_the_benchmark_runs_a_case_and_refuses_an_unknown_one():
    require_root()
    require_program("perf")
    bench = sys.executable, "-B", ROOT / "bench"
    assert "resolve on an open socket" in output(*bench, "--runs", 1, "answers")
    refused = run(*bench, "nonsense")
    assert (refused.returncode, "Choose from: busy" in refused.stderr) == (2, True)
