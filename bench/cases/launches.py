"""Many short processes, under the service's default settings."""

import time
from functools import partial
from pathlib import Path

from costs import cost, cpu_seconds_so_far, disk_mb, peak_mb
from loads import ROOT, in_own_pid_namespace, load, scratch
from recorders import (
    PERF_REPORT,
    PERFMAPCTL,
    Perfmapd,
    Recorder,
    Tool,
    bare,
    of_everyone,
    perf,
    perfmapd,
)
from table import Figures, compare

LAUNCHES = 20_000
# perf's events go to each new process, which is sampled only if it lasts for a period.
TOOLS = {"bare": bare, "perfmapd": of_everyone(perfmapd()), "perf": perf("-g", "-F", 99)}
MAKEFILE = f"""
SOURCES = $(wildcard {ROOT}/native/*/*.c)
VPATH = $(sort $(dir $(SOURCES)))
CFLAGS = -O2 -g -D_GNU_SOURCE -I{ROOT}/native
all: $(patsubst %.c,%.o,$(notdir $(SOURCES)))
"""


def _build(count: int, tool: Tool) -> Figures:
    with load() as its, tool(its.pid) as recorder:
        its.do("build", 1)  # in the first, every binary is new to a recorder
        time.sleep(1)
        before, own_before = recorder.cpu_seconds(), cpu_seconds_so_far(its.pid)
        figures = {"s a build": its.do("build", count) / 1e6}
        time.sleep(1)
        spent, own = recorder.cpu_seconds() - before, cpu_seconds_so_far(its.pid) - own_before
        if recorder.pid:
            figures["the recorder's CPU, % of the build's"] = 100 * spent / own
            figures["peak memory, MB"] = peak_mb(recorder.pid)
    return figures | ({"lost": recorder.counts()["lost"]} if recorder.pid else {})


def build(runs: int, scale: int = 1) -> None:
    if in_own_pid_namespace("build", runs, scale):
        Path("Makefile").write_text(MAKEFILE)
        tools = TOOLS | {"perf at 4,000 Hz": perf("-g")}  # its default
        rivals = {name: partial(_build, scale, tool) for name, tool in tools.items()}
        compare(f"{scale} builds of native/ on every core", runs, rivals)


def _questions(recorder: Recorder) -> dict[str, tuple[object, ...]]:
    if not isinstance(recorder, Perfmapd):
        return {
            "report": (*PERF_REPORT, "-i", recorder.path),
            "parquet": ("perf", "script", "--show-mmap-events", "-i", recorder.path),
        }
    ask = PERFMAPCTL, "--state-dir", recorder.path
    return {
        "report": (*ask, "report"),
        "parquet": (*ask, "export", "--format", "parquet", "-o", "tables"),
        "shared": (*ask, "shared"),
    }


def _launch(count: int, tool: Tool) -> Figures:
    with scratch(), load() as its:
        with tool(its.pid) as recorder:
            its.do("launch", 1000)
            time.sleep(1)
            before, own_before = recorder.cpu_seconds(), cpu_seconds_so_far(its.pid)
            its.do("launch", count)
            time.sleep(1)
            spent, own = recorder.cpu_seconds() - before, cpu_seconds_so_far(its.pid) - own_before
            figures = {"a launch's own CPU, µs": 1e6 * own / count}
            if not recorder.pid:
                return figures
            figures["the recorder's CPU for each, µs"] = 1e6 * spent / count
            figures["peak memory, MB"] = peak_mb(recorder.pid)
        stored = recorder.path / "segments" if isinstance(recorder, Perfmapd) else recorder.path
        figures["bytes for each"] = 1e6 * disk_mb(stored) / (count + 1000)
        figures["lost"] = recorder.counts()["lost"]
        for name, command in _questions(recorder).items():
            _, figures[f"{name}: CPU, s"], figures[f"{name}: memory, MB"] = cost(*command)
    return figures


def launch(runs: int, scale: int = 1) -> None:
    if in_own_pid_namespace("launch", runs, scale):
        tools = TOOLS | {"perf": perf("-g", "-d", "-F", 99)}  # with -d it hears of data mappings
        rivals = {name: partial(_launch, scale * LAUNCHES, tool) for name, tool in tools.items()}
        compare(f"{scale * LAUNCHES:,} launches of /bin/true", runs, rivals)
