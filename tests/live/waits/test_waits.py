"""What --off-cpu records of programs that know how long they waited."""

import os
import signal
import time
from pathlib import Path

import pytest

from cpython import VERSIONS, cpython
from harness import (
    NO_PROBE,
    NOBODY,
    PIPES,
    PROGRAMS,
    PUNCTUAL_SEGMENTS,
    as_user,
    assert_refused,
    inside,
    now,
    patched,
    perfmapctl,
    perfmapd,
    require,
    require_root,
    rows_of,
    wait_until,
)
from harness import run as run_command
from makers import symbols
from waiting import (
    FLAGS,
    SCENES,
    Waiter,
    assert_deadlock,
    assert_lives_add_up,
    assert_python_waits,
    assert_state_and_waker,
    assert_times_by_function,
    ring,
    seconds_by,
)

OFF_CPU = ("--event", "off-cpu")


@pytest.fixture
def waiter(build, spawn, tmp_path):
    require_root()
    program = build("waiter.c", *FLAGS)
    return lambda *scene, prefix=(): Waiter(spawn(*prefix, program, *scene, cwd=tmp_path, **PIPES))


@pytest.fixture
def played(waiter, record):
    def played(*scene, flags=(), **options):
        its = waiter(*scene)
        run = record("--off-cpu", *flags, "--pid", its.pid, **options).begun()
        return run, its.play()

    return played


def losses(status):
    """Counts the losses that a recorder could have avoided.

    These programs leave CPUs idle with no tick, where the kernel throttles a clock.
    """
    return status["lost"] - sum(map(status["lost_by_cause"].get, ("dropped", "throttled")))


def deadlocked(its):
    its.begin()
    tasks = Path(f"/proc/{its.pid}/task")
    wait_until(lambda: len(list(tasks.iterdir())) == 3)
    time.sleep(0.1)
    return its


@pytest.mark.parametrize("scene", SCENES)
def test_times_states_and_wakers_are_the_programs_own(played, scene):
    run, its = played(scene)
    run.stop()
    assert_times_by_function(its, run.ask("report", *OFF_CPU))
    # A third of the disk scene is on a CPU, in bursts far shorter than the period. Its 400 or so
    # samples therefore stray by chance, with a standard deviation of over 1% of its life.
    tolerance = 0.05 if scene == "disk" else 0.02
    assert_lives_add_up(its, run.ask("report", "--wall", "--by", "thread"), tolerance)
    assert_state_and_waker(its, run.ask("samples", *OFF_CPU), *SCENES[scene])
    assert losses(run.status()) == 0
    assert {row["event"] for row in run.ask("report") + run.ask("samples")} <= {
        run.status()["event"]
    }


def test_a_sleep_whose_waking_the_kernel_does_not_report_is_still_a_sleep(played):
    without_the_hook = patched(
        "def detach(original, probe, reader, waits):",
        "    original(probe, reader, waits)",
        "    os.close(waits.fds.pop('hook:waking'))",
        "wrap('kernel.probe.Probe.pass_samples_to', detach)",
    )
    run, its = played("naps", prefix=without_the_hook)
    run.stop()
    assert_times_by_function(its, run.ask("report", *OFF_CPU, "--state", "sleeping"))
    assert {row["ended_by"] for row in run.ask("waits")} == {None}


@pytest.fixture
def throttled(cgroup):
    """A cgroup that may have a quarter of a CPU."""
    if (old := Path("/sys/fs/cgroup/cpu")).is_dir():
        (path := old / cgroup.name).mkdir()
        (path / "cpu.cfs_quota_us").write_text("25000")
        yield path
        for pid in (path / "cgroup.procs").read_text().split():
            os.kill(int(pid), signal.SIGKILL)
        wait_until(lambda: run_command("rmdir", path).returncode == 0)  # once all have exited
    else:
        require((cgroup / "cpu.max").exists(), "needs the cpu controller")
        (cgroup / "cpu.max").write_text("25000 100000")
        yield cgroup


def test_a_throttled_cgroup_waits_for_a_cpu(waiter, record, throttled):
    its = waiter("burn", prefix=inside(throttled))
    run = record("--off-cpu", "--pid", its.pid).begun()
    its.play()
    assert its.off["compute"] > 1e9
    assert_times_by_function(its, run.ask("report", *OFF_CPU, "--state", "runnable"))
    assert_lives_add_up(its, run.ask("report", "--wall", "--by", "thread"))


