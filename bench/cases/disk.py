"""What a sample with its stack takes on disk."""

import time
from functools import partial

from costs import disk_mb
from loads import LEVELS, built, running, scratch
from recorders import FP, Tool, perf, perfmapd
from table import Figures, compare

SECONDS, RATE = 10, 10_000
TOOLS = {"perfmapd": perfmapd(*FP, "--freq", RATE), "perf -z": perf("-g", "-z", "-F", RATE)}


def _one_run(levels: int, tool: Tool) -> Figures:
    """Measures the bytes for each sample. Both tools also copy binaries, which are left out."""
    with scratch():
        with running(built("tree"), 9999, 2, levels) as tree, tool(tree.pid) as recorder:
            time.sleep(SECONDS)
        size = disk_mb(recorder.path / "segments" if recorder.path.is_dir() else recorder.path)
        return {"bytes a sample": 1e6 * size / recorder.counts()["samples"]}


def disk(runs: int) -> None:
    for levels in LEVELS:
        title = f"Two threads for {SECONDS} s at {RATE} Hz, in {8**levels:,} stacks of 19 frames"
        compare(title, runs, {name: partial(_one_run, levels, t) for name, t in TOOLS.items()})
