"""The map stays the kernel's through the odd turns that a process's life, or a CPU's, can take."""

import os
import shutil
import sys
from mmap import PROT_READ
from pathlib import Path

import psutil
import pytest

from harness import (
    BIN,
    NOBODY,
    PAGE,
    PIPES,
    Puppet,
    avoidable_losses,
    in_own_pid_namespace,
    kernel_map,
    map_in,
    now,
    our_map,
    require,
    require_root,
    rows_of,
    wait_until,
)
from oracle import Oracle, family, is_exact


def punch(puppet):
    puppet.do("munmap", puppet.do("mmap", 0, 3 * PAGE, PROT_READ) + PAGE, PAGE)


def finish(run, puppet, oracle):
    puppet.quit()
    run.wait()
    oracle.check_again()


def test_a_process_whose_leader_has_exited_is_followed_through_an_exec(watched, build):
    (run, puppet), oracle = watched, Oracle(watched[0])
    puppet.do("hand-over")
    # On its way out the leader loads a library.
    wait_until(lambda: psutil.Process(puppet.pid).status() == psutil.STATUS_ZOMBIE)
    punch(puppet)
    oracle.check(puppet.pid)
    puppet.do("thread-exec", 0, 0, 0, 0, build("puppet.c", "-no-pie"))
    punch(puppet)
    oracle.check(puppet.pid)
    assert [row["ended_ns"] for row in run.ask("ps")] == [None]
    finish(run, puppet, oracle)


