"""Python under each kind of target, for each kind of user, and beside py-spy."""

import os
import re
import socket
import subprocess
import sys
import threading
from collections import Counter
from contextlib import suppress
from urllib.request import urlopen

import pytest

from cpython import SCENES, SYSTEM, assert_whole, cpython, let_play, scenes
from harness import (
    BIN,
    NO_PROBE,
    NOBODY,
    PIPES,
    PROGRAMS,
    as_user,
    ask_directory,
    avoidable_losses,
    in_own_pid_namespace,
    inside,
    now,
    output,
    perfmapctl,
    require,
    require_root,
    rows_of,
)


@pytest.fixture(autouse=True)
def _root():
    require_root()


@pytest.mark.parametrize("target", ["--pid", "--cgroup"])
def test_a_running_python_is_read_from_the_first_sample(record, spawn, cgroup, target):
    command = scenes(cpython("3.12"), 0.3, "without_gil", "children")
    process = spawn(*inside(cgroup, *command), **PIPES)
    assert process.stdout.readline() == "{}\n"
    run = record(target, process.pid if target == "--pid" else cgroup, "--freq", 999).begun()
    truths = rows_of(process.communicate("\n")[0])
    assert_whole(run.stop().ask("samples", "--lines"), truths)
    assert avoidable_losses(run.status()) == 0
    assert run.status()["lost_python_stacks"]["met_late"] == 0


def test_a_python_that_is_known_is_read_at_once_with_no_help_from_the_recorder(
    record, spawn, cgroup
):
    python = cpython("3.10")
    run = record("--cgroup", cgroup, "--freq", 999, "--ring-size", "32M").begun()
    let_play(spawn(*inside(cgroup, *scenes(python, 0)), **PIPES), run)
    run.pause()
    command = inside(cgroup, python, SCENES, 0.05, "generator")
    truths = [truth for _ in range(3) for truth in rows_of(output(*command))]
    run.resume()
    assert_whole(run.stop().ask("samples", "--lines"), truths)


def test_the_whole_machine_has_a_python_in_a_container(tmp_path):
    script = f"""
        mkdir lower upper work root; cp {SYSTEM} lower/python
        perfmapd --state-dir state --socket socket --freq 999 2>log &
        until [ -e socket ]; do kill -0 $!; sleep 0.1; done
        (sleep 1; perfmapctl --socket socket report >/dev/null; echo) |
            unshare --mount --pid --fork --mount-proc sh -ec '
                mount -t overlay none -o lowerdir=lower,upperdir=upper,workdir=work root
                chmod 700 root/python
                PYTHONHOME=/usr root/python {SCENES} 0.3 wait generator'
        kill $! && wait $!
    """
    _, *truths = rows_of(in_own_pid_namespace(script, tmp_path))
    samples = ask_directory(tmp_path / "state", "samples", "--lines", "--comm", "python")
    assert_whole(samples, [truth | {"tid": samples[-1]["tid"]} for truth in truths])


def test_a_user_sees_their_own_frames_and_cannot_forge_a_way_to_anothers(
    record, spawn, cgroup, build, wheel_bin, open_folder
):
    flags = "--cgroup", cgroup, "--freq", 999, "--call-graph", "fp"
    run = record(*flags, folder=open_folder).begun()
    let_play(spawn(*inside(cgroup, *scenes(SYSTEM, 0.1, "generator")), **PIPES), run)
    own = "def mine():\n  for _ in range(5_000_000): pass\nmine()"
    for command in (SYSTEM, "-c", own), [build("forger.c")]:
        output(*inside(cgroup, *as_user(NOBODY, *command)), cwd="/")
    asking = as_user(NOBODY, wheel_bin / "perfmapctl", "--socket", run.socket)
    for question in ("samples", "report"):
        answer = output(*asking, question, "--json", cwd="/")
        assert ('"mine"' in answer, '"spin"' in answer) == (True, True)
        assert "scenes.py" not in answer
    forged = run.ask("samples", "--comm", "forger")
    assert "python" not in {frame["kind"] for sample in forged for frame in sample["stack"]}