@pytest.mark.parametrize("call_graph", ["dwarf", "fp"])
def test_a_deadlock_from_before_the_recording_is_seen_while_it_lasts(
    build, spawn, record, call_graph
):
    require_root()
    its = deadlocked(Waiter(spawn(build("waiter.c", "-w"), "deadlock", **PIPES)))
    run = record("--off-cpu", "--call-graph", call_graph, "--pid", its.pid).begun()
    for _ in range(3):  # each stores another piece
        since = now()
        time.sleep(0.2)
        until_ns = time.monotonic_ns()
        rows = run.ask(
            "report", *OFF_CPU, "--by", "thread", "--since", since, "--until", f"mono:{until_ns}"
        )
        assert [round(row["total_seconds"] * 1e9) for row in rows] == [
            until_ns - int(since[5:])
        ] * 3
    live = run.ask("waits")
    run.stop()
    for waits in (live, run.ask("waits")):
        assert [(row["began_earlier"], row["goes_on"]) for row in waits] == [(True, True)] * 3
        if call_graph == "dwarf":
            assert_deadlock(waits)
        else:  # the C library has no frame pointers, which costs the innermost caller
            assert sum("play" in symbols(row["stack"]) for row in waits) == 2
    (whole,) = run.ask("report", "--wall", "--by", "process")
    assert whole["total_seconds"] == pytest.approx(3 * whole["elapsed_seconds"], rel=0.03)


def test_a_wait_counts_once_across_segments_and_only_within_a_window(played):
    run, its = played("sleep", prefix=PUNCTUAL_SEGMENTS)
    run.stop()
    assert len(list(run.state.glob("segments/*"))) > 3
    (wait,) = run.ask("waits", "--under", "long_sleep", "--state", "sleeping")
    assert (wait["goes_on"], wait["ended_by"]) == (False, "interrupt")
    assert wait["duration_ns"] == pytest.approx(its.off["long_sleep"], rel=0.05)
    for offset_ms, length_ms in ((100, 800), (333, 1), (500, 250)):
        since_ns = wait["since_ns"] + offset_ms * 10**6
        window = "--since", f"mono:{since_ns}", "--until", f"mono:{since_ns + length_ms * 10**6}"
        seconds = seconds_by(run.ask("report", *OFF_CPU, *window), "symbol")
        assert seconds["long_sleep"] == pytest.approx(length_ms / 1000, abs=1e-6)


def test_a_killed_recorder_leaves_most_of_a_deadlock(waiter, record):
    its = deadlocked(waiter("deadlock"))
    hurried = {"_MIN_SECONDS": 0.1, "_SHARE": 1, "_OLD_NS": 1}
    eager = "; ".join(f"replace('recorder.waits.watch.{n}', {v})" for n, v in hurried.items())
    run = record("--off-cpu", "--pid", its.pid, prefix=patched(eager)).begun()
    offline = run.offline("waits")
    wait_until(lambda: "take_lock" in run_command(*offline).stdout)
    run.kill()
    assert_deadlock(run.ask("waits"))


def test_idle_threads_are_left_out_unless_asked_for(played):
    run, its = played("pool", 20)
    wall = "report", "--wall", "--by", "thread"
    done = perfmapctl(*run.where(), *wall, "--json")
    assert set() < {row["comm"] for row in rows_of(done.stdout)} <= {"waiter", "sleeper"}
    assert "20 threads that slept throughout are left out" in done.stderr
    for question in ((*wall, "--idle-threads"), ("report", *OFF_CPU, "--by", "thread")):
        assert sum(row["comm"] == "idler" for row in run.ask(*question)) == 20
    under = run.ask("report", "--wall", "--under", "long_sleep", "--frames", "kernel")
    assert under[0]["event_seconds"] == pytest.approx(its.off["long_sleep"] / 1e9, rel=0.02)
    samples = run.ask("samples", "--wall", "--under", "long_sleep")
    assert sum(row["period"] for row in samples) == under[0]["event_period"]
    assert "no stack has nothing" in perfmapctl(*run.where(), *wall, "--under", "nothing").stderr


