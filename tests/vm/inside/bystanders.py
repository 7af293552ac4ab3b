"""Measures what a recorder costs a process that it does not record. It asserts nothing.

Each turn measures the bystander alone, and then beside each recorder of an idle process.
Usage: bystanders.py TURNS [FORM...], where a form is another one of the probe's to measure.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from perfmapd._bpf import hooks
from perfmapd._bpf.btf import Btf
from perfmapd._bpf.unmaps import spec

from harness import Run, inside, output, wait_until
from vm.guest import PROGRAMS, USUAL_HOOKS, with_hooks

KINDS = "faults", "mmaps", "writes", "syscalls"
CGROUP = Path("/sys/fs/cgroup/idle")
SECONDS, SETTLING_SECONDS = 0.5, 2
RETURN = bytes.fromhex("b700000000000000 9500000000000000")  # r0 = 0; exit


def rates():
    command = "taskset", "--cpu-list", 1, PROGRAMS / "bystander", SECONDS, *KINDS
    return [float(rate) for rate in output(*command).split()]


@contextmanager
def perfmapd(*arguments, form=""):
    run = Run(Path(tempfile.mkdtemp()), arguments, env=with_hooks(form)).begun()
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


@contextmanager
def empty_programs():
    """Attaches an empty program to each of the probe's hooks, which is the least they can cost."""
    btf = Btf(Path("/sys/kernel/btf/vmlinux").read_bytes())
    with ExitStack() as attached:
        for _, kind, place in spec.describe(USUAL_HOOKS, btf)["hooks"]:
            target_id = btf.function_id(place) if kind == "fentry" else 0
            attached.callback(os.close, fd := hooks.load_function(kind, "empty", RETURN, target_id))
            attached.callback(os.close, hooks.attach(kind, fd, place))
        yield


def main(turns, *other_forms):
    CGROUP.mkdir()
    idle = subprocess.Popen(list(map(str, inside(CGROUP, "sleep", "inf"))))
    recorders = {
        "perfmapd --cgroup": lambda: perfmapd("--cgroup", CGROUP),
        "perfmapd --pid": lambda: perfmapd("--pid", idle.pid),
        "the same at 99 Hz": lambda: perfmapd("--pid", idle.pid, "--freq", 99),
        "empty programs": empty_programs,
        "perf record --pid": lambda: perf(idle.pid),
    }
    for form in other_forms:
        recorders[f"--cgroup, {form}"] = partial(perfmapd, "--cgroup", CGROUP, form=form)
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
