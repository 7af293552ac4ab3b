"""JIT code: how soon a run has a named profile, how much can be taken in, and what is named."""

import re
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from costs import cost, disk_mb, output, peak_mb, words
from loads import TEST_PROGRAMS, built, scratch
from perfmapd import Client
from recorders import FP, PERF_RECORD, PERF_REPORT, PERFMAPCTL, PERFMAPD, rows
from table import Figures, compare

FUNCTIONS = 500_000
FEW_FUNCTIONS = 10_000  # perf makes a file of each function in a jitdump
RUNTIMES = "node-map node-dump java-exit java-plain python postgres wasmtime-dump wasmtime-map"
RUN = TEST_PROGRAMS / "runtimes/run"
RECORD = (PERFMAPD, "--state-dir", "state", "--socket", "socket", *FP, "--freq")
PERF = ("perf", "--buildid-dir", "cache")
PERFS_RECORD = (*PERF_RECORD, "-o", "perf.data", "-e", "cpu-clock", "-g", "-F")
INJECT = (*PERF, "inject", "--jit", "-i", "perf.data", "-o", "jit.data")

Command = tuple[object, ...]
Leaf = tuple[int, bool]  # a sample in generated code: its pid, and whether it has a name


@contextmanager
def _stage() -> Iterator[None]:
    """Enters a folder for one recording, and afterwards deletes its processes' perf maps."""
    with scratch():
        yield
        if Path("state").exists():
            pids = {str(process["pid"]) for process in rows("state", "ps")}
        else:
            pids = set(output(*PERF, "script", "-i", "perf.data", "-G", "-F", "pid").split())
    for pid in pids:
        Path(f"/tmp/perf-{pid}.map").unlink(missing_ok=True)


def _run_to_its_end(record: Command, case: str) -> tuple[float, float]:
    """Gives the seconds from the launch, and from the program's end, until the recorder ends."""
    output(RUN, "prepare", case)
    seconds = cost(*record, 999, "--", "sh", "-c", f"{RUN} play {case}; date +%s.%N >end").seconds
    return seconds, time.time() - float(Path("end").read_text())


def _profile(is_ours: bool, case: str) -> Figures:
    with _stage():
        whole, ending = _run_to_its_end(RECORD if is_ours else PERFS_RECORD, case)
        if is_ours:
            asking = cost(PERFMAPCTL, "--state-dir", "state", "report").seconds
        else:
            asking = cost(*INJECT).seconds + cost(*PERF, *PERF_REPORT[1:], "-i", "jit.data").seconds
    return {
        "from the recording to a report, s": asking,
        # perfmapd prints one as it ends.
        "from the program's end to a named profile, s": ending + asking * (not is_ours),
        "from the launch, s": whole + asking * (not is_ours),
    }


def to_a_profile(runs: int) -> None:
    for case in ("node-dump", "postgres"):
        rivals = {name: partial(_profile, name != "perf", case) for name in ("perfmapd", "perf")}
        compare(f"A named profile of {case}", runs, rivals)


def _our_intake(flood: Command) -> Figures:
    """Times perfmapd from the writer's first function until an answer names the last."""
    pipe, command = subprocess.PIPE, words(*RECORD, 999, "--", *flood)
    with _stage():
        recorder = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)
        assert recorder.stdout
        pid, began_ns, last = map(int, recorder.stdout.readline().split())
        with Client("socket") as client:
            while client.status()["jit_functions"] < int(str(flood[-1])):
                time.sleep(0.05)
            assert client.resolve(pid, [last])[0]["symbol"]
            seconds = (time.monotonic_ns() - began_ns) / 1e9
            assert any("function_" in (row["symbol"] or "") for row in client.report())
            lost, memory = client.status()["lost"], peak_mb(recorder.pid)
        recorder.communicate()
        size = disk_mb("state/listings")
    return {"time, s": seconds, "peak memory, MB": memory, "lost": lost, "disk, MB": size}


def _perfs_script() -> Command:
    has_dump = any(Path().rglob("jit-*.dump"))
    if has_dump:
        output(*INJECT)
    data = "jit.data" if has_dump else "perf.data"
    return *PERF, "script", "-i", data, "-G", "-F", "pid,ip,sym,dso"


def _perfs_intake(flood: Command) -> Figures:
    """Times what perf does after the recording, since it reads no names while it records."""
    with _stage():
        cost(*PERFS_RECORD, 999, "--", *flood)
        began = time.monotonic()
        memory = cost(*_perfs_script()).peak_mb
        return {"time, s": time.monotonic() - began, "peak memory, MB": memory}


def intake(runs: int) -> None:
    for kind, count in (("map", FUNCTIONS), ("dump", FUNCTIONS), ("dump", FEW_FUNCTIONS)):
        flood = built("flood"), kind, count
        rivals = {"perfmapd": partial(_our_intake, flood)}
        if kind == "map" or count == FEW_FUNCTIONS:
            rivals["perf"] = partial(_perfs_intake, flood)
        compare(f"{count:,} functions in a {kind}", runs, rivals)


def _our_leaves(play: Command) -> Iterator[Leaf]:
    output(*RECORD, 2999, *play)
    for sample in rows("state", "samples"):
        if sample["path"] == "" or sample["stack"][0]["kind"] == "java":
            yield sample["pid"], sample["symbol"] is not None


def _perfs_leaves(play: Command) -> Iterator[Leaf]:
    output(*PERFS_RECORD, 2999, *play)
    for line in output(*_perfs_script()).splitlines():
        found = re.match(r"\s*(\d+) +(\w+) (.*) \((.*)\)$", line)
        # It takes node's builtins from the jitdump too, and they lie in node's own file.
        is_jit = found and re.search(r"/perf-\d+\.map|jitted-|//anon|^\[unknown\]", found[4])
        if found and is_jit and not found[3].startswith(("Builtin:", "BytecodeHandler:")):
            yield int(found[1]), found[3] != "[unknown]"


def _named(case: str, leaves: Callable[[Command], Iterator[Leaf]]) -> Figures:
    with _stage():
        output(RUN, "prepare", case)
        if not (counts := Counter(leaves(("--", RUN, "play", case)))):
            return {"samples in JIT code": 0}
    # Of the process that has the most.
    pid, _ = max(counts, key=counts.__getitem__)
    whole = counts[pid, True] + counts[pid, False]
    return {"samples in JIT code": whole, "named, %": 100 * counts[pid, True] / whole}


def names(runs: int) -> None:
    tools = {"perfmapd": _our_leaves, "perf": _perfs_leaves}
    for case in RUNTIMES.split():
        compare(case, runs, {name: partial(_named, case, tool) for name, tool in tools.items()})
