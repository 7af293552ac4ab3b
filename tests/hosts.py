"""A recording with something of everything, as a host's would have."""

import os
import shutil
import subprocess
import sys
import time

from harness import NO_PROBE, PROGRAMS, Run, inside, output, own_cgroup, patched, plugin, run
from viewing import CONTAINER

SEGMENTS_OF_A_SECOND = patched("replace('recorder.indexer.SEGMENT_NS', 1_000_000_000)")


def record_host(folder, build):
    """Records two units in turn, with a crash. After a gap, a second run loses samples."""
    shutil.copy(PROGRAMS / "python/shop.py", folder)
    (folder / "web.py").write_text("import shop\nfor _ in range(4): shop.checkout()")
    split, inlined = build("split.c", "-g"), build("inlined.c", "-g")
    crasher, puppet, greet = build("crasher.c"), build("puppet.c"), plugin(build, "greet")
    with own_cgroup(f"perfmapd-viewed-{os.getpid()}") as cgroup:
        (web := cgroup / "web.service").mkdir()
        (batch := cgroup / f"docker-{CONTAINER}.scope").mkdir()
        how = "--cgroup", cgroup, "--event", "cpu-clock", "--freq", 999
        first = Run(folder, (*how, "--off-cpu"), prefix=SEGMENTS_OF_A_SECOND).begun()
        try:
            output(*inside(batch, split, 0.5))
            output(*inside(batch, inlined))
            output(*inside(web, sys.executable, "-S", "web.py"), cwd=folder)
            output(*inside(web, sys.executable, "-S", PROGRAMS / "jit/odd_names.py"), cwd=folder)
            output(*inside(web, puppet), input=f"plugin 200 0 0 0 {greet} greet\nburn 50\n")
            run(*inside(web, crasher, "unmapped"), stdin=subprocess.DEVNULL)
            output(*inside(web, "sleep", 0.3))
        finally:
            first.stop()
        first_run_ns = time.monotonic_ns()
        time.sleep(0.3)
        small = "--ring-size", "16K", "--call-graph", "fp", "--freq", 9999, *NO_PROBE
        recorder = Run(folder, (*how, *small)).begun()
        try:
            recorder.pause()
            output(*inside(batch, puppet), input="burn 200\n")
        finally:
            recorder.resume()
            recorder.stop()
    recorder.samples, recorder.first_run_ns = recorder.ask("samples"), first_run_ns
    recorder.totals = {row["symbol"]: row["total"] for row in recorder.ask("report")}
    return recorder
