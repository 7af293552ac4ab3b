"""Each mistake gets the right behaviour, or one message with the cause and the cure."""

import socket
import sys

import pytest

from harness import (
    BIN,
    NO_PROBE,
    assert_refused,
    output,
    perfmapctl,
    perfmapd,
    require_root,
    rows_of,
    run,
)


@pytest.mark.parametrize(
    ("arguments", "status", "phrases"),
    [
        ("--pid 4194303", 1, ["no running process with pid 4194303", "pgrep"]),
        ("--pid 99999999999", 1, ["no running process"]),
        ("--pid x", 2, ["--pid", "whole number"]),
        ("--freq 99999999 -- true", 1, ["limit", "perf_event_max_sample_rate"]),
        ("--freq 0 -- true", 2, ["above 0"]),
        ("--freq 9 --period 9 -- true", 2, ["exclude each other"]),
        ("--event cpu-clock --period 5 -- true", 1, ["nanoseconds"]),
        ("--event cpu-klock -- true", 2, ["Did you mean cpu-clock?"]),
        ("--event software/config=999/ -- true", 1, ["cannot sample", "cpu-clock"]),
        ("--cgroup /no/such", 1, ["not a cgroup v2"]),
        ("--pid 1 -- true", 2, ["cannot be combined"]),
        ("--user nobody --pid 1", 2, ["needs a command"]),
        ("--user no-such-user -- true", 1, ["no user no-such-user"]),
        ("--config /no/such.toml -- true", 2, ["/no/such.toml"]),
        ("--state-dir /dev/null -- true", 1, ["not a directory", "--state-dir"]),
        ("--frequency 9 -- true", 2, ["--help"]),
        ("--", 2, ["no command"]),
    ],
)
def test_perfmapd_refuses_bad_arguments_and_leaves_no_recording(
    arguments, status, phrases, tmp_path
):
    assert_refused(perfmapd(*arguments.split()), status, *phrases)
    assert not list(tmp_path.glob("xdg/perfmapd/runs/*"))


@pytest.mark.parametrize("limit", [6, 9, 12, 16, 24, 40])
def test_with_too_few_descriptors_the_command_is_not_run(limit, tmp_path):
    marker = tmp_path / "ran"
    done = run("prlimit", f"--nofile={limit}", BIN / "perfmapd", "--", "touch", marker)
    assert_refused(done, 1, "descriptors", "ulimit -n")
    assert not marker.exists()


def test_a_low_soft_limit_on_descriptors_is_raised(record, puppet):
    puppet.do("threads", 100)
    prefix = ("prlimit", "--nofile=64:", BIN / "perfmapd")
    assert record(*NO_PROBE, "--pid", puppet.pid, prefix=prefix).begun().status()["recording"]
    done = run("prlimit", "--nofile=128", BIN / "perfmapd", *NO_PROBE, "--pid", puppet.pid)
    assert_refused(done, 1, "101 threads", "ulimit -n", "--cgroup")


def test_a_held_directory_and_a_live_socket_are_left_alone(record, puppet, tmp_path):
    first = record(*NO_PROBE, "--pid", puppet.pid).begun()
    done = perfmapd("--state-dir", first.state, "--socket", tmp_path / "other", "--", "true")
    assert_refused(done, 1, f"locked by another recorder (pid {first.process.pid})", "--state-dir")
    assert_refused(perfmapd("--socket", first.socket, "--", "true"), 1, "listening", "--socket")
    assert first.status()["recording"]


def test_a_stale_socket_is_replaced_but_a_file_is_not(tmp_path):
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path := tmp_path / "socket"))
    assert_refused(perfmapctl("--socket", path, "status"), 1, "no recorder answers", "--state-dir")
    done = perfmapd(
        *NO_PROBE, "--socket", path, "--", BIN / "perfmapctl", "--socket", path, "status", "--json"
    )
    assert rows_of(done.stdout)[0]["recording"]
    path.write_text("precious")
    assert_refused(perfmapd("--socket", path, "--", "true"), 1, "not a socket")
    assert path.read_text() == "precious"


