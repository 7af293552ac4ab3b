"""--pid, --cgroup and the whole machine record all of their target, and nothing else."""

import os
import resource
import shutil
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

import pytest

from harness import (
    NO_PROBE,
    NOBODY,
    PAGE,
    PIPES,
    Puppet,
    avoidable_losses,
    in_own_pid_namespace,
    kernel_map,
    now,
    our_map,
    require,
    require_root,
    rows_of,
    wait_until,
)
from oracle import is_exact


def test_pid_takes_present_and_future_threads_and_descendants(record, build, spawn):
    puppet = Puppet(spawn(build("puppet.c"), **PIPES))
    bystander = spawn(build("split.c"), 60)
    child = puppet.do("fork")
    puppet.do("threads", 2)
    run = record("--freq", 499, "--pid", puppet.pid).begun()
    puppet.do("finish", 100)
    puppet.do("threads", 1)
    puppet.do("finish", 100)
    grandchild = puppet.do("child", 100)
    puppet.quit()
    run.wait()
    rows = run.ask("ps")
    assert [(row["pid"], row["ppid"], row["comm"]) for row in rows] == [
        (puppet.pid, os.getpid(), "puppet"),
        (child, puppet.pid, "puppet"),
        (grandchild, child, "puppet"),
    ]
    assert all(row["started_ns"] < row["ended_ns"] for row in rows)
    samples = run.ask("samples")
    assert len({s["tid"] for s in samples if s["symbol"] == "burn_in_thread"}) == 3
    assert bystander.pid not in {sample["pid"] for sample in samples}
    assert "burn_in_child" in run.log


def test_the_recorder_ends_with_its_last_target(record, build, spawn):
    first, second = (Puppet(spawn(build("puppet.c"), **PIPES)) for _ in range(2))
    run = record(*NO_PROBE, "--pid", first.pid, "--pid", second.pid).begun()
    first.quit()
    first.process.wait()
    second.do("burn", 100)
    assert run.status()["recording"]
    second.quit()
    assert not run.wait().status()["recording"]
    assert not run.socket.exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stores_everything_and_leaves_the_target_running(record, puppet, number):
    run = record(*NO_PROBE, "--freq", 999, "--pid", puppet.pid).begun()
    puppet.do("burn", 200)
    run.process.send_signal(number)
    assert run.wait().status()["samples"] > 150
    assert puppet.do("pid") == puppet.pid
    assert run.ask("ps")[0]["ended_ns"] is None


def test_duration_ends_the_run(record, puppet):
    run = record(*NO_PROBE, "--duration", "200ms", "--pid", puppet.pid).wait()
    assert not run.status()["recording"]


def test_a_process_whose_leader_has_exited_is_sampled(record, puppet):
    puppet.do("hand-over")
    wait_until(lambda: not Path(f"/proc/{puppet.pid}/maps").read_text())
    run = record("--pid", puppet.pid).begun()
    puppet.do("burn", 200)
    puppet.quit()
    assert run.wait().shares()["burn"] > 0.8


def test_two_thousand_threads_are_sampled_with_no_loss(record, puppet):
    require_root()
    require(
        resource.getrlimit(resource.RLIMIT_NOFILE)[1] > 4200 * os.cpu_count(), "needs descriptors"
    )
    assert puppet.do("threads", 2000) == 0
    # A kernel lock whose holder is preempted stalls even the drain until every thread has had
    # its turn, which takes seconds. So the rings must hold the whole run.
    roomy = ("--call-graph", "fp", "--ring-size", "8M")
    run = record(*NO_PROBE, *roomy, "--freq", 2000, "--pid", puppet.pid).begun()
    puppet.do("finish", 3)
    assert len({s["tid"] for s in run.ask("samples") if s["comm"] == "worker"}) > 1900
    assert avoidable_losses(run.status()) == 0


def test_the_drain_its_writer_and_the_perf_map_watcher_are_real_time_where_allowed(record, puppet):
    is_allowed = subprocess.run(["chrt", "--fifo", "1", "true"], check=False).returncode == 0
    run = record(*NO_PROBE, "--pid", puppet.pid).begun()
    threads = Path(f"/proc/{run.process.pid}/task")

    def real_time_threads():
        return sum(os.sched_getscheduler(int(t.name)) == os.SCHED_FIFO for t in threads.iterdir())

    wait_until(lambda: real_time_threads() == (3 if is_allowed else 0))


