"""How much of a recording a kill or a power cut costs. perf has no such figure."""

import fcntl
import os
import random
import signal
import struct
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from costs import output, words
from loads import built, running, scratch
from recorders import PERFMAPD, rows
from table import Figures, show

FUNCTIONS = {"sixty", "thirty", "ten"}
KILLS, POWER_CUTS = 10, 4  # in each run
SHUT_DOWN, WITHOUT_FLUSHING = 0x8004587D, 2  # FS_IOC_SHUTDOWN
DISK, STATE, SOCKET = Path("disk"), Path("disk/state"), Path("socket")


def _record_until(pid: int, seconds: float, crash: Callable[[int], None]) -> int:
    """Records for so long, calls `crash` with the recorder's pid, and returns the time of that."""
    command = words(PERFMAPD, "--state-dir", STATE, "--socket", SOCKET, "--freq", 99, "--pid", pid)
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as recorder:
        while not SOCKET.exists():
            if recorder.poll() is not None:
                raise SystemExit(f"This failed: {' '.join(command)}")
            time.sleep(0.002)
        time.sleep(seconds)
        crashed_ns = time.monotonic_ns()
        crash(recorder.pid)
    return crashed_ns


def _loss(crashed_ns: int) -> Figures:
    named = (row["time_ns"] for row in rows(STATE, "samples") if row["symbol"] in FUNCTIONS)
    return {"from the last named sample to the end, s": (crashed_ns - max(named)) / 1e9}


def _kill(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)


def _cut_power(pid: int) -> None:
    fd = os.open(DISK, os.O_RDONLY)
    fcntl.ioctl(fd, SHUT_DOWN, struct.pack("I", WITHOUT_FLUSHING))
    os.close(fd)
    _kill(pid)


@contextmanager
def _mounted(image: str) -> Iterator[None]:
    DISK.mkdir(exist_ok=True)
    # Left to itself, the file system would write nothing for a minute.
    output("mount", "-o", "loop,commit=60", image, DISK)
    try:
        yield
    finally:
        output("umount", "--lazy", DISK)


def _after_a_kill(pid: int, seconds: float) -> Figures:
    with scratch():
        return _loss(_record_until(pid, seconds, _kill))


def _after_a_power_cut(pid: int, seconds: float) -> Figures:
    with scratch():
        output("mkfs.ext4", "-q", "image", "128M")
        with _mounted("image"):
            crashed_ns = _record_until(pid, seconds, _cut_power)
        output("cp", "--sparse=always", "image", "rebooted")
        with _mounted("rebooted"):
            return _loss(crashed_ns)


def crashes(runs: int) -> None:
    dice = random.Random(1)
    with running(built("split"), 9999) as busy:
        for title, crash, count in (
            ("kills", _after_a_kill, KILLS * runs),
            ("power cuts", _after_a_power_cut, POWER_CUTS * runs),
        ):
            losses = [crash(busy.pid, dice.uniform(2.5, 4.5)) for _ in range(count)]
            show(f"{count} {title}", {"perfmapd": losses})
