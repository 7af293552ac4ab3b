"""Runs commands, and counts what they cost with every process that they start."""

import ctypes
import os
import resource
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_SET_CHILD_SUBREAPER = 36
_LIBC = ctypes.CDLL(None)


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float  # of its largest process


def words(*command: object) -> list[str]:
    return list(map(str, command))


def output(*command: object) -> str:
    done = subprocess.run(words(*command), capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise SystemExit(f"This failed: {' '.join(done.args)}\n{done.stderr}")
    return done.stdout


def _reaped_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def cost(*command: object) -> Cost:
    """Runs a command and measures it.

    Helpers that outlive it become our children, and are counted too.
    """
    _LIBC.prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    others, before = set(psutil.Process().children()), _reaped_seconds()
    began, nowhere = time.monotonic(), subprocess.DEVNULL
    # A child's peak is at least that of whoever forked it, so a small program must do that.
    timed = words("/usr/bin/time", "--format=%M", "--output=peak", *command)
    if subprocess.call(timed, stdin=nowhere, stdout=nowhere, stderr=nowhere):
        raise SystemExit(f"This failed: {' '.join(words(*command))}")
    seconds = time.monotonic() - began
    for orphan in set(psutil.Process().children()) - others:
        orphan.wait()
    return Cost(seconds, _reaped_seconds() - before, int(Path("peak").read_text()) * 1024 / 1e6)


def _family(pid: int) -> list[psutil.Process]:
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def cpu_seconds_so_far(pid: int) -> float:
    """Adds up the CPU time of a running process and its descendants, living or not."""
    seconds, clock = 0.0, ctypes.c_int()
    for process in _family(pid):
        with suppress(psutil.NoSuchProcess, OSError):
            if not _LIBC.clock_getcpuclockid(process.pid, ctypes.byref(clock)):
                seconds += time.clock_gettime(clock.value) + sum(process.cpu_times()[2:4])
    return seconds


def resident_mb(pid: int) -> float:
    """Adds up the memory of a process and its descendants. A shared page counts twice."""
    size = 0
    for process in _family(pid):
        with suppress(psutil.NoSuchProcess):
            size += process.memory_info().rss
    return size / 1e6


def peak_mb(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def disk_mb(*paths: str | os.PathLike[str]) -> float:
    return int(output("du", "--bytes", "--total", "--summarize", *paths).split()[-2]) / 1e6
