"""Files are deleted from under a running recorder, and it runs out of descriptors."""

import resource
import shutil

import psutil
import pytest

from harness import NO_PROBE, PIPES, Puppet, patched, perfmapctl, plugin, wait_until

EAGER = patched(
    "wrap('recorder.state_repair.Pace', lambda pace, *_: pace(1, 0.1))",
    "replace('recorder.binaries.failures.MIN_RETRY_SECONDS', 0.2)",
    "replace('recorder.binaries.kernel_code._REFRESH_NS', 200_000_000)",
    "replace('service.server._TIDY_MS', 100)",
)


def delete(folder, pattern):
    for path in list(folder.glob(pattern)):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def answers(run, *question):
    return perfmapctl(*run.where(), *question).stdout


@pytest.mark.parametrize("pattern", ["*", "binaries/*/*", "segments/*/index.db*", "listings/*"])
def test_what_is_deleted_from_the_state_directory_is_made_again(record, runtime, pattern):
    run = record(*NO_PROBE, "--call-graph", "fp", "--pid", runtime.pid, prefix=EAGER).begun()
    jit = runtime.do("announce(put(memory()), 'early')")
    libc = runtime.do("ctypes.cast(libc.qsort, ctypes.c_void_p).value")
    assert runtime.name(run, jit)["symbol"] == "early"
    delete(run.state, pattern)
    wait_until(lambda: "deleted from" in run.log)
    wait_until(lambda: "early" in answers(run, "resolve", runtime.pid, hex(jit)))
    wait_until(lambda: "qsort" in answers(run, "resolve", runtime.pid, hex(libc)))

    def names_the_kernel():
        runtime.do("len(os.urandom(30_000_000))")
        rows = run.ask("report", "--since", "-2s")
        return any(row["symbol"] and row["path"] == "[kernel.kallsyms]" for row in rows)

    wait_until(names_the_kernel)
    assert runtime.name(run.stop(), jit)["symbol"] == "early"
    assert "Free some space" not in run.log


def test_samples_that_are_deleted_with_the_whole_directory_are_counted(record, puppet, tmp_path):
    folder = tmp_path / "run"
    run = record(*NO_PROBE, "--pid", puppet.pid, folder=folder, prefix=EAGER).begun()
    puppet.do("burn", 300)
    stored = len(run.ask("samples"))
    run.socket.unlink()
    delete(folder, "state")
    wait_until(lambda: "deleted from" in run.log and run.socket.exists())
    puppet.do("burn", 300)
    status = run.stop().status()
    assert status["missing_samples"] >= stored > 100
    assert status["samples"] == status["missing_samples"] + len(run.ask("samples"))
    assert "missing" in [gap["cause"] for gap in status["gaps"]]


def test_a_recorder_whose_directory_another_has_taken_stops(record, puppet):
    first = record(*NO_PROBE, "--pid", puppet.pid, prefix=EAGER).begun()
    first.pause()
    shutil.rmtree(first.state)
    record(*NO_PROBE, "--pid", puppet.pid, state=first.state).begun()
    first.resume()
    assert "locked by another recorder" in first.wait(1).log


@pytest.mark.parametrize("target", ["--pid", "--cgroup"])
def test_a_recorder_out_of_descriptors_goes_on_and_catches_up(record, build, spawn, cgroup, target):
    library = plugin(build, "alpha")
    puppet = Puppet(spawn(build("puppet.c"), **PIPES))
    (cgroup / "cgroup.procs").write_text(str(puppet.pid))
    run = record(*NO_PROBE, target, puppet.pid if target == "--pid" else cgroup, prefix=EAGER)
    run.begun().ask("ps")
    recorder = psutil.Process(run.process.pid)
    limits = recorder.rlimit(resource.RLIMIT_NOFILE)
    recorder.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    puppet.do("plugin", 500, 0, 0, 0, library, "alpha")
    wait_until(lambda: "file descriptors are in use" in run.log and "has no names" in run.log)
    recorder.rlimit(resource.RLIMIT_NOFILE, limits)
    wait_until(lambda: run.shares().get("alpha", 0) > 0.5)
    assert run.status()["worker_failures"]["procfs reader"]
    assert {row["ended_ns"] for row in run.ask("ps")} == {None}
    assert "Free some space" not in run.stop().log
