"""Records a whole machine that starts short processes without a break, and watches for growth.

The machine is a pid namespace of its own. One process in 100 is a binary that has never run before,
and one in 200 writes a perf map. Once a minute it is asked for that minute's report.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from costs import resident_mb, words
from loads import in_own_pid_namespace
from perfmapd import Client
from perfmapd.query.rows.status import StatusRow
from recorders import PERFMAPD

SECONDS, PROCESSES, MAX_SIZE = 20 * 60, 100_000, "64M"
TRUE = Path("/bin/true")
ROWS = 10
JIT = """
import mmap, ctypes, os
memory = mmap.mmap(-1, 1 << 16, mmap.MAP_PRIVATE, prot=7)
at = ctypes.addressof(ctypes.c_char.from_buffer(memory))
with open(f"/tmp/perf-{os.getpid()}.map", "w") as file:
    file.writelines(f"{at + 64 * n:x} 40 function_{n}\\n" for n in range(500))
"""


class Reading(NamedTuple):
    memory: float  # MB, like the next two
    with_helpers: float
    disk: float
    descriptors: int
    lag: float  # seconds


def _run_one(number: int, folder: Path) -> None:
    fresh = folder / "fresh"
    if number % 100 == 50:
        fresh.unlink(missing_ok=True)
        fresh.write_bytes(TRUE.read_bytes() + os.urandom(50_000))
        fresh.chmod(0o755)
    if number % 100 == 0:
        subprocess.run([fresh], check=True)
    elif number % 200 == 1:
        with subprocess.Popen([sys.executable, "-S", "-c", JIT]) as runtime:
            pass
        os.unlink(f"/tmp/perf-{runtime.pid}.map")
    else:
        subprocess.run([TRUE], check=True, user=number % 3 * 1000)


def _read(recorder: psutil.Process, state: Path, status: StatusRow) -> Reading:
    memory, helpers = recorder.memory_info().rss / 1e6, resident_mb(recorder.pid)
    usage = subprocess.run(["du", "-sB1", state], capture_output=True, check=False).stdout
    disk = int(usage.split()[0]) / 1e6
    return Reading(memory, helpers, disk, recorder.num_fds(), (status["lag_ns"] or 0) / 1e9)


def _watch(folder: Path) -> None:
    state, socket = folder / "state", folder / "socket"
    places = "--state-dir", state, "--socket", socket, "--max-size", MAX_SIZE
    recorder = psutil.Popen(words(PERFMAPD, *places))
    while not socket.exists():
        time.sleep(0.01)
    print("minute  MB: recorder  with helpers   disk   descriptors   most lag (s)")
    began, started, readings = time.monotonic(), 0, []
    with Client(socket) as client:
        for second in range(1, SECONDS + 1):
            while started < PROCESSES * second // SECONDS:
                _run_one(started := started + 1, folder)
            if second % 60 == 30:
                client.report(since="-1m")
            readings.append(_read(recorder, state, client.status()))
            time.sleep(max(began + second - time.monotonic(), 0))
            if second % (SECONDS // ROWS) == 0:
                most, least = (Reading(*map(f, *readings)) for f in (max, min))
                print(
                    f"{(time.monotonic() - began) / 60:6.1f}{most.memory:14.1f}"
                    f"{most.with_helpers:14.1f}{most.disk:7.1f}"
                    f"{least.descriptors:8} to {most.descriptors}{most.lag:13.2f}",
                    flush=True,
                )
                readings.clear()
        status = dict(client.status())
    cores = sum(recorder.cpu_times()[:2]) / (time.monotonic() - began)
    shown = ("processes", "samples", "expired_samples", "unsecured_binaries", "max_size")
    print(json.dumps({key: status[key] for key in shown} | {"cores": round(cores, 3)}))
    print("lost:", json.dumps(status["lost_by_cause"]))
    recorder.terminate()
    recorder.wait()


def soak(runs: int) -> None:
    """Runs the soak once, whatever the number of runs."""
    if in_own_pid_namespace("soak", runs):
        _watch(Path.cwd())
