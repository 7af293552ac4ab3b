"""Measures what a recorder costs a process that it does not record. It asserts nothing.

Each turn measures the bystander alone, and then beside each recorder of an idle process.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

from harness import NO_PROBE, Run, inside, output, wait_until
from vm.guest import PROGRAMS, with_hooks

KINDS = "faults", "mmaps", "writes", "syscalls"
CGROUP = Path("/sys/fs/cgroup/idle")
SECONDS, SETTLING_SECONDS = 0.75, 2


def rates():
    command = "taskset", "--cpu-list", 1, PROGRAMS / "bystander", SECONDS, *KINDS
    return [float(rate) for rate in output(*command).split()]


@contextmanager
def perfmapd(*arguments, hooks=""):
    run = Run(Path(tempfile.mkdtemp()), arguments, env=with_hooks(hooks)).begun()
    time.sleep(SETTLING_SECONDS)
    yield
    run.kill()


@contextmanager
def perf(pid):
    data = Path(tempfile.mkdtemp(), "perf.data")
    command = "perf", "record", "--quiet", "--data", "--pid", str(pid), "--output", data
    with subprocess.Popen(command) as process:
        wait_until(data.exists)
        time.sleep(SETTLING_SECONDS)
        yield
        process.kill()


def main(turns, *more_hooks):
    CGROUP.mkdir()
    idle = subprocess.Popen(list(map(str, inside(CGROUP, "sleep", "inf"))))
    recorders = {
        "perfmapd --cgroup": lambda: perfmapd("--cgroup", CGROUP),
        "perfmapd --pid": lambda: perfmapd("--pid", idle.pid),
        "with no probe": lambda: perfmapd("--pid", idle.pid, *NO_PROBE),
        "perf record --pid": lambda: perf(idle.pid),
    }
    for hooks in more_hooks:
        recorders[f"--cgroup, {hooks}"] = lambda h=hooks: perfmapd("--cgroup", CGROUP, hooks=h)
    ratios = defaultdict(list)
    for _ in range(int(turns)):
        for name, recorder in recorders.items():
            time.sleep(1)  # the kernel takes hooks off lazily
            bare = rates()
            with recorder():
                ratios[name].append([a / b for a, b in zip(rates(), bare, strict=True)])
    print(f"{'rate, as a share of bare':26}", *(f"{kind:22}" for kind in KINDS))
    for name, rows in ratios.items():
        cells = (
            f"{statistics.median(column):.2f} ({min(column):.2f} to {max(column):.2f})"
            for column in zip(*rows, strict=True)
        )
        print(f"{name:26}", *(f"{cell:22}" for cell in cells))


if __name__ == "__main__":
    main(*sys.argv[1:])
