"""Half a million JIT functions, and the share of real runtimes' code that is named, beside perf.

Usage, as root: bench/jit.py [RUNS [intake|runtimes]]
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from footprint import LIKE_PERF

from perfmapd import Client

BIN = Path(sys.executable).parent
PROGRAMS = Path(__file__).resolve().parent.parent / "tests/programs"
FUNCTIONS = 500_000
FEW_FUNCTIONS = 10_000  # perf makes a file of each function in a jitdump
RUNTIMES = "node-map node-dump java-exit java-jcmd python postgres wasmtime-dump wasmtime-map"
RECORD = [BIN / "perfmapd", "--state-dir", "state", "--socket", "socket", *LIKE_PERF, "--freq"]
PERF = ["perf", "--buildid-dir", "cache"]
PERF_RECORD = [*PERF, "record", "-o", "perf.data", "-k", "mono", "-e", "cpu-clock", "-g", "-F"]


def output(*command: object) -> str:
    words = list(map(str, command))
    return subprocess.run(
        words, capture_output=True, text=True, errors="replace", check=True
    ).stdout


@contextmanager
def scratch() -> Iterator[None]:
    before = set(Path("/tmp").glob("perf-*.map"))
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        os.chdir(folder)
        yield
        os.chdir("/")
    for path in set(Path("/tmp").glob("perf-*.map")) - before:
        if not psutil.pid_exists(int(re.sub(r"\D", "", path.name))):
            path.unlink()


def peak_megabytes(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def our_intake(flood: list[object]) -> dict[str, float]:
    """From the writer's first function until the last has its name in an answer."""
    recorder = subprocess.Popen(
        list(map(str, [*RECORD, 999, "--", *flood])),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    assert recorder.stdout
    pid, began_ns, last = map(int, recorder.stdout.readline().split())
    with Client("socket") as client:
        while client.status()["jit_functions"] < int(str(flood[-1])):
            time.sleep(0.05)
        assert client.resolve(pid, [last])[0]["symbol"]
        seconds = (time.monotonic_ns() - began_ns) / 1e9
        assert any("function_" in (row["symbol"] or "") for row in client.report())
        lost, memory = client.status()["lost"], peak_megabytes(recorder.pid)
    recorder.communicate()
    stored = sum(path.stat().st_size for path in Path("state/listings").iterdir()) / 2**20
    return {"seconds": seconds, "MB": memory, "lost": lost, "MB stored": stored}


def perfs_script() -> list[str]:
    data = "perf.data"
    if any(Path().rglob("jit-*.dump")):
        output(*PERF, "inject", "--jit", "-i", data, "-o", data := "jit.data")
    return [*PERF, "script", "-i", data, "-G", "-F", "pid,ip,sym,dso"]


def perfs_intake(flood: list[object]) -> dict[str, float]:
    """It reads nothing while it records, so this is the time that it needs afterwards."""
    words = list(map(str, [*PERF_RECORD, 999, "--", *flood]))
    subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    began = time.monotonic()
    script = subprocess.Popen(perfs_script(), stdout=subprocess.DEVNULL)
    _, _, usage = os.wait4(script.pid, 0)
    return {"seconds": time.monotonic() - began, "MB": usage.ru_maxrss / 1024}


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.4g} ({min(values):.4g} to {max(values):.4g})"


def intake(runs: int) -> None:
    with tempfile.TemporaryDirectory() as build:
        output("cc", "-O1", PROGRAMS / "flood.c", "-o", program := Path(build, "flood"))
        for kind, count in (("map", FUNCTIONS), ("dump", FUNCTIONS), ("dump", FEW_FUNCTIONS)):
            ours, perfs = [], []
            for _ in range(runs):
                with scratch():
                    ours.append(our_intake([program, kind, count]))
                if kind == "map" or count == FEW_FUNCTIONS:
                    with scratch():
                        perfs.append(perfs_intake([program, kind, count]))
            for key in ours[0]:
                line = f"{kind} of {count}, {key}: {spread([run[key] for run in ours])}"
                if perfs and key in perfs[0]:
                    one, other = (statistics.median(r[key] for r in t) for t in (ours, perfs))
                    line += f"; perf {spread([run[key] for run in perfs])}; ratio {one / other:.2g}"
                print(line, flush=True)


Leaf = tuple[int, bool]  # a sample in generated code: its pid, and whether it has a name


def our_leaves(play: list[object]) -> Iterator[Leaf]:
    output(*RECORD, 2999, *play)
    for line in output(
        BIN / "perfmapctl", "--state-dir", "state", "samples", "--json"
    ).splitlines():
        if (sample := json.loads(line))["path"] == "":
            yield sample["pid"], sample["symbol"] is not None


def perfs_leaves(play: list[object]) -> Iterator[Leaf]:
    output(*PERF_RECORD, 2999, *play)
    for line in output(*perfs_script()).splitlines():
        found = re.match(r"\s*(\d+) +(\w+) (.*) \((.*)\)$", line)
        # It takes node's builtins from the jitdump too, and they lie in node's own file.
        is_jit = found and re.search(r"/perf-\d+\.map|jitted-|//anon|^\[unknown\]", found[4])
        if found and is_jit and not found[3].startswith(("Builtin:", "BytecodeHandler:")):
            yield int(found[1]), found[3] != "[unknown]"


def runtimes(runs: int) -> None:
    script = PROGRAMS / "runtimes/run"
    for case in RUNTIMES.split():
        shown = []
        for tool in (our_leaves, perfs_leaves):
            named = total = 0
            for _ in range(runs):
                with scratch(), suppress(ValueError):
                    output(script, "prepare", case)
                    counts = Counter(tool(["--", script, "play", case]))
                    # Of the process that has the most: jcmd is a JVM too, and writes no map.
                    pid, _ = max(counts, key=counts.__getitem__)
                    named += counts[pid, True]
                    total += counts[pid, True] + counts[pid, False]
            shown.append(f"{named / max(total, 1):.2%} of {total}")
        print(f"{case}: perfmapd {shown[0]}, perf {shown[1]}", flush=True)


if __name__ == "__main__":
    for part in (intake, runtimes):
        if sys.argv[2:] in ([], [part.__name__]):
            part(int(sys.argv[1]) if sys.argv[1:] else 3)
