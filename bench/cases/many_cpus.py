"""Rings as hundreds of busy CPUs would fill them, through a real recorder's drain and unwinder.

The records are real samples of python3, with their copies of its stack. The recorder is attached to
that process, which is then stopped, and is given rings in memory that this one fills.
"""

import mmap
import os
import signal
import struct
import sys
import time
from contextlib import ExitStack
from functools import partial
from itertools import cycle

from cases.machine import ALLOCATING
from costs import peak_mb
from loads import running, scratch
from perfmapd.kernel.perf.stack_plan import StackPlan
from perfmapd.native import syscalls
from perfmapd.native.syscalls import Attributes, Field, Role
from recorders import perfmapd, rows
from table import Figures, compare

RATE, STACK, SETTLE_SECONDS, SECONDS = 99, 32 << 10, 5, 10
CPU_COUNTS = (128, 256, 512, 1024)
FIELDS, EVENT_ID, PERIOD_NS = Field.CALL_CHAIN | Field.STACK, 1 << 40, 10**9 // RATE
_HEAD, _ID, _TIME, _SAMPLE, _PAGE = 1024, 8, 32, 9, mmap.PAGESIZE
# A file in memory is always readable, so once it is mapped its descriptor becomes one that is not.
_LAUNCHER = """
import os
from perfmapd.cli.record import main
from perfmapd.recorder.recorder import Recorder
start = Recorder.start
def start_with_rings(recorder, on_recording):
    recorder._drain.add_event({id}, 0, {period_ns}, {fields}, 0)
    silent, _ = os.pipe()
    for cpu, path in enumerate({paths}):
        recorder._drain.add_ring(fd := os.open(path, os.O_RDWR), {size}, cpu, 1)
        os.dup2(silent, fd)
    start(recorder, on_recording)
Recorder.start = start_with_rings
main()
"""


def _real_records(pid: int) -> list[bytearray]:
    size, records = 64 << 20, []
    clock = Attributes(Role.SAMPLES, 1, period=PERIOD_NS // 10, fields=FIELDS, stack_bytes=STACK)
    with open(syscalls.open_event(clock, pid, -1), "rb") as event:
        ring = mmap.mmap(event.fileno(), _PAGE + size)
        time.sleep(1.5)  # which does not fill it
        at, (head,) = _PAGE, struct.unpack_from("=Q", ring, _HEAD)
        while at < _PAGE + head:
            kind, _, length = struct.unpack_from("=IHH", ring, at)
            if kind == _SAMPLE:
                records.append(bytearray(ring[at : at + length]))
                struct.pack_into("=Q", records[-1], _ID, EVENT_ID)
            at += length
        ring.close()
    return records


def _feed(rings: list[mmap.mmap], records: list[bytearray], seconds: float) -> tuple[int, int]:
    """Returns how many records there were, and how many found their ring full."""
    size, began, count, lost = len(rings[0]) - _PAGE, time.monotonic(), 0, 0
    for ring, record in zip(cycle(rings), cycle(records), strict=False):
        if (due := began + count / RATE / len(rings)) >= began + seconds:
            break
        if (early := due - time.monotonic()) > 0.001:
            time.sleep(early)
        head, tail = struct.unpack_from("=2Q", ring, _HEAD)
        count += 1
        if head + len(record) - tail > size:
            lost += 1
            continue
        struct.pack_into("=Q", record, _TIME, time.monotonic_ns())
        at, view = _PAGE + head % size, memoryview(record)
        first = min(len(record), _PAGE + size - at)
        ring[at : at + first] = view[:first]
        ring[_PAGE : _PAGE + len(record) - first] = view[first:]
        memoryview(ring).cast("Q")[_HEAD // 8] = head + len(record)  # in one store
    return count, lost


def _replay(cpu_count: int, pid: int, records: list[bytearray]) -> Figures:
    size = StackPlan(STACK, RATE, False).ring_size(cpu_count)
    with scratch(), ExitStack() as stack:
        fds = [os.memfd_create("ring") for _ in range(cpu_count)]
        for fd in fds:
            stack.callback(os.close, fd)
            os.ftruncate(fd, _PAGE + size)
        rings = [stack.enter_context(mmap.mmap(fd, 0)) for fd in fds]
        paths = [f"/proc/{os.getpid()}/fd/{fd}" for fd in fds]
        launcher = _LAUNCHER.format(
            id=EVENT_ID, period_ns=PERIOD_NS, fields=int(FIELDS), paths=paths, size=size
        )
        # With no probe the drain looks every 25 ms, as often as such rings would wake it.
        flags = "--freq", RATE, "--unmap-source", "procfs"
        with perfmapd(*flags, program=(sys.executable, "-c", launcher))(pid) as recorder:
            _feed(rings, records, SETTLE_SECONDS)
            time.sleep(2)
            (earlier,) = rows(recorder.path, "status")
            before, began = recorder.cpu_seconds(), time.monotonic()
            count, lost = _feed(rings, records, SECONDS)
            seconds, spent = time.monotonic() - began, recorder.cpu_seconds() - before
            rings_mb = cpu_count * size / 1e6
            memory = {"rings, MB": rings_mb, "other memory, MB": peak_mb(recorder.pid) - rings_mb}
        (status,) = rows(recorder.path, "status")
    return {
        "samples a second": count / seconds,
        "the recorder's share of a core, %": 100 * spent / seconds,
        "its CPU for a sample, µs": 1e6 * spent / count,
        "lost": lost,
        "complete stacks, %": 100
        * (status["complete_stacks"] - earlier["complete_stacks"])
        / count,
        "complete at first, %": 100 * earlier["complete_stacks"] / earlier["samples"],
        **memory,
    }


def many_cpus(runs: int) -> None:
    with running("/usr/bin/python3", "-c", ALLOCATING) as python:
        time.sleep(1)
        records = _real_records(python.pid)
        python.send_signal(signal.SIGSTOP)
        rivals = {
            f"perfmapd, {n} CPUs": partial(_replay, n, python.pid, records) for n in CPU_COUNTS
        }
        compare(f"Busy CPUs at {RATE} Hz", runs, rivals)
