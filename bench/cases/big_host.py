"""Thousands of processes that are there before the recorder, and do nothing."""

import os
import shutil
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from costs import disk_mb, output, peak_mb
from loads import in_own_pid_namespace, load
from recorders import Perfmapd, Tool, of_everyone, perf, perfmapd
from table import Figures, compare

IDLERS, LIBRARIES = 3000, 31  # which makes about 180 mappings each, as curl has
WORKERS, MAPPINGS = 320, 5000
SEGMENTS_A_DAY, ROOM_MB = 96, 10 * 1024**3 * 7 / 8 / 1e6
SHORT_SEGMENTS = "--max-size", "10G", "--max-age"  # a segment lasts a quarter of that
MOST_FOR_PERF = 10_000  # pids, since one argument must name them all


def _build_idler() -> None:
    Path("library.c").write_text("int d = 1; const int k = 2; int f(void) { return d + k; }")
    Path("idler.c").write_text("#include <unistd.h>\nint main(void) { return pause(); }")
    output("cc", "-shared", "-fPIC", "library.c", "-o", "library.so")
    libraries = [shutil.copy("library.so", f"{os.getcwd()}/lib{n}.so") for n in range(LIBRARIES)]
    output("cc", "idler.c", "-Wl,--no-as-needed", *libraries, "-o", "idler")


def _meet(tool: Tool, pid: int) -> Figures:
    with tool(pid) as recorder:
        figures = {"start, s": recorder.start_seconds}
        if isinstance(recorder, Perfmapd):
            while not (recorder.path / "segments/00000003").exists():
                time.sleep(0.5)
            size = figures["a segment, MB"] = disk_mb(recorder.path / "segments/00000002")
            figures["days in 10 GiB"] = ROOM_MB / size / SEGMENTS_A_DAY
        return figures | {"peak memory, MB": peak_mb(recorder.pid)}


def _compare(title: str, runs: int, scale: int, *order: object) -> None:
    with load() as its:
        its.do(*order)
        time.sleep(2 * scale)
        pids = [child.pid for child in psutil.Process(its.pid).children()]
        tools = {"perfmapd": of_everyone(perfmapd(*SHORT_SEGMENTS, f"{80 * scale}s"))}
        if len(pids) <= MOST_FOR_PERF:  # it reads every map too, but only to copy it to its file
            tools["perf"] = perf("-g", "-d", "-F", 99, pids=pids)
        compare(title, runs, {name: partial(_meet, tool, its.pid) for name, tool in tools.items()})
    with suppress(ChildProcessError):  # as pid 1, we inherit them
        while os.wait():
            continue


def big_host(runs: int, scale: int = 1) -> None:
    if in_own_pid_namespace("big-host", runs, scale):
        _build_idler()
        idlers, workers = scale * IDLERS, scale * WORKERS
        _compare(f"{idlers:,} idle processes of 180 mappings", runs, scale, "idle", idlers)
        title = f"{workers:,} workers of {MAPPINGS:,} mappings"
        _compare(title, runs, scale, "prefork", workers, MAPPINGS)
