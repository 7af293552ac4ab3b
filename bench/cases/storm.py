"""mmap and munmap, as fast as one thread can."""

import time
from functools import partial

from costs import cost, disk_mb, peak_mb
from loads import load, scratch
from perfmapd import Client
from recorders import PERFMAPCTL, Perfmapd, Tool, bare, perf, perfmapd
from table import Figures, compare

SECONDS = 10
KINDS = {"storm": "one page", "churn": "random sizes, with 1,000 alive and written to"}
# With -d perf hears of each mmap, though of no munmap.
TOOLS: dict[str, Tool] = {
    "bare": bare,
    "perfmapd": perfmapd("--freq", 99),
    "perf": perf("-g", "-d", "-F", 99),
}


def _catching_up(recorder: Perfmapd) -> Figures:
    began_ns = time.monotonic_ns()
    with Client(recorder.socket) as client:
        while client.status()["tracked_ns"] < began_ns:
            time.sleep(0.02)
    seconds = (time.monotonic_ns() - began_ns) / 1e9
    return {"caught up after, s": seconds, "peak memory, MB": peak_mb(recorder.pid)}


def _one_run(kind: str, seconds: int, tool: Tool) -> Figures:
    with scratch(), load() as its:
        with tool(its.pid) as recorder:
            time.sleep(1)
            before, middle_ns = recorder.cpu_seconds(), time.monotonic_ns() + seconds * 10**9 // 2
            figures = {"ns a pair": 1000 * (step := its.do(kind, seconds))}
            if isinstance(recorder, Perfmapd):
                figures |= _catching_up(recorder)
            spent = recorder.cpu_seconds() - before
        if isinstance(recorder, Perfmapd):
            question = "--state-dir", recorder.path, "maps", its.pid, "--at", f"mono:{middle_ns}"
            figures["maps at its middle, s"] = cost(PERFMAPCTL, *question).seconds
        if recorder.pid:
            figures["the recorder's CPU, s"] = spent
            figures["bytes a pair"] = disk_mb(recorder.path) * step / seconds
            figures["lost"] = recorder.counts()["lost"]
    return figures


def storm(runs: int) -> None:
    for kind, what in KINDS.items():
        rivals = {name: partial(_one_run, kind, SECONDS, tool) for name, tool in TOOLS.items()}
        compare(f"mmap and munmap for {SECONDS} s: {what}", runs, rivals)


def long_storm(runs: int) -> None:
    rivals = {
        f"perfmapd, {seconds} s": partial(_one_run, "storm", seconds, TOOLS["perfmapd"])
        for seconds in (SECONDS, 10 * SECONDS)
    }
    compare("A storm ten times as long", runs, rivals)
