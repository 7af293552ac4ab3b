"""Allocators that change their maps as fast as they can, under the service's default settings."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from costs import cpu_seconds_so_far, disk_mb, peak_mb
from loads import in_own_pid_namespace, load, scratch
from perfmapd import Client
from recorders import Perfmapd, Recorder, Tool, bare, of_everyone, perf, perfmapd, rows
from table import Figures, compare

SECONDS = 6
CORES = len(os.sched_getaffinity(0))
AS_ANOTHER_USER = "setpriv", "--reuid=5001", "--regid=5001", "--clear-groups"

ToolFor = Callable[[list[int]], Tool]  # given the pids of the loads


def _perf(pids: list[int]) -> Tool:
    return perf("-g", "-d", "-F", 99, pids=pids)  # it hears of no mremap or munmap


def _worst_lag(recorder: Recorder, seconds: float) -> Figures:
    end, lags = time.monotonic() + seconds, []
    while time.monotonic() < end:
        time.sleep(0.25)
        if isinstance(recorder, Perfmapd):
            with Client(recorder.socket) as client:
                lags.append((client.status()["lag_ns"] or 0) / 1e9)
    return {"worst lag, s": max(lags)} if lags else {}


def _loops(count: int, seconds: int, tool_for: ToolFor) -> Figures:
    """Stops the recorder while the loops are still running."""
    with scratch(), ExitStack() as stack:
        loops = [stack.enter_context(load()) for _ in range(count)]
        with tool_for([loop.pid for loop in loops])(loops[0].pid) as recorder:
            time.sleep(1)
            before = recorder.cpu_seconds()
            for loop in loops:
                loop.order("realloc", seconds + 1)
            figures = _worst_lag(recorder, seconds)
            own = sum(cpu_seconds_so_far(loop.pid) for loop in loops)
            if recorder.pid:
                spent = recorder.cpu_seconds() - before
                figures["the recorder's CPU for each second of theirs, s"] = spent / own
                figures["peak memory, MB"] = peak_mb(recorder.pid)
        figures["a realloc, µs"] = loops[0].answer()
        return figures | ({"stopping, s": recorder.stop_seconds} if recorder.pid else {})


def realloc(runs: int, scale: int = 1) -> None:
    if in_own_pid_namespace("realloc", runs, scale):
        ours = of_everyone(perfmapd())
        tools: dict[str, ToolFor] = {
            "bare": lambda _: bare,
            "perfmapd": lambda _: ours,
            "perf": _perf,
        }
        for count in (1, 2 * CORES):
            rivals = {name: partial(_loops, count, scale * SECONDS, t) for name, t in tools.items()}
            compare(f"{count} realloc loops for {scale * SECONDS} s", runs, rivals)


def _crowd_out(seconds: int, tool_for: ToolFor) -> Figures:
    with scratch(), load() as quiet, load(*AS_ANOTHER_USER) as one, load(*AS_ANOTHER_USER) as other:
        with tool_for([quiet.pid, one.pid, other.pid])(quiet.pid) as recorder:
            quiet.do("spin", 1)
            moment = f"mono:{time.monotonic_ns()}"
            if is_ours := isinstance(recorder, Perfmapd):
                time.sleep(2)
                samples = rows(recorder.path, "samples", "--pid", quiet.pid)
            one.order("storm", seconds)
            other.order("realloc", seconds)
            one.answer()
            other.answer()
        figures = {"disk, MB": disk_mb(recorder.path)}
        if is_ours:
            kept = rows(recorder.path, "samples", "--pid", quiet.pid)
            figures["of the quiet one's samples kept, %"] = 100 * len(kept) / len(samples)
            maps = rows(recorder.path, "maps", quiet.pid, "--at", moment)
            figures["its map is still exact"] = all(row["exact"] for row in maps)
    return figures


def fair_share(runs: int, scale: int = 1) -> None:
    if in_own_pid_namespace("fair-share", runs, scale):
        ours = of_everyone(perfmapd("--max-size", "96M"))
        tools: dict[str, ToolFor] = {"perfmapd": lambda _: ours, "perf": _perf}
        seconds = 4 * scale * SECONDS
        rivals = {name: partial(_crowd_out, seconds, tool) for name, tool in tools.items()}
        compare(f"Another user's storm and realloc loop for {seconds} s, in 96M", runs, rivals)
