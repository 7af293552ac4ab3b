"""Thousands of processes that are there before the recorder, and do nothing."""

import os
import shutil
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from costs import disk_mb, output, peak_mb
from loads import in_own_pid_namespace, load
from recorders import EVERYONE, Perfmapd, Tool, perf, perfmapd
from table import Figures, compare

IDLERS, LIBRARIES = 3000, 31  # which makes about 180 mappings each, as curl has
WORKERS, MAPPINGS = 320, 5000
SEGMENTS_A_DAY, ROOM_MB = 96, 10 * 1024**3 * 7 / 8 / 1e6
SHORT_SEGMENTS = "--max-size", "10G", "--max-age"  # a segment lasts a quarter of that
PERF = perf("-g", "-d", "-F", 99)


def _build_idler() -> None:
    Path("library.c").write_text("int d = 1; const int k = 2; int f(void) { return d + k; }")
    Path("idler.c").write_text("#include <unistd.h>\nint main(void) { return pause(); }")
    output("cc", "-shared", "-fPIC", "library.c", "-o", "library.so")
    libraries = [shutil.copy("library.so", f"{os.getcwd()}/lib{n}.so") for n in range(LIBRARIES)]
    output("cc", "idler.c", "-Wl,--no-as-needed", *libraries, "-o", "idler")


def _meet(tool: Tool) -> Figures:
    with tool(EVERYONE) as recorder:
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
        # perf reads every map at the start too, but only to copy it to its file.
        tools = {"perfmapd": perfmapd(*SHORT_SEGMENTS, f"{80 * scale}s"), "perf": PERF}
        compare(title, runs, {name: partial(_meet, tool) for name, tool in tools.items()})
    with suppress(ChildProcessError):  # as pid 1, we inherit them
        while os.wait():
            continue


def big_host(runs: int, scale: int = 1) -> None:
    if in_own_pid_namespace("big-host" + "-10x" * (scale > 1), runs):
        _build_idler()
        idlers, workers = scale * IDLERS, scale * WORKERS
        _compare(f"{idlers:,} idle processes of 180 mappings", runs, scale, "idle", idlers)
        title = f"{workers:,} workers of {MAPPINGS:,} mappings"
        _compare(title, runs, scale, "prefork", workers, MAPPINGS)
