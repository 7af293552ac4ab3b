"""The rivals: no recorder, perfmapd and perf. Each attaches to a process, and records it alone."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from costs import cpu_seconds_so_far, output, words

PERFMAPD, PERFMAPCTL = (Path(sys.executable).with_name(n) for n in ("perfmapd", "perfmapctl"))
EVERYONE = -1  # in the place of a pid
FP = ("--call-graph", "fp")  # as perf's -g
PERF_RECORD = ("perf", "record", "--no-buildid-cache", "--clockid", "mono")
# The view that `perfmapctl report` gives: self and total for each function, and no tree.
PERF_REPORT = ("perf", "report", "--stdio", "--children", "-g", "none", "--sort", "dso,symbol")


def rows(state: object, *question: object) -> list[dict[str, Any]]:
    lines = output(PERFMAPCTL, "--state-dir", state, *question, "--json").splitlines()
    return list(map(json.loads, lines))


class Recorder:
    """A recorder that is attached to a process. The base class stands for none at all."""

    def __init__(self, pid: int = 0, path: Path = Path(), start_seconds: float = 0) -> None:
        self.pid, self.path, self.start_seconds = pid, path, start_seconds
        self.stop_seconds = 0.0

    def cpu_seconds(self) -> float:
        return cpu_seconds_so_far(self.pid) if self.pid else 0

    def counts(self) -> dict[str, float]:
        """Gives the counts of samples and of losses, once the recorder has ended."""
        return {}


class Perfmapd(Recorder):
    @property
    def socket(self) -> Path:
        return self.path / "socket"

    def counts(self) -> dict[str, float]:
        (status,) = rows(self.path, "status")
        return {"samples": status["samples"], "lost": status["lost"]}


class Perf(Recorder):
    def counts(self) -> dict[str, float]:
        text = output("perf", "report", "-i", self.path, "--stats")
        found = dict(reversed(re.findall(r"(\w+) events: +(\d+)", text.split(" stats:")[-1])))
        whole = dict(reversed(re.findall(r"(\w+) events: +(\d+)", text)))
        lost = int(found.get("LOST_SAMPLES", 0)) + int(whole.get("THROTTLE", 0))
        return {"samples": int(whole.get("SAMPLE", 0)), "lost": lost}


Tool = Callable[[int], AbstractContextManager[Recorder]]


@contextmanager
def bare(pid: int) -> Iterator[Recorder]:
    yield Recorder()


def perfmapd(
    *flags: object, program: tuple[object, ...] = (PERFMAPD,)
) -> Callable[[int], AbstractContextManager[Perfmapd]]:
    """Makes a tool of perfmapd with these flags. Recording has begun when its socket appears."""

    @contextmanager
    def attach(pid: int) -> Iterator[Perfmapd]:
        state, launched = Path(tempfile.mkdtemp(dir=os.getcwd())), time.monotonic()
        places = "--state-dir", state, "--socket", state / "socket", "--unmap-source", "bcc"
        target = () if pid == EVERYONE else ("--pid", pid)
        command = words(*program, *places, *flags, *target)
        process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        try:
            while not (state / "socket").exists():
                if process.poll() is not None:
                    raise SystemExit(f"This failed: {' '.join(command)}")
                time.sleep(0.002)
            yield (recorder := Perfmapd(process.pid, state, time.monotonic() - launched))
        finally:
            stopped = time.monotonic()
            process.terminate()
            process.wait()
        recorder.stop_seconds = time.monotonic() - stopped
        if process.returncode:
            raise SystemExit(f"This failed as it ran: {' '.join(command)}")

    return attach


def perf(*flags: object, pids: Sequence[int] = ()) -> Tool:
    """Makes a tool of perf with these flags.

    It acknowledges a ping once it is recording. With `pids`, it attaches to those instead.
    """

    @contextmanager
    def attach(pid: int) -> Iterator[Recorder]:
        data, launched = Path(tempfile.mkdtemp(dir=os.getcwd()), "perf.data"), time.monotonic()
        target = ("-a",) if pid == EVERYONE else ("-p", ",".join(map(str, pids or [pid])))
        command = words(*PERF_RECORD, "-o", data, *flags, *target, "--control", "fd:0,1")
        pipe, nowhere = subprocess.PIPE, subprocess.DEVNULL
        process = subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, stderr=nowhere)
        assert process.stdin
        assert process.stdout
        process.stdin.write(b"ping\n")
        process.stdout.readline()
        try:
            yield (recorder := Perf(process.pid, data, time.monotonic() - launched))
        finally:
            stopped = time.monotonic()
            process.stdin.write(b"stop\n")
            process.wait()  # if its pipe closes first, it leaves its file unfinished
            process.communicate()
        recorder.stop_seconds = time.monotonic() - stopped

    return attach


def of_everyone(tool: Tool) -> Tool:
    """Has a tool record the whole pid namespace, whichever process it is given."""
    return lambda _: tool(EVERYONE)


# At 99 Hz. Left to itself perfmapd unwinds stacks, which perf's -g does not.
USUAL: dict[str, Tool] = {
    "bare": bare,
    "perfmapd": perfmapd("--freq", 99),
    "perfmapd, fp": perfmapd(*FP, "--freq", 99),
    "perf": perf("-g", "-F", 99),
}