@pytest.mark.parametrize(
    ("prefix", "flags", "cure"),
    [
        (as_user(NOBODY), (), "root, or CAP_BPF and CAP_PERFMON. Record with sudo"),
        ((), NO_PROBE, "without --unmap-source procfs"),
        ((), ("--call-graph", "none"), "Record without it"),
    ],
)
def test_the_report_says_what_would_give_python_frames(
    record, wheel_bin, open_folder, prefix, flags, cure
):
    open_folder.chmod(0o777)
    command = "--", SYSTEM, "-c", "for _ in range(5_000_000): pass"
    options = {"prefix": (*prefix, wheel_bin / "perfmapd"), "folder": open_folder, "cwd": "/"}
    run = record(*flags, *command, **options).wait()
    assert cure in run.log
    assert cure in perfmapctl(*run.where(), "report", "--frames", "python").stderr
    assert cure in run.status()["python_problem"]


def test_a_report_with_no_python_says_nothing_of_it(record, build):
    assert "Python" not in record(*NO_PROBE, "--", build("split.c"), 0.1).wait().log


@pytest.mark.parametrize("target", ["command", "cgroup"])
def test_samples_that_the_kernel_drops_for_the_program_are_counted(record, build, cgroup, target):
    command = build("map_calls.c"), 1
    if target == "command":
        run = record("--event", "cpu-clock", "--", *command, **PIPES)
        seconds = float(run.process.communicate()[0])
    else:
        run = record("--event", "cpu-clock", "--freq", 999, "--cgroup", cgroup).begun()
        seconds = float(output(*inside(cgroup, *command)))
        run.stop()
    status = run.wait().status()
    assert status["lost_by_cause"]["dropped"] > 50
    assert status["samples"] + status["lost_samples"] == pytest.approx(999 * seconds, rel=0.1)


@pytest.mark.slow
def test_the_shares_of_a_running_gunicorn_agree_with_py_spy(record, spawn, tmp_path):
    require(subprocess.call(["chrt", "--fifo", "2", "true"]) == 0, "needs real-time priority")
    shop = PROGRAMS / "python/shop.py"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, fd = f"http://127.0.0.1:{listener.getsockname()[1]}/", listener.fileno()
        command = "gunicorn", "--chdir", shop.parent, "--bind", f"fd://{fd}", "shop:application"
        settings = os.environ | {"HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}
        # py-spy's shares are skewed when it or its target waits for a CPU, so let neither wait.
        python = "chrt", "--fifo", 1, sys.executable
        master = spawn(*python, "-m", *command, pass_fds=[fd], env=settings)
    is_over = threading.Event()

    def ask_again_and_again():
        while not is_over.is_set():
            with suppress(OSError):
                urlopen(url).read()

    urlopen(url).read()
    clients = [threading.Thread(target=ask_again_and_again) for _ in range(2)]
    try:
        for client in clients:
            client.start()
        # At the default rate, chance alone would move a share by 1.3 points.
        run, since = record("--freq", 997, "--pid", master.pid).begun(), now()
        (worker,) = (row["pid"] for row in run.ask("ps") if row["pid"] != master.pid)
        flags = "--pid", worker, "--rate", 499, "--duration", 12, "--format", "raw"
        output("chrt", "--fifo", 2, BIN / "py-spy", "record", *flags, "-o", tmp_path / "peer")
        question = "report", "--pid", worker, "--frames", "python", "--since", since
        ours, lines = run.ask(*question), run.ask(*question, "--by", "line")
    finally:
        is_over.set()
        for client in clients:
            client.join()
        master.terminate()
        master.wait()

    theirs = Counter()
    for line in (tmp_path / "peer").read_text().splitlines():
        name, count = re.search(r"([^;]*) \([^;]*\) (\d+)$|$", line).groups()
        theirs[name] += int(count or 0)
    shares = {row["symbol"]: row["self_share"] for row in reversed(ours)}
    # py-spy's own share for one function moves by 4 points from run to run.
    for name in ("find_stock", "add_up", "pack", "JSONEncoder.iterencode"):
        assert shares[name] == pytest.approx(theirs[name] / theirs.total(), abs=0.05), name
    assert "# the slow line" in shop.read_text().splitlines()[lines[0]["line"] - 1]
    assert (lines[0]["symbol"], lines[0]["file"]) == ("find_stock", str(shop))
