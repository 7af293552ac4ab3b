"""The examples of docs/leaks.md give the frames that it shows."""

import re
import subprocess
import sys
from urllib.request import urlopen

from harness import BIN, PROGRAMS, ROOT, now, output, plugin, require_root

MANUAL = (ROOT / "docs/leaks.md").read_text()


def frames_in(text, *files):
    """Gives the functions of these files, and any lines, in the order of the text's stacks."""
    frames = re.findall(r"^    (\S+)  (\S+?)(:\d+)?$", text, re.MULTILINE)
    return [(name, line) for name, path, line in frames if path.endswith(files)]


def test_the_service_that_leaks_arrays(record, spawn):
    require_root()
    script = PROGRAMS / "python/thumbnails.py"
    service = spawn(sys.executable, script, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    url = f"http://127.0.0.1:{int(service.stdout.readline())}/cat.png"
    run, since = record("--pid", service.pid).begun(), now()
    for number in range(50):
        urlopen(f"{url}?t={number}").close()
    question = "leaks", service.pid, "--since", since, "--frames", "python"
    first = run.ask(*question)[0]
    assert first["bytes"] > 25 << 22
    text = output(BIN / "perfmapctl", *run.where(), *question).split("\n\n")[1]
    assert frames_in(text, script.name) == frames_in(MANUAL, script.name)[:3]


def test_the_host_that_calls_an_unloaded_plugin(record, build):
    require_root()
    host = build("host.c", "-O0")
    run = record("--", host, plugin(build, "greet")).wait(139)
    assert frames_in(run.log, "host") == frames_in(MANUAL, "host") != []
