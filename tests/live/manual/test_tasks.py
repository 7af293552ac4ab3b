"""Runs the commands of docs/tasks, and holds their output to what each page shows."""

import re
import shutil
import subprocess
import sys
from datetime import datetime
from urllib.request import urlopen

import pytest

from backends import Backend
from harness import (
    BIN,
    PIPES,
    PROGRAMS,
    ROOT,
    inside,
    output,
    plugin,
    prepare_runtime,
    require_program,
    require_root,
)
from makers import symbols
from viewing import CONTAINER

_NUMBER = re.compile(r"(?<![\w.])(?:0x[0-9a-f]+|\d[\d.:,]*(?:[KMG]| ?(?:[mµ]?s|ms)\b)?)")
_TIME, _PID = r"\d\d:\d\d:\d\d", r"(?<=leaks )\d+"


def _plain(line):
    return " ".join(_NUMBER.sub("0", line).split())


def assert_shows(shown, printed):
    """Each line that is shown must come, in order. Numbers may differ, and `…` is any text."""
    rest = map(_plain, printed.splitlines())
    for line in filter(str.strip, shown.splitlines()):
        pattern = ".*".join(re.escape(part.strip()) for part in _plain(line).split("…"))
        is_there = pattern == ".*" or any(re.fullmatch(pattern, other) for other in rest)
        assert is_there, f"{line!r} is not in:\n{printed}"


@pytest.fixture
def follow(tmp_path):
    """Runs a page's commands on a recording, with what matches some patterns replaced."""
    require_root()

    def follow(page, recorder, replacements=()):
        where = " ".join(map(str, recorder.where()))
        alias = f'perfmapctl() {{ {BIN}/perfmapctl {where} "$@"; }}; exec 2>&1; '
        text = (ROOT / "docs/tasks" / page).read_text()
        blocks = "".join(re.findall(r"```console\n(.*?)```", text, re.DOTALL))
        steps = re.split(r"(?m)^\$ ", blocks)[1:]
        assert steps
        for command, _, shown in (step.partition("\n") for step in steps):
            for pattern, value in replacements:
                command = re.sub(pattern, str(value), command)
            printed = output("sh", "-c", alias + command, cwd=tmp_path)
            assert_shows(shown, printed)

    return follow


def test_a_line_that_was_not_printed_is_noticed():
    assert_shows("SELF NAME\n…\n 9.5% …/a.py", "SELF   NAME\n10% b\n100.0%  /srv/a.py")
    for shown in ("SELF FUNCTION", "1% b\nSELF NAME"):
        with pytest.raises(AssertionError):
            assert_shows(shown, "SELF NAME\n10% b")


@pytest.fixture
def shop(tmp_path):
    """Gives the command for a shop that takes Python statements on its stdin."""
    shutil.copy(PROGRAMS / "python/shop.py", tmp_path)
    (tmp_path / "web.py").write_text("import shop, sys\nfor line in sys.stdin: exec(line)")
    return "/usr/bin/python3", "-uS", "web.py"


def test_the_page_on_a_slow_program_shows_real_output(
    follow, record, cgroup, spawn, build, shop, tmp_path
):
    for unit in ("shop.service", "backup.service"):
        (cgroup / unit).mkdir()
    recorder = record("--cgroup", cgroup).begun()
    web = spawn(*inside(cgroup / "shop.service", *shop), cwd=tmp_path, **PIPES)
    print("[shop.add_up() for _ in range(40)]; print()", file=web.stdin, flush=True)
    web.stdout.readline()
    since = f"{datetime.now():%T.%f}"
    backup = spawn(*inside(cgroup / "backup.service", build("split.c"), 0.2))
    web.communicate("[shop.checkout() for _ in range(20)]")
    backup.wait()
    follow("slow.md", recorder.stop(), [(_TIME, since)])


def test_the_page_on_waits_shows_real_output(follow, record, public):
    script = PROGRAMS / "runtimes/run"
    (folder := public / "row-lock").mkdir()
    folder.chmod(0o777)
    prepare_runtime("row-lock", folder)
    options = {"cwd": folder, "stdout": subprocess.DEVNULL}
    recorder = record("--off-cpu", "--", script, "play", "row-lock", **options).wait()
    waits = recorder.ask("waits", "--under", "XactLockTableWait", "-n", 4)
    holder = int((folder / "holder").read_text())
    wait = next(row for row in waits if row["waker"]["pid"] == holder)  # others queue behind it
    assert wait["duration_ns"] == pytest.approx(0.8e9, rel=0.2)
    assert "standard_ExecutorRun" in symbols(wait["stack"])
    assert {"ProcLockWakeup", "CommitTransactionCommand"} <= set(symbols(wait["waker"]["stack"]))
    follow("waits.md", recorder, [("-n 1", "-n 4")])


def test_the_page_on_growing_memory_shows_real_output(follow, record, spawn):
    script = PROGRAMS / "python/thumbnails.py"
    service = spawn(sys.executable, script, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    url = f"http://127.0.0.1:{int(service.stdout.readline())}/cat.png"
    recorder = record("--pid", service.pid).begun()
    for number in range(50):
        urlopen(f"{url}?t={number}").close()
    rows = recorder.ask("leaks", service.pid, "--frames", "python")
    assert sum(row["bytes"] for row in rows if "decode" in symbols(row["stack"] or [])) > 25 << 22
    follow("grows.md", recorder, [(_PID, service.pid)])


def test_the_page_on_crashes_shows_real_output(follow, record, build):
    recorder = record("--", build("host.c", "-O0"), plugin(build, "greet")).wait(139)
    assert "reload_config" in recorder.log
    follow("crashed.md", recorder)


def test_the_page_on_missing_names_shows_real_output(follow, record, build, tmp_path):
    require_program("node")
    (tmp_path / "build").mkdir()
    split = build("split.c", "-g")
    output("objcopy", "--only-keep-debug", split, "build/app.debug", cwd=tmp_path)
    strip = "objcopy", "--strip-all", "--add-gnu-debuglink=build/app.debug"
    output(*strip, split, "app", cwd=tmp_path)
    script = f"./app 0.5; node {PROGRAMS}/runtimes/hot.js"
    recorder = record("--", "sh", "-c", script, cwd=tmp_path, stdout=subprocess.DEVNULL).wait()
    follow("no-name.md", recorder)


def test_the_page_on_containers_shows_real_output(follow, record, cgroup, shop, tmp_path):
    pod = "kubepods.slice/kubepods-pod0f8c2f7e_1b2a_4c3d_9e8f_123456789abc.slice"
    (scope := cgroup / pod / f"cri-containerd-{CONTAINER}.scope").mkdir(parents=True)
    recorder = record("--cgroup", cgroup).begun()
    contained = inside(scope, "unshare", "--mount", "--pid", "--fork", "--mount-proc", *shop)
    output(*contained, input="[shop.checkout() for _ in range(15)]", cwd=tmp_path)
    follow("containers.md", recorder.stop())


def test_the_page_on_fleets_shows_real_output(follow, host):
    with Backend() as backend:
        follow("fleet.md", host, [(r"http://\S+", backend.url)])
        assert backend.by_leaf()["sixty"]