def test_a_flood_raises_the_threshold_and_costs_no_total_no_stall_and_no_neighbour(waiter, record):
    crowd, quiet = waiter("crowd", 100), waiter("pipe")
    run = record("--off-cpu", "--freq", 99, "--pid", f"{crowd.pid},{quiet.pid}").begun()
    assert run.status()["wait_threshold_ns"] == 10**6
    crowd.begin()
    wait_until(lambda: run.status()["wait_threshold_ns"] > 64 * 10**6)
    quiet.play()
    crowd.play()
    status = run.stop().status()
    budget = max(200, 99 * os.cpu_count()) * (
        8 + (status["tracked_ns"] - status["started_ns"]) / 1e9
    )
    assert (status["waits"] < budget, losses(status)) == (True, 0)
    assert "the budget has raised" in perfmapctl(*run.where(), "status").stdout
    assert "Totals are unbiased" in perfmapctl(*run.where(), "report", *OFF_CPU).stderr
    seconds = seconds_by(run.ask("report", *OFF_CPU, "--pid", crowd.pid), "symbol")
    assert seconds["rest"] == pytest.approx(crowd.off.total() / 1e9, rel=0.1)
    stalls = run.ask("waits", "--under", "stall", "--state", "sleeping", "-n", 1000)
    assert len(stalls) == 100
    # The neighbour wants most of the budget too. Its total is right to within its own threshold.
    samples = run.ask("samples", *OFF_CPU, "--pid", quiet.pid)
    threshold_ns = max((row["period"] for row in samples if row["estimated"]), default=0)
    assert threshold_ns < status["wait_threshold_ns"]
    report = run.ask("report", *OFF_CPU, "--pid", quiet.pid)
    assert_times_by_function(quiet, report, slack_seconds=threshold_ns / 1e9)


def test_threads_that_collide_in_the_table_keep_their_own_times(played):
    run, its = played("stalls", 1000)
    seconds = seconds_by(run.stop().ask("report", *OFF_CPU, "--by", "thread"), "tid")
    assert (len(its.lives), losses(run.status())) == (1000, 0)
    slack = run.status()["wait_threshold_ns"] / 1e9
    assert seconds_by(run.ask("report", *OFF_CPU), "symbol")["stall"] == pytest.approx(200, rel=0.1)
    for tid, life_ns in its.lives.items():
        assert seconds[tid] == pytest.approx(life_ns / 1e9, abs=slack + 0.1)


def test_each_of_a_herd_has_its_wait_and_its_waker(played):
    run, its = played("herd", 150)
    waits = run.ask("waits", "--under", "wait_for_all", "--state", "sleeping", "-n", 150)
    assert {row["tid"] for row in waits} == its.lives.keys()
    assert {(row["waker"]["tid"], row["waker"]["comm"]) for row in waits} == {(its.pid, "waiter")}
    assert any("wait_for_all" in symbols(row["waker"]["stack"] or []) for row in waits)
    text = perfmapctl(*run.where(), "waits", "--under", "wait_for_all", "-n", 150).stdout
    assert ("woken by" in text, "not recorded" in text) == (True, False)
    assert losses(run.status()) == 0
    names = {name for row in run.ask("samples", *OFF_CPU) for name in symbols(row["stack"])}
    assert not any("bpf" in name for name in names if name)
    assert run.status()["truncated_stacks"] < 15  # a new thread's first wait is not among them


def test_a_ping_pong_is_sampled_without_bias(played):
    run, its = played("ping-pong", 2000)
    rows = run.ask("report", *OFF_CPU, "--comm", "pinger")
    seconds = seconds_by(rows, "symbol")
    # On one CPU the writer is preempted by the reader that it wakes.
    in_pipes = seconds["read_pipe"] + seconds["write_pipe"]
    assert in_pipes == pytest.approx(its.off["read_pipe"] / 1e9, rel=0.5)
    assert seconds["stall"] == pytest.approx(its.off["stall"] / 1e9, rel=0.1)
    assert run.status()["waits"] < 10_000


@pytest.mark.parametrize("version", VERSIONS)
def test_pythons_frames_are_in_waits_that_end_and_those_that_do_not(spawn, record, version):
    require_root()
    stuck = spawn(cpython(version), PROGRAMS / "python/stuck.py", **PIPES)
    run = record("--off-cpu", "--pid", int(stuck.stdout.readline())).begun()
    ring(stuck)
    waits = run.ask("waits", "--idle-threads", "-n", 100)
    assert_python_waits(waits)
    frame = next(f for row in waits for f in row["stack"] if "transfer" in (f["symbol"] or ""))
    assert Path(frame["file"]).read_text().splitlines()[frame["line"] - 1].endswith("# for ever")


def test_a_command_and_a_cgroup_have_their_waits_and_nobody_elses(build, waiter, record, cgroup):
    member, outsider = waiter("deadlock", prefix=inside(cgroup / "inner")), waiter("pipe")
    deadlocked(member)
    of_cgroup = record("--off-cpu", "--cgroup", cgroup).begun()
    of_command = record("--off-cpu", "--", build("waiter.c", *FLAGS), "pipe", **PIPES)
    command = Waiter(of_command.process)
    outsider.begin()
    command.play()
    of_command.process.stdin.close()
    assert_deadlock(of_cgroup.ask("waits"))
    assert_times_by_function(command, of_command.wait().ask("report", *OFF_CPU))
    assert "s of threads' time" in of_command.log
    for run, its in ((of_cgroup, member), (of_command, command)):
        assert {row["pid"] for row in run.ask("samples", *OFF_CPU)} == {its.pid}


