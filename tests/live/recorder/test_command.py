"""`perfmapd -- COMMAND` is as near as can be to running the command."""

import os
import pty
import re
import shlex
import sys

import pytest

from harness import (
    BIN,
    NO_PROBE,
    NOBODY,
    PIPES,
    Puppet,
    assert_refused,
    output,
    perfmapctl,
    perfmapd,
    require_root,
    rows_of,
)


def test_input_output_and_status_pass_through():
    done = perfmapd(*NO_PROBE, "--", "sh", "-c", "cat; echo oops >&2; exit 7", input="hello\n")
    assert (done.returncode, done.stdout) == (7, "hello\n")
    assert "oops\n" in done.stderr


def test_death_by_a_signal_is_reported_as_a_shell_would():
    assert perfmapd(*NO_PROBE, "--", "sh", "-c", "kill -KILL $$").returncode == 137


@pytest.mark.parametrize(
    "script",
    [
        "env",
        "grep -E '^Sig(Blk|Ign)' /proc/self/status",
        "ls /proc/self/fd",
        "cat /proc/self/limits",
    ],
)
def test_the_command_inherits_nothing_of_the_recorders(script, tmp_path):
    environment = {"PATH": "/usr/bin:/bin", "XDG_STATE_HOME": str(tmp_path)}
    limited, command = ("prlimit", "--nofile=500:"), shlex.split(script)
    recorded = output(*limited, BIN / "perfmapd", "--", *command, env=environment)
    assert recorded == output(*limited, *command, env=environment)


def test_a_command_is_recorded_from_its_first_instruction(record):
    run = record(*NO_PROBE, "--event", "page-faults:u", "--period", 1, "--", "true").wait()
    first = run.ask("samples")[0]
    assert (first["comm"], "/ld-" in first["path"]) == ("true", True)
    binaries = [path for path in run.state.glob("binaries/*/*") if not path.suffix]
    assert 0 < len(binaries) <= 5  # true, ld, libc, the vDSO and the kernel


def test_sigterm_is_passed_on_and_the_commands_status_wins(record):
    script = "trap 'exit 9' TERM; echo ready; while :; do sleep 0.05; done"
    run = record(*NO_PROBE, "--", "sh", "-c", script, **PIPES)
    run.process.stdout.readline()
    assert not run.stop(status=9).status()["recording"]


def test_ctrl_c_reaches_the_command_once(spawn):
    script = (
        "import signal; signal.pthread_sigmask(signal.SIG_BLOCK, [2]); print('ready', flush=True)\n"
        "signal.sigwait([2]); exit(3 if signal.sigtimedwait([2], 0.5) else 4)"
    )
    terminal, its_end = pty.openpty()
    command = ("setsid", "--ctty", BIN / "perfmapd", *NO_PROBE, "--", sys.executable, "-c", script)
    process = spawn(*command, **PIPES | {"stdin": its_end})
    process.stdout.readline()
    os.write(terminal, b"\x03")
    assert process.wait(30) == 4


def test_duration_ends_the_command_too(record):
    run = record(*NO_PROBE, "--duration", "0.2s", "--", "sleep", 600).wait(0)
    assert not os.path.exists(f"/proc/{run.ask('ps')[0]['pid']}")


def test_user_runs_the_command_as_that_user():
    require_root()
    assert perfmapd(*NO_PROBE, "--user", "nobody", "--", "id", "-u").stdout == f"{NOBODY}\n"


def test_a_script_with_no_first_line_is_given_to_sh(tmp_path):
    (script := tmp_path / "script").write_text("exit 5\n")
    script.chmod(0o755)
    assert perfmapd(*NO_PROBE, script).returncode == 5


def test_a_command_that_cannot_run_leaves_no_recording(tmp_path):
    (tmp_path / "data").write_text("")
    assert_refused(perfmapd(*NO_PROBE, "--", "no-such-program"), 127, "no-such-program", "PATH")
    assert_refused(perfmapd(*NO_PROBE, "--", tmp_path / "data"), 126, "Permission denied")
    assert not list(tmp_path.glob("xdg/perfmapd/runs/*"))


def test_each_run_is_fresh_and_prints_the_line_that_reads_it(build, tmp_path):
    for source, symbol in (("split.c", "sixty"), ("shapes.cpp", "geometry::Circle<double>::spin")):
        log = perfmapd(*NO_PROBE, "--", build(source), 0.2).stderr
        line = shlex.split(re.findall(r"perfmapctl --state-dir .*", log)[-1])
        assert rows_of(perfmapctl(*line[1:], "--json").stdout)[0]["symbol"] == symbol
        latest = perfmapctl("ps", "--json")
        assert len(rows_of(latest.stdout)) == 1
        assert line[2] in latest.stderr
        assert line[2].startswith(f"{tmp_path}/xdg/perfmapd/runs/")


def test_the_latest_run_is_asked_while_it_lives(build, spawn):
    puppet = Puppet(spawn(BIN / "perfmapd", *NO_PROBE, "--", build("puppet.c"), **PIPES))
    done = perfmapctl("status", "--json")
    assert rows_of(done.stdout)[0]["recording"]
    assert "asking the latest run" in done.stderr
    puppet.quit()
    assert puppet.process.wait(30) == 0