def test_a_socket_path_may_be_long(tmp_path):
    path = tmp_path / ("long" * 40) / "socket"
    done = perfmapd(
        *NO_PROBE, "--socket", path, "--", BIN / "perfmapctl", "--socket", path, "ps", "--json"
    )
    assert rows_of(done.stdout)[0]["comm"] == "perfmapctl"


def test_a_config_file_is_obeyed_however_it_was_saved(record, tmp_path):
    (file := tmp_path / "config.toml").write_bytes(
        b'\xef\xbb\xbffreq = 49\r\nunmap_source = "procfs"\r\n'
    )
    status = record("--config", file, "--", "true").wait().status()
    assert (status["frequency"], status["unmap_source"]) == (49, "procfs")
    file.write_text("ferq = 49")
    assert_refused(perfmapd("--config", file, "--", "true"), 2, "ferq", "Did you mean freq?")


def test_a_foreign_proc_is_refused():
    require_root()
    done = run("unshare", "--pid", "--fork", BIN / "perfmapd", "--", "true")
    assert_refused(done, 1, "pid namespace", "--mount-proc")


def test_a_full_disk_is_reported_and_the_command_is_seen_through(build, tmp_path):
    require_root()
    inner = f"sleep 2.5; cat /dev/zero >{tmp_path}/fill; {build('split.c')} 1.5; echo finished"
    script = f"""
        mount -t tmpfs -o size=16M none {tmp_path}
        {BIN}/perfmapd --state-dir {tmp_path}/state --socket {tmp_path}/socket -- sh -c '{inner}'
        echo $?; rm {tmp_path}/fill; {BIN}/perfmapctl --state-dir {tmp_path}/state ps
    """
    done = run("unshare", "--mount", "sh", "-c", script)
    assert done.stdout.startswith("finished\n0\n")
    assert " sh -c " in done.stdout
    assert "Free some space" in done.stderr
    assert " unstored)" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("is_live", [True, False])
def test_perfmapctl_refuses_bad_queries_and_takes_a_closed_pipe_quietly(record, puppet, is_live):
    recording = record(*NO_PROBE, "--freq", 5000, "--pid", puppet.pid).begun()
    puppet.do("burn", 400)
    where = (recording if is_live else recording.stop()).where()
    assert_refused(perfmapctl(*where, "maps", 4194303), 1, "not in this recording", "perfmapctl ps")
    assert_refused(perfmapctl(*where, "maps", "me"), 2, "not a pid")
    assert_refused(perfmapctl(*where, "resolve", puppet.pid, "main"), 2, "hex")
    assert_refused(perfmapctl(*where, "report", "--since", "noon"), 2, "14:05")
    assert_refused(perfmapctl(*where, "report", "--since", "-1s", "--until", "-1m"), 2, "Swap")
    assert_refused(perfmapctl(*where, "report", "--event", "cs"), 1, "not recorded")
    assert_refused(perfmapctl(*where, "reprot"), 2, "report")
    for form in ("", "--json"):
        line = f"set -o pipefail; {BIN}/perfmapctl {where[0]} {where[1]} samples {form} | head -1"
        done = run("bash", "-c", line)
        assert (done.returncode, done.stderr, done.stdout.count("\n")) == (0, "", 1)
    assert recording.ask("report")[0]["symbol"] == "burn"


def test_a_directory_that_holds_no_recording_is_refused(tmp_path):
    assert_refused(perfmapctl("--state-dir", tmp_path, "status"), 1, "no recording")


@pytest.mark.parametrize(("library", "name"), [("numpy", "a.html"), ("pyarrow", "a.parquet")])
def test_a_command_that_lacks_a_library_says_how_to_get_it(varied, tmp_path, library, name):
    script = f"import sys; sys.modules['{library}'] = None; import perfmapd.cli.ask as a; a.main()"
    lacking = sys.executable, "-c", script, *varied.where()
    assert "sixty" in output(*lacking, "report")
    assert_refused(run(*lacking, "export", "-o", tmp_path / name), 1, f"pip install {library}")
    assert not (tmp_path / name).exists()