def test_a_waker_that_is_not_recorded_has_a_pid_and_no_stack(waiter, record):
    its = waiter("sleep")
    run = record("--off-cpu", "--pid", its.pid).begun()
    time.sleep(0.1)
    its.begin()
    wakers = [row["waker"] for row in run.ask("samples", *OFF_CPU) if row["waker"]]
    assert {"pid": os.getpid(), "tid": os.getpid(), "comm": None, "stack": None} in wakers


def test_a_user_sees_only_their_own_waits_and_wakers(waiter, record, open_folder, wheel_bin):
    roots, own = waiter("pipe"), waiter("pipe", prefix=as_user(NOBODY))
    run = record("--off-cpu", "--pid", f"{roots.pid},{own.pid}", folder=open_folder).begun()
    time.sleep(0.1)
    roots.begin()
    own.play()
    for question in (("waits", "-n", 1000), ("samples", *OFF_CPU)):
        asking = as_user(NOBODY, wheel_bin / "perfmapctl", *run.where(), *question, "--json")
        rows = rows_of(run_command(*asking).stdout)
        wakers = [row["waker"] for row in rows if row["waker"]]
        assert {row["pid"] for row in rows} == {waker["pid"] for waker in wakers} == {own.pid}
        assert any(row["ended_by"] == "thread" and not row["waker"] for row in rows)
        kernels = [f for row in rows + wakers for f in row["stack"] if f["kind"] == "kernel"]
        assert {(frame["symbol"], frame["address"]) for frame in kernels} == {(None, None)}


@pytest.mark.parametrize("scene", ["naps", "lock"])
def test_without_bpf_waits_come_from_the_kernels_switch_records(played, scene):
    run, its = played(scene, flags=NO_PROBE)
    assert_times_by_function(its, run.ask("report", *OFF_CPU))
    assert_lives_add_up(its, run.ask("report", "--wall", "--by", "thread"))
    assert "no wakers" in perfmapctl(*run.where(), "waits").stderr
    assert (run.status()["wait_source"], losses(run.status())) == ("switches", 0)


def test_without_bpf_a_deadlock_is_seen_too(waiter, record):
    early, late = deadlocked(waiter("deadlock")), waiter("deadlock")
    run = record("--off-cpu", *NO_PROBE, "--pid", f"{early.pid},{late.pid}").begun()
    deadlocked(late)
    assert_deadlock(run.ask("waits", "--pid", late.pid))
    stacks = [row["stack"] for row in run.ask("waits", "--pid", early.pid)]
    assert [stack[0]["path"] for stack in stacks] == ["[no stack]"] * 3


def test_an_ordinary_user_gets_lengths_and_is_told_how_to_get_stacks(
    build, record, open_folder, wheel_bin
):
    require_root()
    require(Path("/proc/sys/kernel/perf_event_paranoid").read_text() == "2\n", "needs paranoid 2")
    open_folder.chmod(0o777)
    prefix, command = as_user(NOBODY, wheel_bin / "perfmapd"), build("waiter.c", *FLAGS)
    run = record("--off-cpu", "--", command, "lock", folder=open_folder, prefix=prefix, **PIPES)
    its = Waiter(run.process).play()
    run.process.stdin.close()
    assert_lives_add_up(its, run.wait().ask("report", "--wall", "--by", "thread"))
    assert "perf_event_paranoid=1" in perfmapctl(*run.where(), "report", "--wall").stderr


def test_off_cpu_flags_and_queries_that_cannot_work_are_refused(record, puppet, cgroup, tmp_path):
    state = "--state-dir", tmp_path / "state"
    assert_refused(perfmapd(*state, "--off-cpu", *NO_PROBE, "--cgroup", cgroup), 1, "needs BPF")
    assert_refused(perfmapd("--off-cpu", "--call-graph", "none", "--", "true"), 2, "Keep one")
    run = record(*NO_PROBE, "--pid", puppet.pid).begun()
    for question, status, phrase in (
        (("report", "--wall"), 1, "--off-cpu"),
        (("waits",), 1, "--off-cpu"),
        (("waits", "-n", 0), 2, "1 or more"),
        (("report", "--wall", "--event", "cycles"), 2, "Keep one"),
        (("report", "--wall", "--state", "asleep"), 2, "sleeping"),
        (("report", "--state", "disk"), 2, "--wall"),
        (("samples", "--under", ""), 2, "empty"),
    ):
        assert_refused(perfmapctl(*run.where(), *question), status, phrase)
