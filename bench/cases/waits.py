"""What recording waits costs: PostgreSQL under pgbench, and two threads that wake each other."""

import os
import re
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from costs import output
from loads import TEST_PROGRAMS, Load, built, in_own_pid_namespace, running
from recorders import EVERYONE, Tool, bare, perf, perfmapd
from table import Figures, compare

_NOBODY = "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"
_SETTLE_SECONDS, _TURN_SECONDS, _TURNS = 4, 2, 5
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


def _under_pgbench(pgbench: Path, flags: tuple[str, ...], tool: Tool) -> Figures:
    def rate(seconds: int) -> float:
        load = "-h", os.getcwd(), "-n", "-c", 4, "-j", 2, "-T", seconds, *flags
        text = output(*_NOBODY, pgbench, *load, "postgres")
        return float(re.findall(r"tps = ([\d.]+)", text)[0])

    with tool(EVERYONE) as recorder:
        rate(_SETTLE_SECONDS)
        before, began = recorder.cpu_seconds(), time.monotonic()
        rates = [rate(_TURN_SECONDS) for _ in range(_TURNS)]
        share = (recorder.cpu_seconds() - before) / (time.monotonic() - began)
    return {
        "transactions a second": statistics.median(rates),
        "the recorder's share of a core, %": 100 * share,
    }


def pgbench(runs: int) -> None:
    if not in_own_pid_namespace("pgbench", runs):
        return
    with _postgres() as program:
        for title, flags in (("its usual transaction", ()), ("selects alone", ("-S",))):
            rivals = {n: partial(_under_pgbench, program, flags, t) for n, t in _OURS.items()}
            compare(f"pgbench with 4 clients: {title}", runs, rivals)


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