def test_threads_born_while_attaching_are_sampled_once(record, build, spawn):
    churn = spawn(build("churn.c"), **PIPES)
    run = record(*NO_PROBE, "--event", "cpu-clock", "--freq", 2000, "--pid", churn.pid).begun()
    # Long after attaching, every thread is an heir of those that were being born then.
    time.sleep(1)
    since = now()
    time.sleep(1)
    threads = Counter(sample["tid"] for sample in run.stop().ask("samples", "--since", since))
    assert len(threads) > 10
    assert run.status()["lost_by_cause"]["detached"] == 0
    assert sorted(threads.values())[len(threads) // 2] in range(8, 14)  # 5 ms each


def test_a_setuid_exec_is_attached_to_again(record, build, public):
    require_root()
    program = shutil.copy(build("puppet.c"), public / "setuid-puppet")
    os.chmod(program, 0o4755)
    require(
        not os.statvfs(public).f_flag & os.ST_NOSUID, "needs a temporary folder that allows setuid"
    )
    try:
        run = record("--user", NOBODY, "--", "env", program, **PIPES)
        puppet = Puppet(run.process)
    finally:
        os.unlink(program)
    wait_until(lambda: run.status()["lost_by_cause"]["detached"])
    assert our_map(run.ask("maps", puppet.pid)) == kernel_map(puppet.pid)
    puppet.do("burn", 200)
    assert run.shares()["burn"] > 0.7
    assert [(row["comm"], row["ended_ns"]) for row in run.ask("ps")] == [("setuid-puppet", None)]


def test_cgroup_takes_members_and_newcomers_and_ends_when_removed(cgroup, record, build, spawn):
    member, newcomer, outsider = (Puppet(spawn(build("puppet.c"), **PIPES)) for _ in range(3))
    (cgroup / "cgroup.procs").write_text(str(member.pid))
    run = record("--freq", 499, "--cgroup", cgroup).begun()
    (cgroup / "inner/cgroup.procs").write_text(str(newcomer.pid))
    for puppet in (newcomer, member, outsider):
        puppet.do("burn", 200)
        puppet.do("munmap", puppet.do("mmap", 0, 3 * PAGE, 1) + PAGE, PAGE)
    assert {row["pid"] for row in run.ask("ps")} == {member.pid, newcomer.pid}
    for puppet in (member, newcomer):
        assert run.shares("--pid", puppet.pid)["burn"] > 0.9
        assert our_map(run.ask("maps", puppet.pid)) == kernel_map(puppet.pid)
    assert {s["pid"] for s in run.ask("samples", "--cgroup", cgroup / "inner")} == {newcomer.pid}
    before = run.status()["map_events"]
    outsider.do("storm", 1000)
    assert run.status()["map_events"] == before
    for puppet in (member, newcomer):
        puppet.quit()
        puppet.process.wait()
    (cgroup / "inner").rmdir()
    cgroup.rmdir()
    run.wait()


def test_the_probe_ignores_processes_that_are_not_targets(record, puppet, build, spawn):
    require_root()
    run = record("--pid", puppet.pid).begun()
    Puppet(spawn(build("puppet.c"), **PIPES)).do("storm", 1000)
    assert run.status()["map_events"] == 0


def test_the_whole_machine_is_that_of_the_recorders_pid_namespace(build, spawn, tmp_path):
    spawn(shutil.copy(build("split.c"), tmp_path / "outsider"), 60)
    script = f"""
        {build("split.c")} 60 &
        perfmapd --state-dir state --socket socket --freq 499 & recorder=$!
        until [ -S socket ]; do sleep 0.05; done
        {build("shapes.cpp")}
        kill $recorder; wait $recorder
        for question in status ps report; do perfmapctl --state-dir state $question --json; done
    """
    status, *rows = rows_of(in_own_pid_namespace(script, tmp_path))
    assert (status["unmap_source"], status["target"]) == ("bcc", "the whole machine")
    assert status["skipped_samples"] > 0
    assert {"sh", "split", "shapes", "perfmapd"} <= {row.get("comm") for row in rows}
    assert {"sixty", "geometry::Circle<double>::spin"} <= {row.get("symbol") for row in rows}
    assert "outsider" not in str(rows)


def test_the_service_is_found_and_a_run_with_targets_stays_out_of_it(tmp_path):
    script = """
        mount -t tmpfs none /run; mount -t tmpfs none /var/lib
        perfmapd --unmap-source procfs & service=$!
        until [ -S /run/perfmapd/perfmapd.sock ]; do sleep 0.05; done
        perfmapd --unmap-source procfs -- true
        perfmapctl status --json 2>said
        kill $service; wait $service
        perfmapctl status --json
    """
    service, run = rows_of(in_own_pid_namespace(script, tmp_path))
    assert (service["recording"], service["state_dir"]) == (True, "/var/lib/perfmapd")
    assert "asking the service" in (tmp_path / "said").read_text()
    assert run["target"] == "the command true"


def test_the_probe_follows_a_command_in_a_pid_namespace(build, tmp_path):
    script = f"""
        echo storm 100 >orders
        perfmapd --state-dir state --socket socket -- sh -c '{build("puppet.c")} <orders; :' >&2
        pid=$(perfmapctl --state-dir state ps | awk '$NF ~ /puppet$/ {{print $1}}')
        perfmapctl --state-dir state maps --json $pid
    """
    rows = rows_of(in_own_pid_namespace(script, tmp_path))
    assert is_exact(rows)
    assert not any(row["perms"] == "r-xp" and not row["path"] for row in rows)
