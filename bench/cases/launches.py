"""Many short processes."""

import time
from functools import partial
from pathlib import Path

from loads import ROOT, load
from recorders import USUAL, Tool, perf
from table import Figures, compare

SECONDS, RATE = 5, 1000
TOOLS = USUAL | {"perf at 4,000 Hz": perf("-g")}  # its default
MAKEFILE = f"""
SOURCES = $(wildcard {ROOT}/native/*/*.c)
VPATH = $(sort $(dir $(SOURCES)))
CFLAGS = -O2 -g -D_GNU_SOURCE -I{ROOT}/native
all: $(patsubst %.c,%.o,$(notdir $(SOURCES)))
"""


def _one_run(figure: str, order: tuple[object, ...], tool: Tool) -> Figures:
    with load() as its, tool(its.pid) as recorder:
        its.do(*order)  # in the first, every binary is new to a recorder
        time.sleep(1)
        before, began = recorder.cpu_seconds(), time.monotonic()
        figures = {figure: its.do(*order) / 1000}
        seconds = time.monotonic() - began
        time.sleep(1)
        share = 100 * (recorder.cpu_seconds() - before) / seconds
    if recorder.pid:
        figures |= {"the recorder's share of a core, %": share, "lost": recorder.counts()["lost"]}
    return figures


def _compare(title: str, runs: int, figure: str, *order: object) -> None:
    compare(title, runs, {name: partial(_one_run, figure, order, t) for name, t in TOOLS.items()})


def build(runs: int) -> None:
    Path("Makefile").write_text(MAKEFILE)
    _compare("A build of native/ on every core", runs, "ms a build", "build")


def spawn(runs: int) -> None:
    _compare(f"{RATE} processes a second", runs, "ms a process", "spawn", SECONDS, RATE)
