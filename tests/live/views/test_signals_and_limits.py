"""A signal or a memory limit ends perfmapctl cleanly: no hang, no traceback and no draft."""

import json
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from harness import BIN, ask_directory, assert_refused, run, wait_until
from kept import unpack
from terminal import Terminal

pytestmark = pytest.mark.untimed

STATUSES = {signal.SIGINT: 130, signal.SIGTERM: -signal.SIGTERM, signal.SIGHUP: -signal.SIGHUP}
# It undoes `nohup`, and the ignoring of SIGINT in a shell's background job.
WITH_SIGNALS = ("env", "--default-signal")
ROOMY_LIMIT = ("prlimit", f"--as={8 << 30}", "--core=0")
PIPED_HEADER = b"PERFILE2" + (16).to_bytes(8, "little")


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    return unpack("format-1", tmp_path_factory.mktemp("kept")) / "state"


@pytest.fixture
def stalled_export(state, tmp_path, spawn):
    """Starts an export from a mock recorder, which gives its status and then says no more."""
    (status,) = ask_directory(state, "status")
    (folder := tmp_path / "out").mkdir()
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(tmp_path / "socket"))
    listener.listen()
    connections = [listener]

    def start(format, *prefix):
        command = "--socket", tmp_path / "socket", "export", "--format", format, "-o", folder / "o"
        process = spawn(
            *WITH_SIGNALS, *prefix, BIN / "perfmapctl", *command, stderr=subprocess.PIPE, text=True
        )
        connections.append(connection := listener.accept()[0])
        assert b"Status" in connection.recv(4096)
        connection.sendall(json.dumps({"parameters": status}).encode() + b"\0")
        assert b"Profile" in connection.recv(4096)
        assert list(folder.glob(".*.draft"))
        return process, folder

    yield start
    for connection in connections:
        connection.close()


@pytest.mark.parametrize(
    ("number", "format", "prefix"),
    [
        (signal.SIGINT, "html", ()),
        (signal.SIGTERM, "perf", ()),
        (signal.SIGHUP, "folded", ()),
        (signal.SIGINT, "folded", ROOMY_LIMIT),
        (signal.SIGTERM, "folded", ROOMY_LIMIT),
    ],
)
def test_a_signal_ends_an_export_and_removes_its_draft(stalled_export, number, format, prefix):
    process, folder = stalled_export(format, *prefix)
    process.send_signal(number)
    assert (process.communicate()[1], process.returncode) == ("", STATUSES[number])
    assert list(folder.iterdir()) == []


def test_an_export_under_a_limit_does_not_outlive_a_killed_parent(stalled_export):
    process, folder = stalled_export("folded", *ROOMY_LIMIT)
    process.kill()
    assert process.communicate()[1] == ""  # which waits for the child too, as it shares the pipe
    assert list(folder.iterdir()) == []


def test_an_abort_under_a_limit_is_explained_and_leaves_no_draft(stalled_export):
    process, folder = stalled_export("folded", *ROOMY_LIMIT)
    (child,) = psutil.Process(process.pid).children()
    child.send_signal(signal.SIGABRT)
    assert "out of memory (Aborted).\nThe limit is 8192 MiB" in process.communicate()[1]
    assert (process.returncode, list(folder.iterdir())) == (1, [])


def test_an_ignored_hangup_stays_ignored(stalled_export):
    process, _ = stalled_export("folded", "env", "--ignore-signal=HUP")
    process.send_signal(signal.SIGHUP)
    process.send_signal(signal.SIGTERM)
    assert process.wait() == -signal.SIGTERM


@pytest.mark.parametrize("exists", [False, True])
def test_a_signal_ends_an_import_and_removes_what_it_added(tmp_path, spawn, exists):
    directory = tmp_path / "state"
    if exists:
        directory.mkdir()
        (directory / "notes").touch()
    before = set(tmp_path.rglob("*"))
    command = BIN / "perfmapctl", "--state-dir", directory, "import", "-"
    process = spawn(*WITH_SIGNALS, *command, stdin=subprocess.PIPE)
    process.stdin.write(PIPED_HEADER)
    process.stdin.flush()
    wait_until((directory / "segments/00000001").exists)
    process.terminate()
    assert process.wait() == -signal.SIGTERM
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("module", ["perfmapd.interrupts", "argparse", "perfmapd.query.context"])
def test_ctrl_c_while_modules_load_is_silent(state, module):
    program = f"""
import os, sys
class Interrupter:
    def find_spec(name, *_):
        if name == "{module}":
            os.kill(os.getpid(), {signal.SIGINT})
sys.meta_path.insert(0, Interrupter)
from perfmapd.cli.ask import main
main()
"""
    done = run(*WITH_SIGNALS, sys.executable, "-c", program, "--state-dir", state, "report")
    assert (done.returncode, done.stderr) == (130, "")


def test_a_signal_to_top_gives_the_terminal_back(state):
    with Terminal(BIN / "perfmapctl", "--state-dir", state, "top") as top:
        top.expect("the recording has ended")
        top.process.terminate()
        assert top.finish() == -signal.SIGTERM
        assert b"\x1b[?1049l" in top.shown


@pytest.mark.parametrize(
    ("query", "megabytes"),
    [
        ("report", (21, 24, 27, 33, 45)),
        ("export --format html -o o", (60, 90, 115)),
        ("export --format parquet -o o", (150, 200, 240)),
    ],
)
def test_a_memory_limit_gives_an_answer_or_its_cure(state, tmp_path, query, megabytes):
    refusals = 0
    for limit in megabytes:
        command = BIN / "perfmapctl", "--state-dir", state, *query.split()
        done = run("prlimit", f"--as={limit << 20}", "--core=0", *command, cwd=tmp_path)
        if done.returncode:
            assert_refused(done, 1, "memory", "`ulimit -v`")
            refusals += 1
        assert "Traceback" not in done.stderr
        assert not list(tmp_path.rglob("*.draft"))
    assert refusals


@pytest.mark.parametrize("query", ["ps", "--help", "maps 99999", "nonsense"])
def test_a_roomy_limit_changes_no_output_or_status(state, query):
    command = BIN / "perfmapctl", "--state-dir", state, *query.split()
    free, limited = run(*command), run(*ROOMY_LIMIT, *command)
    assert vars(limited) | {"args": None} == vars(free) | {"args": None}
