"""What recording waits costs: under pgbench, when idle, and where two threads wake each other."""

import os
import re
import statistics
import sys
import time
from bisect import bisect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from costs import output
from loads import ROOT, TEST_PROGRAMS, Load, built, in_own_pid_namespace, running
from recorders import EVERYONE, Tool, bare, perf, perfmapd
from table import Figures, compare

_NOBODY = "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"
_SETTLE_SECONDS, _SECONDS, _ALTERNATING_SECONDS = 4, 8, 60
_IDLE_SETTLE_SECONDS, _IDLE_SECONDS = 30, 40
_PING_PONG_MS = 3000
_OURS: dict[str, Tool] = {
    "bare": bare,
    "perfmapd": perfmapd("--freq", 99),
    "perfmapd --off-cpu": perfmapd("--freq", 99, "--off-cpu"),
}


@contextmanager
def _postgres() -> Iterator[Path]:
    """Runs a server in the present folder, and gives its pgbench."""
    output(TEST_PROGRAMS / "runtimes/run", "prepare", "pgbench")
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"))
    control = *_NOBODY, programs / "pg_ctl", "--silent", "--wait", "-D", "data"
    output(*control, "-l", "log", "-o", f"-h '' -k {os.getcwd()}", "start")
    try:
        output(*_NOBODY, programs / "pgbench", "-h", os.getcwd(), "-qis", 10, "postgres")
        yield programs / "pgbench"
    finally:
        output(*control, "stop")


def _run(pgbench: Path, seconds: int, *flags: str) -> str:
    load = "-h", os.getcwd(), "-n", "-c", 4, "-j", 2, "-T", seconds, *flags
    return output(*_NOBODY, pgbench, *load, "postgres")


def _under_pgbench(pgbench: Path, flags: tuple[str, ...], tool: Tool) -> Figures:
    with tool(EVERYONE) as recorder:
        _run(pgbench, _SETTLE_SECONDS, *flags)
        before, began = recorder.cpu_seconds(), time.monotonic()
        text = _run(pgbench, _SECONDS, *flags)
        share = (recorder.cpu_seconds() - before) / (time.monotonic() - began)
    return {
        "transactions a second": float(re.findall(r"tps = ([\d.]+)", text)[0]),
        "the recorder's share of a core, %": 100 * share,
    }


def _take_logged_ends() -> list[float]:
    """Gives the times at which pgbench's transactions ended, and deletes its logs."""
    ends: list[float] = []
    for log in Path().glob("pgbench_log.*"):
        lines = map(str.split, log.read_text().splitlines())
        ends += (int(line[4]) + int(line[5]) / 1e6 for line in lines)
        log.unlink()
    return sorted(ends)


def _in_turns(pgbench: Path, flags: tuple[str, ...]) -> Figures:
    """Compares pgbench's rate in alternate turns with and without the hooks for waits.

    The machine's speed wanders by more than the cost, but little from one turn to the next.
    """
    program = sys.executable, ROOT / "bench/programs/alternating.py"
    with perfmapd("--freq", 99, "--off-cpu", program=program)(EVERYONE):
        _run(pgbench, _ALTERNATING_SECONDS, "--log", *flags)
    ends = _take_logged_ends()

    def rate(began: float, ended: float) -> float:
        return (bisect(ends, ended) - bisect(ends, began)) / (ended - began)

    pairs = [list(map(float, line.split())) for line in Path("turns").read_text().splitlines()]
    pairs = [pair for pair in pairs if pair[0] > ends[0] + _SETTLE_SECONDS and pair[3] < ends[-1]]
    rates = [(rate(*pair[:2]), rate(*pair[2:])) for pair in pairs]
    ratio = statistics.median(hooked / unhooked for hooked, unhooked in rates if unhooked)
    return {"slower with waits than without, %": 100 * (1 - ratio)}


def pgbench(runs: int) -> None:
    if not in_own_pid_namespace("pgbench", runs):
        return
    with _postgres() as program:
        for title, flags in (("its usual transaction", ()), ("selects alone", ("-S",))):
            rivals = {n: partial(_under_pgbench, program, flags, t) for n, t in _OURS.items()}
            rivals["perfmapd, in turns"] = partial(_in_turns, program, flags)
            compare(f"pgbench with 4 clients: {title}", runs, rivals)


def idle_waits(runs: int) -> None:
    if not in_own_pid_namespace("idle-waits", runs):
        return
    ticking = "perl", "-e", "sleep 1 while 1"
    commands: list[tuple[str, ...]] = [*[("sleep", "infinity")] * 300, *[ticking] * 20]

    def share(tool: Tool) -> Figures:
        with ExitStack() as stack:
            for command in commands:
                stack.enter_context(running(*command))
            recorder = stack.enter_context(tool(EVERYONE))
            time.sleep(_IDLE_SETTLE_SECONDS)
            before = recorder.cpu_seconds()
            time.sleep(_IDLE_SECONDS)
            return {"share of a core, %": 100 * (recorder.cpu_seconds() - before) / _IDLE_SECONDS}

    rivals = {name: partial(share, tool) for name, tool in _OURS.items() if tool is not bare}
    compare("300 processes that sleep, and 20 that wake each second", runs, rivals)


def _ping_pong(tool: Tool) -> Figures:
    with running("taskset", "-c", 0, built("waiter", "-w"), "ping-pong", _PING_PONG_MS) as process:
        assert process.stdout
        (its := Load(process)).answer()
        with tool(its.pid) as recorder:
            before = recorder.cpu_seconds()
            its.order()
            trip_ns = int(process.stdout.readline().split()[1])
            spent = recorder.cpu_seconds() - before
    return {
        "ns a round trip": trip_ns,
        "the recorder's share of a core, %": 100 * spent / (_PING_PONG_MS / 1000),
    }


def ping_pong(runs: int) -> None:
    tools = _OURS | {"perf": perf("-e", "context-switches", "-c", 1, "-g")}
    tools["perf, at its own rate"] = perf("-e", "context-switches", "-g")
    rivals = {name: partial(_ping_pong, tool) for name, tool in tools.items()}
    compare("Two threads and two pipes, on one core", runs, rivals)
