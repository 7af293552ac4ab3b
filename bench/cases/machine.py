"""The whole-machine mode with its default settings, inside a pid namespace of its own."""

import os
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from loads import ROOT, in_own_pid_namespace, running
from recorders import EVERYONE, Perfmapd, Tool, perf, perfmapd, rows
from table import Figures, compare

SETTLE_SECONDS = 40  # by then perfmapd has the binaries, and the rules for their hot code
SECONDS = 20
PYTHON = "def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)\nwhile True: fib(20)"
# Programs of the distribution, which has built them without frame pointers.
STEADY = (
    ("/usr/bin/python3", "-c", PYTHON),
    ("sh", "-c", "exec xz -9 </dev/urandom >/dev/null"),
    ("perl", "-e", "while (1) { @sorted = sort map { rand } 1 .. 9999 }"),
)
ALLOCATING = (
    "import json, re\nwhile True: re.sub('1', '', json.dumps(sorted(map(str, range(9999)))))"
)
LAUNCHING = (
    f"while :; do cc -O2 -c {ROOT}/tests/programs/chaos.c; sort /etc/services; ls -lR /etc; done"
)


def _complete_share(state: Path) -> Figures:
    ends = [row["truncation"] for row in rows(state, "samples") if row["truncated"] is not None]
    fitting = [end for end in ends if end not in ("too_deep", "not_copied")]
    return {
        "stacks": len(ends),
        "that fit the copy, %": 100 * len(fitting) / len(ends),
        "complete among those, %": 100 * fitting.count(None) / len(fitting),
    }


def _watch(commands: list[tuple[str, ...]], tool: Tool) -> Figures:
    with ExitStack() as stack:
        for command in commands:
            stack.enter_context(running(*command))
        recorder = stack.enter_context(tool(EVERYONE))
        time.sleep(SETTLE_SECONDS if isinstance(recorder, Perfmapd) else 1)
        before = recorder.cpu_seconds()
        time.sleep(SECONDS)
        share = 100 * (recorder.cpu_seconds() - before) / SECONDS
    busy_cpus = min(len(commands), len(os.sched_getaffinity(0)))
    figures = {
        "share of a core" + " for each busy CPU" * bool(busy_cpus) + ", %": share / (busy_cpus or 1)
    }
    if commands and isinstance(recorder, Perfmapd):
        figures |= _complete_share(recorder.path)
    return figures


def machine(runs: int) -> None:
    if not in_own_pid_namespace("machine", runs):
        return
    tools = {"perfmapd": perfmapd(), "perf": perf("--call-graph", "dwarf", "-F", 99)}
    loads: dict[str, list[tuple[str, ...]]] = {
        "An idle machine": [],
        "python3 alone": [STEADY[0]],
        "python3, xz and perl": list(STEADY),
        "A python3 that grows and shrinks its heap": [("/usr/bin/python3", "-c", ALLOCATING)],
        "A shell that launches cc, sort and ls": [("sh", "-c", f"{LAUNCHING} >/dev/null")],
    }
    for title, commands in loads.items():
        compare(title, runs, {name: partial(_watch, commands, t) for name, t in tools.items()})
