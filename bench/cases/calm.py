"""What a recorder costs a program that maps nothing and starts nothing."""

import os
import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial

from loads import Load, load
from recorders import USUAL, Tool
from table import Figures, compare, show

SETTLE_SECONDS = 3  # the start's copying of binaries is over by then
TURNS, TURN_SECONDS = 100, 0.05
SECONDS = 10

Program = Callable[[], AbstractContextManager[Load]]


def _in_turns() -> dict[str, Figures]:
    """Times arithmetic under each rival.

    A difference of 1% is far below the machine's wandering, so the rivals take short turns.
    """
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


def in_pairs(program: Program, tool: Tool) -> Figures:
    """Measures how much a tool slows a program.

    Two like programs take short turns, and only one is read. Then they change places.
    """
    ratios = []
    with program() as one, program() as other:
        for read, alone in (one, other), (other, one):
            with tool(read.pid):
                read.do(SETTLE_SECONDS)
                turns = [(read.do(TURN_SECONDS), alone.do(TURN_SECONDS)) for _ in range(TURNS)]
            ratios.append(statistics.median(slowed / free for slowed, free in turns))
    return {"slower, %": 100 * (statistics.geometric_mean(ratios) - 1)}


def share_of_a_core(program: Program, tool: Tool, order: tuple[object, ...] = (9999,)) -> Figures:
    with program() as its, tool(its.pid) as recorder:
        its.order(*order)
        time.sleep(SETTLE_SECONDS)
        before = recorder.cpu_seconds()
        time.sleep(SECONDS)
        spent = recorder.cpu_seconds() - before
    return {"the recorder's share of a core, %": 100 * spent / SECONDS}


def _shares(title: str, runs: int, is_busy: bool) -> None:
    tools = {name: tool for name, tool in USUAL.items() if name != "bare"}
    order = "spin", 9999 if is_busy else 0.001
    compare(title, runs, {n: partial(share_of_a_core, load, t, order) for n, t in tools.items()})


def busy(runs: int) -> None:
    results = [_in_turns() for _ in range(runs)]
    show("CPU-bound work at 99 Hz", {name: [run[name] for run in results] for name in USUAL})
    _shares("The same, one at a time", runs, is_busy=True)


def idle(runs: int) -> None:
    _shares("Nothing happening", runs, is_busy=False)


def _calls(tool: Tool) -> Figures:
    """Times getppid under one tool.

    A probe may tax every process, so rivals cannot share a run. Arithmetic is the yardstick.
    """
    with load() as its, tool(its.pid):
        time.sleep(1)
        turns = [(its.do("getppid", 0.02), its.do("spin", 0.02)) for _ in range(50)]
    call, step = map(statistics.mean, zip(*turns, strict=True))
    return {"ns a call": 1000 * call, "steps of arithmetic a call": call / step}


def getppid(runs: int) -> None:
    compare("A getppid loop", runs, {name: partial(_calls, tool) for name, tool in USUAL.items()})
