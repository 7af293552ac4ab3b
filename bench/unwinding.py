"""Measures the CPU time and the disk that unwound stacks cost, from recording to a report.

Usage, as root: .venv/bin/python bench/unwinding.py [RUNS [SECONDS]]
"""

import ctypes
import json
import os
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
from footprint import BIN, output, spell

FRAMES = Path(__file__).resolve().parent.parent / "tests/programs/frames.c"
SET_CHILD_SUBREAPER = 36
RATE = 4000  # perf's default
PYTHON = """
import json, re, zlib
def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
while True:
    rows = json.loads(json.dumps([{"a": i, "b": [str(i)] * 5} for i in range(2000)]))
    text = re.sub(r"\\d+", lambda m: m[0][::-1], repr(sorted(rows, key=lambda r: -r["a"])))
    fib(20), zlib.compress(text.encode())
"""

Figures = dict[str, float]


def cpu_seconds(*command: object) -> float:
    """With all its helpers: those that outlive it become our children."""
    ctypes.CDLL(None).prctl(SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    others, before = psutil.Process().children(), resource.getrusage(resource.RUSAGE_CHILDREN)
    output(*command)
    for orphan in set(psutil.Process().children()) - set(others):
        orphan.wait()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def megabytes(path: Path) -> float:
    return int(output("du", "--summarize", "--block-size=1", path).split()[0]) / 1e6


def by_perfmapd(folder: Path, pid: int, seconds: int) -> Figures:
    state = "--state-dir", folder / "state"
    how = "--call-graph", "dwarf", "--freq", RATE, "--duration", f"{seconds}s", "--pid", pid
    recording = cpu_seconds(BIN / "perfmapd", *state, "--socket", folder / "socket", *how)
    reporting = cpu_seconds(BIN / "perfmapctl", *state, "report")
    status = json.loads(output(BIN / "perfmapctl", *state, "status", "--json"))
    return {
        "CPU (s)": recording + reporting,
        "of which recording": recording,
        "disk (MB)": megabytes(folder / "state"),
        "of which binaries": megabytes(folder / "state/binaries"),
        "samples (thousands)": status["samples"] / 1000,
        "complete (%)": 100 * status["complete_stacks"] / status["samples"],
        "lost": status["lost"],
    }


def by_perf(folder: Path, pid: int, seconds: int) -> Figures:
    """Its report is spared inlined functions and the printing of trees, as ours is."""
    data, how = folder / "perf.data", ("--call-graph", "dwarf", "-F", RATE, "-p", pid)
    recording = cpu_seconds("perf", "record", "-N", *how, "-o", data, "--", "sleep", seconds)
    reporting = cpu_seconds("perf", "report", "-i", data, "--stdio", "--no-inline", "-g", "none")
    times = output("perf", "script", "-i", data, "-F", "time")
    return {
        "CPU (s)": recording + reporting,
        "of which recording": recording,
        "disk (MB)": megabytes(data),
        "samples (thousands)": times.count(":") / 1000,
    }


def measure(tool: Callable[[Path, int, int], Figures], command: list[str], seconds: int) -> Figures:
    with (
        tempfile.TemporaryDirectory() as name,
        subprocess.Popen(command, start_new_session=True) as target,
    ):
        try:
            time.sleep(0.2)
            children = Path(f"/proc/{target.pid}/task/{target.pid}/children").read_text().split()
            return tool(Path(name), int(children[0]) if children else target.pid, seconds)
        finally:
            os.killpg(target.pid, signal.SIGKILL)


def compare(title: str, command: list[str], runs: int, seconds: int) -> None:
    pairs = [[measure(t, command, seconds) for t in (by_perfmapd, by_perf)] for _ in range(runs)]
    print(f"{title:24}{'perfmapd':30}{'perf':34}ratio")
    for figure in pairs[0][0]:
        ours = [pair[0][figure] for pair in pairs]
        line = f"{figure:24}{spell(ours):30}"
        if perfs := [pair[1][figure] for pair in pairs if figure in pair[1]]:
            line += f"{spell(perfs):34}{statistics.median(ours) / statistics.median(perfs):.4f}"
        print(line, flush=True)


def main() -> None:
    runs, seconds = [*map(int, sys.argv[1:3]), *[3, 60][len(sys.argv) - 1 :]]
    with tempfile.TemporaryDirectory() as name:
        output("cc", "-O2", "-fomit-frame-pointer", FRAMES, "-o", frames := f"{name}/frames")
        compare("through qsort", [frames, "qsort", "9999"], runs, seconds)
    compare("python3", ["/usr/bin/python3", "-c", PYTHON], runs, seconds)


if __name__ == "__main__":
    main()
