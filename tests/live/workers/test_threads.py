"""Every kind of worker thread throws and hangs, and recording recovers or counts the loss."""

import shutil
import sys
from pathlib import Path

import pytest

from harness import (
    NO_PROBE,
    OBEY,
    PIPES,
    QUICK_STALLS,
    Puppet,
    Runtime,
    free_port,
    now,
    patched,
    plugin,
    require_root,
    wait_until,
)

# A function that each worker calls, and that no other thread does while it is patched.
STEPS = {
    "binary opener": "recorder.binaries.opener.Opener._open_by_view",
    "small-binary copier": "store.binary_store.BinaryStore.add_file",
    "large-binary copier": "recorder.binaries.kernel_code.KernelCode.refresh",
    "debug-file search": "recorder.binaries.debug_finder.DebugFinder.capture",
    "overwrite watch": "recorder.binaries.overwrites.OverwriteWatch._listen",
    "overwrite comparer": "recorder.binaries.overwrites.digest_of",
    "JIT watch": "recorder.jit.watch.JitWatch._take_turn",
    "rule server": "recorder.unwind.rule_server.RuleServer._rules",
    "backpressure": "recorder.unwind.backpressure.Backpressure._wait_for_pressure",
    "syncer": "store.syncer.Syncer.sync",
    "pruner": "recorder.pruner.Pruner._step",
    "signal handler": "recorder.signals.SignalWatch.step",
    "socket server": "service.server.Server._accept",
    "status reader": "service.status_reader.StatusReader._read",
    "metrics server": "service.metrics.MetricsServer._serve",
}
# Their heartbeats are kept in C, where tests/native and test_hung_mounts.py hold them up.
NATIVE_STEPS = {
    "drain": "native.drain.Drain.run",
    "block writer": "native.drain.Drain.write_blocks",
    "perf-map watcher": "native.perf_map_watcher.PerfMapWatcher.run",
}


@pytest.fixture
def scene(record, build, tmp_path):
    """Records a Python runtime, whose `work` gives every worker something to do."""
    require_root()
    library = Path(shutil.copy(plugin(build, "alpha"), tmp_path))
    flags = *NO_PROBE, "--freq", 4000, "--ring-size", "4M", "--metrics", free_port()
    runtimes = []

    def begin(*patches):
        options = {"prefix": patched(*patches), "cwd": tmp_path, **PIPES}
        run = record(*flags, "--", *OBEY, **options).begun()
        runtimes.append(runtime := Runtime(run.process))
        runtime.do(f"ctypes.CDLL('{library}')._handle")
        runtime.do("put(memory())")

        def work():
            is_copied = run.has_copy_of(library)
            runtime.do("sum(range(3_000_000))")
            if is_copied:
                library.open("ab").close()  # which the overwrite watch hears of

        return run, runtime, work

    yield begin
    for runtime in runtimes:
        runtime.map.unlink(missing_ok=True)


def assert_it_records(run, runtime, build):
    """New JIT code and a new binary get their names, and old and new binaries their stacks."""
    address = runtime.do("announce(put(memory()), 'fresh')")
    wait_until(lambda: runtime.name(run, address)["symbol"] == "fresh")
    program = build("split.c", "-fomit-frame-pointer")

    def has_whole_stack():
        runtime.do(f"subprocess.call(['{program}', '0.1'])")
        stacks = [sample["stack"] for sample in run.ask("samples", "--comm", "split")]
        return any({"sixty", "main"} <= {frame["symbol"] for frame in s} for s in stacks)

    wait_until(has_whole_stack)

    def unwinds_the_runtime():
        since = now()
        runtime.do("sum(range(3_000_000))")
        stacks = [sample["stack"] for sample in run.ask("samples", "--since", since)]
        return any(stack[-1]["symbol"] == "_start" for stack in stacks)

    wait_until(unwinds_the_runtime)


def test_each_worker_that_throws_is_logged_counted_and_run_again(scene, build):
    steps = STEPS | NATIVE_STEPS
    run, runtime, work = scene(*(f"throw_once('{step}')" for step in steps.values()))
    wait_until(lambda: work() or run.status()["worker_failures"].keys() >= steps.keys())
    assert_it_records(run, runtime, build)
    status = run.status()
    assert status["worker_failures"] == dict.fromkeys(steps, 1)
    assert status["stalled_workers"] == []
    assert status["unsecured_binaries"] >= 2  # the opener's file and the copier's
    for name in steps:
        assert f"the {name} failed" in run.log
    runtime.quit()
    assert run.process.wait(60) == 0
    assert run.status()["worker_failures"] == status["worker_failures"]


def test_each_worker_that_hangs_is_logged_and_counted_and_can_go_on(scene, build, tmp_path):
    gates = {name: tmp_path / f"{name}.gate" for name in STEPS}
    holds = (f"hold_until('{gates[name]}', '{step}')" for name, step in STEPS.items())
    run, runtime, work = scene(QUICK_STALLS, *holds)
    # Some have no work until others go on.
    while held := [name for name, gate in gates.items() if not gate.exists()]:
        for name in wait_until(lambda: work() or stalled_among(held, run.log)):
            gates[name].touch()
    assert_it_records(run, runtime, build)
    wait_until(lambda: not run.status()["stalled_workers"])
    assert run.status()["worker_failures"].keys() >= STEPS.keys()
    runtime.quit()
    run.wait()


def stalled_among(names, log):
    return [name for name in names if f"the {name} has stalled" in log]


def test_a_file_whose_opening_hangs_holds_up_no_other_device(record, build, mounted):
    hung = shutil.copy(plugin(build, "alpha"), mounted("tmpfs"))
    other = plugin(build, "gamma")  # a file that is opened late must be older than its mapping
    is_hung = f"lambda _, event, relative: event.mapping.backing.path == b'{hung}'"
    prefix = patched(
        QUICK_STALLS, f"before('recorder.binaries.opener.Opener._open', hang, {is_hung})"
    )
    run = record(*NO_PROBE, "--", build("puppet.c"), prefix=prefix, **PIPES).begun()
    puppet = Puppet(run.process)
    puppet.do("plugin", 50, 0, 0, 0, hung, "alpha")
    puppet.do("plugin", 300, 0, 0, 0, other, "gamma")
    wait_until(lambda: "binary opener" in run.status()["stalled_workers"])
    puppet.quit()
    shares = run.wait().shares()
    assert shares["gamma"] > 0.5
    assert "alpha" not in shares
    assert run.status()["unsecured_binaries"] == 1


def test_a_tracker_that_throws_ends_the_run_and_the_gap_is_shown(record, puppet):
    is_storm = "lambda _, events: len(events) > 100"
    prefix = patched(f"throw_once('tracker.tracker.Tracker.apply', {is_storm})")
    failed = record(*NO_PROBE, "--pid", puppet.pid, prefix=prefix).begun()
    puppet.do("storm", 500)
    assert failed.process.wait(60) == 1
    again = record(*NO_PROBE, "--pid", puppet.pid, state=failed.state).begun()
    assert [gap["cause"] for gap in again.status()["gaps"]] == ["crashed"]


def test_debug_says_why_a_file_was_skipped_and_a_stack_cut(record):
    command = "--stack-size", "1K", "--", sys.executable, "-c", "eval('sum(range(10**7))')"
    quiet, talkative = (record(*NO_PROBE, "--log-level", to, *command) for to in ("info", "debug"))
    assert "debug:" not in quiet.wait().log
    assert "debug: no debug file was found for" in talkative.wait().log
    assert "stacks were cut: they are deeper than --stack-size" in talkative.log
