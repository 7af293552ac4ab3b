"""What reading Python's frames costs the program and the reader, beside py-spy."""

import os
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from cases.calm import SECONDS, SETTLE_SECONDS, TURN_SECONDS, TURNS
from loads import ROOT, Load, running
from recorders import PERFMAPD, Recorder, Tool, bare, perfmapd
from table import Figures, compare

RATE = 99


@contextmanager
def _py_spy(pid: int, flags: tuple[str, ...] = ()) -> Iterator[Recorder]:
    options = "--pid", pid, "--rate", RATE, "--format", "raw", "--output", f"py-spy-{pid}"
    with running(PERFMAPD.with_name("py-spy"), "record", *options, *flags) as process:
        yield Recorder(process.pid)


_READERS: dict[str, Tool] = {
    "perfmapd": perfmapd("--freq", RATE),
    "py-spy": _py_spy,
    "py-spy --native": partial(_py_spy, flags=("--native",)),
}


@contextmanager
def _deep() -> Iterator[Load]:
    with running("/usr/bin/python3", ROOT / "bench/programs/deep.py") as process:
        os.sched_setaffinity(process.pid, {max(os.sched_getaffinity(0))})
        (its := Load(process)).do(0.01)
        yield its


def _in_turns(tool: Tool) -> Figures:
    """Two like programs take short turns, and only one is read. Then they change places."""
    ratios = []
    with _deep() as one, _deep() as other:
        for read, alone in (one, other), (other, one):
            with tool(read.pid):
                read.do(SETTLE_SECONDS)
                turns = [(read.do(TURN_SECONDS), alone.do(TURN_SECONDS)) for _ in range(TURNS)]
            ratios.append(statistics.median(slowed / free for slowed, free in turns))
    return {"slower, %": 100 * (statistics.geometric_mean(ratios) - 1)}


def _share_of_a_core(tool: Tool) -> Figures:
    with _deep() as its, tool(its.pid) as recorder:
        its.order(9999)
        time.sleep(SETTLE_SECONDS)
        before = recorder.cpu_seconds()
        time.sleep(SECONDS)
        spent = recorder.cpu_seconds() - before
    return {"the reader's share of a core, %": 100 * spent / SECONDS}


def python(runs: int) -> None:
    tools = {"bare": bare, **_READERS}
    title = f"Python, 50 frames deep, at {RATE} Hz"
    compare(title, runs, {name: partial(_in_turns, tool) for name, tool in tools.items()})
    rivals = {name: partial(_share_of_a_core, tool) for name, tool in _READERS.items()}
    compare("The same, one at a time", runs, rivals)
