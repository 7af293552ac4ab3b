"""What a recorder costs a program that maps nothing and starts nothing."""

import os
import statistics
import time
from contextlib import ExitStack
from functools import partial

from loads import load
from recorders import USUAL, Tool
from table import Figures, compare, show

SETTLE_SECONDS = 3  # the start's copying of binaries is over by then
TURNS, TURN_SECONDS = 100, 0.05
SECONDS = 10


def _in_turns() -> dict[str, Figures]:
    """A difference of 1% is far below the machine's wandering, so the rivals take short turns."""
    with ExitStack() as stack:
        loads = {name: stack.enter_context(load()) for name in USUAL}
        for name, its in loads.items():
            os.sched_setaffinity(its.pid, {max(os.sched_getaffinity(0))})
            stack.enter_context(USUAL[name](its.pid))
        time.sleep(SETTLE_SECONDS)
        turns = [
            {n: its.do("spin", TURN_SECONDS) for n, its in loads.items()} for _ in range(TURNS)
        ]
    return {name: {"ns a step": 1000 * statistics.mean(t[name] for t in turns)} for name in loads}


def _share_of_a_core(is_busy: bool, tool: Tool) -> Figures:
    with load() as its, tool(its.pid) as recorder:
        its.order("spin", 9999 * is_busy or 0.001)
        time.sleep(SETTLE_SECONDS)
        before = recorder.cpu_seconds()
        time.sleep(SECONDS)
        return {
            "the recorder's share of a core, %": 100 * (recorder.cpu_seconds() - before) / SECONDS
        }


def _shares(title: str, runs: int, is_busy: bool) -> None:
    tools = {name: tool for name, tool in USUAL.items() if name != "bare"}
    compare(title, runs, {n: partial(_share_of_a_core, is_busy, tool) for n, tool in tools.items()})


def busy(runs: int) -> None:
    results = [_in_turns() for _ in range(runs)]
    show("CPU-bound work at 99 Hz", {name: [run[name] for run in results] for name in USUAL})
    _shares("The same, one at a time", runs, is_busy=True)


def idle(runs: int) -> None:
    _shares("Nothing happening", runs, is_busy=False)


def _calls(tool: Tool) -> Figures:
    """A probe may tax every process, so rivals cannot share a run. Arithmetic is the yardstick."""
    with load() as its, tool(its.pid):
        time.sleep(1)
        turns = [(its.do("getppid", 0.02), its.do("spin", 0.02)) for _ in range(50)]
    call, step = map(statistics.mean, zip(*turns, strict=True))
    return {"ns a call": 1000 * call, "steps of arithmetic a call": call / step}


def getppid(runs: int) -> None:
    compare("A getppid loop", runs, {name: partial(_calls, tool) for name, tool in USUAL.items()})
