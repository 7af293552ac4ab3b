"""Measures how soon recording begins, how much memory it holds, and how near perf its shares are.

Usage, as root: .venv/bin/python bench/footprint.py [RUNS]
"""

import json
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

BIN = Path(sys.executable).parent
SPLIT = Path(__file__).resolve().parent.parent / "tests/programs/split.c"
FUNCTIONS = ("sixty", "thirty", "ten")
RATE = "999"
SECONDS = 5
LIKE_PERF = ("--call-graph", "fp")  # as its -g


def output(*command: object) -> str:
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=True
    ).stdout


def megabytes(pid: int) -> float:
    """Resident, in the process and all its children."""
    process = psutil.Process(pid)
    return sum(each.memory_info().rss for each in [process, *process.children(True)]) / 1e6


def wait_for(path: Path, since: float) -> float:
    while not path.exists():
        time.sleep(0.002)
    return time.monotonic() - since


def attach_perfmapd(folder: Path, pid: int) -> dict[str, float]:
    socket, launched = folder / "socket", time.monotonic()
    places = ["--state-dir", str(folder / "state"), "--socket", str(socket)]
    command = [str(BIN / "perfmapd"), *places, *LIKE_PERF, "--freq", RATE, "--pid", str(pid)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as recorder:
        figures = {"start (s)": wait_for(socket, launched)}
        time.sleep(SECONDS)
        figures["memory (MB)"] = megabytes(recorder.pid)
        output(BIN / "perfmapctl", "--socket", socket, "report")
        figures["memory after a live report (MB)"] = megabytes(recorder.pid)
        recorder.terminate()
    return figures


def attach_perf(folder: Path, pid: int) -> dict[str, float]:
    """perf acknowledges a ping once it is recording."""
    command = ["perf", "record", "-N", "-g", "-F", RATE, "-p", str(pid), "--control", "fd:0,1"]
    launched, pipe = time.monotonic(), subprocess.PIPE
    with subprocess.Popen(command, cwd=folder, stdin=pipe, stdout=pipe, stderr=pipe) as perf:
        assert perf.stdin
        assert perf.stdout
        perf.stdin.write(b"ping\n")
        perf.stdin.flush()
        perf.stdout.readline()
        figures = {"start (s)": time.monotonic() - launched}
        time.sleep(SECONDS)
        figures["memory (MB)"] = megabytes(perf.pid)
        perf.terminate()
    return figures


def shares_by_perfmapd(folder: Path, split: Path) -> dict[str, float]:
    state = ["--state-dir", folder / "shares"]
    output(BIN / "perfmapd", *state, "--socket", folder / "s", "--freq", RATE, "--", split, 2)
    rows = map(json.loads, output(BIN / "perfmapctl", *state, "report", "--json").splitlines())
    return {f"{r['symbol']} (%)": 100 * r["self_share"] for r in rows if r["symbol"] in FUNCTIONS}


def shares_by_perf(folder: Path, split: Path) -> dict[str, float]:
    output("perf", "record", "-N", "-F", RATE, "-o", folder / "shares.data", "--", split, 2)
    text = output("perf", "report", "-i", folder / "shares.data", "--stdio", "--sort", "symbol")
    found = re.findall(r"([\d.]+)%\s+\[\.\] (\w+)", text)
    return {f"{name} (%)": float(share) for share, name in found if name in FUNCTIONS}


def one_run() -> tuple[dict[str, float], dict[str, float]]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        output("cc", "-O1", "-fno-omit-frame-pointer", SPLIT, "-o", split := folder / "split")
        with subprocess.Popen([split, "600"]) as target:
            try:
                ours, perfs = attach_perfmapd(folder, target.pid), attach_perf(folder, target.pid)
            finally:
                target.kill()
        return ours | shares_by_perfmapd(folder, split), perfs | shares_by_perf(folder, split)


def spell(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def main() -> None:
    if not shutil.which("perf"):
        sys.exit("The peer is missing. Install it: apt install linux-perf")
    runs = [one_run() for _ in range(int(sys.argv[1]) if sys.argv[1:] else 5)]
    print(f"{'median (range)':34}{'perfmapd':26}{'perf':26}ratio")
    for figure in runs[0][0]:
        ours = [run[0][figure] for run in runs]
        line = f"{figure:34}{spell(ours):26}"
        if perfs := [run[1][figure] for run in runs if figure in run[1]]:
            line += f"{spell(perfs):26}{statistics.median(ours) / statistics.median(perfs):.2f}"
        print(line)


if __name__ == "__main__":
    main()
