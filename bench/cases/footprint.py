"""How soon recording begins, how much memory it holds, and how near perf its shares are."""

import re
import time
from functools import partial

from costs import output, resident_mb
from loads import built, load, running, scratch
from recorders import (
    FP,
    PERF_RECORD,
    PERFMAPCTL,
    PERFMAPD,
    USUAL,
    Perfmapd,
    Tool,
    perf,
    perfmapd,
    rows,
)
from table import Figures, compare

FUNCTIONS = ("sixty", "thirty", "ten")
RATE, SECONDS, CROWD = 999, 5, 1000


def _attach(tool: Tool) -> Figures:
    with running(built("split"), 9999) as split, tool(split.pid) as recorder:
        time.sleep(SECONDS)
        figures = {"start, s": recorder.start_seconds, "memory, MB": resident_mb(recorder.pid)}
        if isinstance(recorder, Perfmapd):
            output(PERFMAPCTL, "--socket", recorder.socket, "report")
            figures["memory after a live report, MB"] = resident_mb(recorder.pid)
    return figures


def _shares(is_ours: bool) -> Figures:
    split = "--", built("split"), 2
    with scratch():
        if is_ours:
            output(PERFMAPD, "--state-dir", "state", "--socket", "socket", "--freq", RATE, *split)
            shares = {row["symbol"]: 100 * row["self_share"] for row in rows("state", "report")}
        else:
            output(*PERF_RECORD, "-F", RATE, "-o", "perf.data", *split)
            text = output("perf", "report", "-i", "perf.data", "--stdio", "--sort", "symbol")
            shares = {name: float(n) for n, name in re.findall(r"([\d.]+)%\s+\[\.\] (\w+)", text)}
    return {f"{name}, %": shares[name] for name in FUNCTIONS}


def start(runs: int) -> None:
    tools = {"perfmapd": perfmapd(*FP, "--freq", RATE), "perf": perf("-g", "-F", RATE)}
    compare("One busy process", runs, {name: partial(_attach, t) for name, t in tools.items()})
    compare("Its shares", runs, {name: partial(_shares, name == "perfmapd") for name in tools})


def _watch_crowd(is_there_first: bool, tool: Tool) -> Figures:
    with load() as its:
        its.do("crowd", CROWD * is_there_first)
        with tool(its.pid) as recorder:
            its.do("crowd", CROWD * (not is_there_first))
            readings = []
            for _ in range(SECONDS):
                time.sleep(1)
                readings.append(resident_mb(recorder.pid))
    return {"most memory, MB": max(readings), "start, s": recorder.start_seconds}


def crowd(runs: int) -> None:
    for when, is_there_first in (("start while it watches", False), ("are there first", True)):
        # perf does not attach to the children that a process has already.
        names = ("perfmapd", "perfmapd, fp", "perf")[: 3 - is_there_first]
        rivals = {name: partial(_watch_crowd, is_there_first, USUAL[name]) for name in names}
        compare(f"{CROWD} processes that {when}", runs, rivals)