LONG_ARGUMENTS = """
import contextlib, os, sys
arguments = ["true", *["x" * 100_000] * 3]
os.waitpid(os.posix_spawnp("true", arguments, {}), 0)
with contextlib.suppress(OSError):
    os.execv(sys.argv[1], arguments)
print(os.getpid(), flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("layout", [(), ("setarch", "-R")], ids=["random", "fixed"])
def test_long_arguments_leave_no_mark_on_a_spawner_or_after_a_failed_exec(record, tmp_path, layout):
    require_root()
    (no_program := tmp_path / "text").write_text("text")
    no_program.chmod(0o755)
    run = record("--", *layout, sys.executable, "-c", LONG_ARGUMENTS, no_program, **PIPES)
    pid = int(run.process.stdout.readline())
    wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_SLEEPING)
    Oracle(run).check(pid)
    assert run.status()["unexplained_changes"] == 0


@pytest.fixture
def setuid_puppet(build, public):
    require_root()
    require(not os.statvfs(public).f_flag & os.ST_NOSUID, "needs a folder that allows setuid")
    os.chmod(program := shutil.copy(build("puppet.c"), public / "privileged"), 0o4755)
    yield program
    os.unlink(program)


@pytest.mark.parametrize("how", ["exec", "thread-exec"])
@pytest.mark.parametrize("source", ["bcc", "procfs"])
def test_a_setuid_exec_from_any_thread_is_caught_up_with(record, build, setuid_puppet, how, source):
    run = record("--unmap-source", source, "--user", NOBODY, "--", build("puppet.c"), **PIPES)
    puppet, oracle = Puppet(run.process), Oracle(run, allows_inexact=source == "procfs")
    puppet.do(how, 0, 0, 0, 0, setuid_puppet)
    wait_until(lambda: run.status()["lost_by_cause"]["detached"])
    wait_until(lambda: our_map(run.ask("maps", puppet.do("pid"))) == kernel_map(puppet.pid))
    punch(puppet)
    oracle.check(puppet.pid)
    assert [(row["comm"], row["ended_ns"]) for row in run.ask("ps")] == [("privileged", None)]
    finish(run, puppet, oracle)


def test_in_a_cgroup_a_setuid_exec_loses_nothing(record, build, spawn, cgroup, setuid_puppet):
    puppet = Puppet(spawn(build("puppet.c"), user=NOBODY, **PIPES))
    (cgroup / "cgroup.procs").write_text(str(puppet.pid))
    run = record("--cgroup", cgroup).begun()
    puppet.do("thread-exec", 0, 0, 0, 0, setuid_puppet)
    punch(puppet)
    Oracle(run).check(puppet.pid)
    kinds = [row["kind"] for row in run.ask("history", puppet.pid)]
    assert not {"found", "loss"} & set(kinds[kinds.index("exec") :])
    assert "exit" not in kinds
    assert avoidable_losses(run.status()) == 0


def test_the_map_of_a_process_is_inexact_while_it_is_out_of_the_cgroup(record, puppet, cgroup):
    (cgroup / "inner/cgroup.procs").write_text(str(puppet.pid))
    run = record("--cgroup", cgroup / "inner").begun()
    (cgroup / "cgroup.procs").write_text(str(puppet.pid))
    punch(puppet)
    assert not is_exact(run.ask("maps", puppet.pid))
    (cgroup / "inner/cgroup.procs").write_text(str(puppet.pid))
    assert our_map(rows := run.ask("maps", puppet.pid)) == kernel_map(puppet.pid)
    assert is_exact(rows)


def test_processes_that_already_shared_an_mm_see_each_others_changes(record, puppet):
    require_root()
    partner = puppet.do("share")
    oracle = Oracle(run := record("--pid", puppet.pid).begun())
    puppet.do("share-mmap")
    punch(puppet)
    oracle.check(puppet.pid, partner)
    finish(run, puppet, oracle)


def test_a_process_that_shares_its_mm_with_an_outsider_is_never_exact(record, puppet):
    require_root()
    run = record("--pid", partner := puppet.do("share")).begun()
    assert our_map(rows := run.ask("maps", partner)) == kernel_map(partner)
    assert not is_exact(rows)


def test_a_process_in_a_pid_namespace_below_ours_is_known_by_our_pid_for_it(record, build):
    require_root()
    run = record("--", "unshare", "--pid", "--fork", build("puppet.c"), **PIPES)
    puppet, oracle = Puppet(run.process), Oracle(run)
    assert (puppet.pid, puppet.do("fork")) == (1, 2)
    punch(puppet)
    _, *pids = family(run.process.pid)  # less the recorder
    assert len(pids) == 3
    oracle.check(*pids)
    finish(run, puppet, oracle)


def test_each_holder_of_a_reused_pid_has_its_own_map(tmp_path):
    script = """
        perfmapd --state-dir state --socket socket & recorder=$!
        until [ -S socket ]; do sleep 0.05; done
        for program in "sleep 60" "tail -f /dev/null"; do
            echo 4999 >/proc/sys/kernel/ns_last_pid
            $program &
            sleep 0.3
            cat /proc/5000/maps >"${program%% *}.maps"
            python -c 'import time; print(time.monotonic_ns())' >>times
            kill 5000; wait 5000 || :
        done
        kill $recorder; wait $recorder
        for time in $(cat times); do
            perfmapctl --state-dir state maps 5000 --at mono:$time --json; echo
        done
    """
    first, second, _ = in_own_pid_namespace(script, tmp_path).split("\n\n")
    for name, rows in (("sleep", rows_of(first)), ("tail", rows_of(second))):
        assert our_map(rows) == map_in((tmp_path / f"{name}.maps").read_text())
        assert is_exact(rows)


def check_cpu_arrival(run, puppet, cpu, bring_online):
    oracle = Oracle(run)
    bring_online()
    os.sched_setaffinity(puppet.pid, {cpu})
    punch(puppet)
    unseen = now()
    wait_until(lambda: is_exact(run.ask("maps", puppet.pid)))
    since = now()
    punch(puppet)
    puppet.do("burn", 200)
    oracle.check(puppet.pid)
    assert [row["kind"] for row in run.ask("history", puppet.pid, "--since", since)] == [
        "mmap",
        "munmap",
    ]
    samples = run.ask("samples", "--since", since)
    assert {sample["cpu"] for sample in samples} == {cpu}
    assert 70 < len(samples) < 130
    assert run.status()["lost_by_cause"]["cpu_online"] == 1
    rows = run.ask("maps", puppet.pid, "--at", unseen)
    assert not is_exact(rows) or len(rows) < len(run.ask("maps", puppet.pid))


@pytest.fixture(params=["--pid", "--cgroup"])
def target(request, puppet, cgroup):
    require({0, 1} <= os.sched_getaffinity(0), "needs CPUs 0 and 1")
    (cgroup / "cgroup.procs").write_text(str(puppet.pid))
    return "--freq", 499, request.param, puppet.pid if request.param == "--pid" else cgroup


def test_a_cpu_that_was_not_there_at_first_is_recorded_too(record, puppet, target, tmp_path):
    # Only the recorder is told that it is offline.
    (online := tmp_path / "online").write_text("0\n")
    script = f'mount --bind {online} /sys/devices/system/cpu/online; exec "$@"'
    prefix = ("unshare", "--mount", "sh", "-ec", script, "-", BIN / "perfmapd")
    run = record(*target, prefix=prefix).begun()

    def bring_online():
        with online.open("r+") as file:
            file.write("0-1\n")

    check_cpu_arrival(run, puppet, 1, bring_online)


# It affects the whole machine, so it must be asked for.
if os.environ.get("PERFMAPD_HOTPLUG") == "1":

    def test_a_cpu_that_goes_offline_for_a_moment_is_recorded_again(record, puppet, target):
        run, switch = record(*target).begun(), Path("/sys/devices/system/cpu/cpu1/online")

        def cycle():
            try:
                switch.write_text("0")
            finally:
                switch.write_text("1")

        check_cpu_arrival(run, puppet, 1, cycle)
