"""The most samples that the kernel will make, and the most that the drain can take."""

import mmap
import os
import struct
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from loads import LEVELS, built, running, scratch
from perfmapd.native.drain import Drain, Files, Ring
from perfmapd.native.syscalls import Field
from perfmapd.store.recording import Recording
from recorders import FP, Tool, perf, perfmapd, rows
from table import Figures, compare

SECONDS = 5
RING, LAPS = 512 << 10, 10
CORES = len(os.sched_getaffinity(0))
_HEAD = 1024  # where data_head is in a ring's first page
_USER = 2**64 - 512


def _one_run(tool: Tool) -> Figures:
    with scratch():
        with running(built("tree"), 9999, CORES) as tree, tool(tree.pid) as recorder:
            before = recorder.cpu_seconds()
            time.sleep(SECONDS)
            share = 100 * (recorder.cpu_seconds() - before) / SECONDS
        figures = recorder.counts() | {"the recorder's share of a core, %": share}
        if recorder.path.is_dir():
            causes = rows(recorder.path, "status")[0]["lost_by_cause"]
            figures |= {f"lost: {cause}": n for cause, n in causes.items() if n or "ring" in cause}
    return figures


def highest(runs: int) -> None:
    rate = int(Path("/proc/sys/kernel/perf_event_max_sample_rate").read_text())
    tools = {"perfmapd": perfmapd("--freq", rate), "perf": perf("-g", "-F", rate)}
    title = f"{rate} Hz on {CORES} cores for {SECONDS} s"
    compare(title, runs, {name: partial(_one_run, tool) for name, tool in tools.items()})


def _records(state: Path) -> Iterator[bytes]:
    """Yields a recording's samples, as the kernel wrote them."""
    with Recording(state) as recording:
        for segment in recording.oldest_first():
            for s in (sample for block in segment.sample_blocks(0, 2**63) for sample in block):
                chain = (_USER, s.ip, *s.callers)
                fields = (1, s.ip, s.pid, s.tid, s.time_ns, s.period, len(chain), *chain)
                body = struct.pack(f"=QQIIQQQ{len(chain)}Q", *fields)
                yield struct.pack("=IHH", 9, 1 if s.in_kernel else 2, 8 + len(body)) + body


def _seconds_of_writing(drain: Drain) -> float:
    before = time.thread_time()
    drain.write_blocks()
    return time.thread_time() - before


def _replay(stream: bytes, ends: list[int]) -> Figures:
    """Feeds records to a drain, and times it and its block writer from the ring to the file."""
    drain, fd, page = Drain(), os.memfd_create("ring"), mmap.PAGESIZE
    os.ftruncate(fd, page + RING)
    drain.add_ring(fd, RING, 0, Ring.SAMPLES)
    drain.add_event(1, 0, 0, Field.CALL_CHAIN, 0)
    head, seconds = 0, 0.0
    writing = ThreadPoolExecutor(1).submit(_seconds_of_writing, drain)
    with mmap.mmap(fd, 0) as ring, open("samples", "wb") as one, open("journal", "wb") as other:
        drain.flush(Files(one.fileno(), other.fileno()))
        for start, end in [*zip([0, *ends], ends, strict=False)] * LAPS:
            while start < end:
                at = page + head % RING
                size = min(end - start, page + RING - at)
                ring[at : at + size] = stream[start : start + size]
                start, head = start + size, head + size
            struct.pack_into("=Q", ring, _HEAD, head)
            before = time.thread_time()
            drain.glance()
            seconds += time.thread_time() - before
        progress = drain.flush()
    drain.stop()
    seconds += writing.result()
    os.close(fd)
    assert not progress.malformed
    return {"million samples a second": progress.samples / seconds / 1e6}


def drain_alone(runs: int) -> None:
    rivals = {}
    for levels in LEVELS:
        with (
            running(built("tree"), 9999, CORES, levels) as tree,
            perfmapd(*FP, "--freq", 25_000)(tree.pid) as recorder,
        ):
            time.sleep(SECONDS)
        stream, ends = bytearray(), [0]
        for record in _records(recorder.path):
            if len(stream) + len(record) - ends[-1] > RING // 2:
                ends.append(len(stream))
            stream += record
        rivals[f"perfmapd, {8**levels:,} stacks"] = partial(_replay, bytes(stream), ends[1:])
    compare("The drain alone, on a replayed ring", runs, rivals)
