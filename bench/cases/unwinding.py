"""The CPU time and the disk that unwound stacks cost, from recording to a report."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from costs import cost, disk_mb, output
from loads import built, running, scratch
from recorders import PERF_RECORD, PERFMAPCTL, PERFMAPD, rows
from table import Figures, compare

SECONDS, RATE = 60, 4000  # the rate is perf's default
PYTHON = """
import json, re, zlib
def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
while True:
    rows = json.loads(json.dumps([{"a": i, "b": [str(i)] * 5} for i in range(2000)]))
    text = re.sub(r"\\d+", lambda m: m[0][::-1], repr(sorted(rows, key=lambda r: -r["a"])))
    fib(20), zlib.compress(text.encode())
"""


def _figures(recording: float, reporting: float, path: str, samples: int) -> Figures:
    cpu = {"CPU, s": recording + reporting, "of which recording": recording}
    return cpu | {"samples": samples, "disk, MB": disk_mb(path)}


def _by_perfmapd(pid: int) -> Figures:
    how = "--call-graph", "dwarf", "--freq", RATE, "--duration", f"{SECONDS}s", "--pid", pid
    recording = cost(PERFMAPD, "--state-dir", "state", "--socket", "socket", *how).cpu_seconds
    reporting = cost(PERFMAPCTL, "--state-dir", "state", "report").cpu_seconds
    (status,) = rows("state", "status")
    return _figures(recording, reporting, "state", status["samples"]) | {
        "of which binaries": disk_mb("state/binaries"),
        "complete, %": 100 * status["complete_stacks"] / status["samples"],
        "lost": status["lost"],
    }


def _by_perf(pid: int) -> Figures:
    """Records and reports with perf.

    Its report is spared inlined functions and the printing of trees, as ours is.
    """
    how = "--call-graph", "dwarf", "-F", RATE, "-p", pid, "-o", "perf.data"
    recording = cost(*PERF_RECORD, *how, "--", "sleep", SECONDS).cpu_seconds
    reporting = cost("perf", "report", "-i", "perf.data", "--stdio", "--no-inline", "-g", "none")
    samples = output("perf", "script", "-i", "perf.data", "-F", "time").count(":")
    return _figures(recording, reporting.cpu_seconds, "perf.data", samples)


def _one_run(command: tuple[object, ...], tool: Callable[[int], Figures]) -> Figures:
    with scratch(), running(*command) as target:
        time.sleep(0.2)
        children = Path(f"/proc/{target.pid}/task/{target.pid}/children").read_text().split()
        return tool(int(children[0]) if children else target.pid)


def unwinding(runs: int) -> None:
    commands = {
        "Recursion through qsort": (built("frames", "-O2", "-fomit-frame-pointer"), "qsort", 9999),
        "python3": ("/usr/bin/python3", "-c", PYTHON),
    }
    tools = {"perfmapd": _by_perfmapd, "perf": _by_perf}
    for title, command in commands.items():
        compare(title, runs, {name: partial(_one_run, command, t) for name, t in tools.items()})
