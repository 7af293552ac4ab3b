"""What reading Python's frames costs the program and the reader, beside py-spy."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from cases.calm import in_pairs, share_of_a_core
from loads import ROOT, Load, running
from recorders import PERFMAPD, Recorder, Tool, bare, perfmapd
from table import compare

RATE = 99


@contextmanager
def _py_spy(pid: int, flags: tuple[str, ...] = ()) -> Iterator[Recorder]:
    options = "--pid", pid, "--rate", RATE, "--format", "raw", "--output", f"py-spy-{pid}"
    with running(PERFMAPD.with_name("py-spy"), "record", *options, *flags) as process:
        yield Recorder(process.pid)


_READERS: dict[str, Tool] = {
    "perfmapd": perfmapd("--freq", RATE),
    "py-spy": _py_spy,
    "py-spy --native": partial(_py_spy, flags=("--native",)),
}


@contextmanager
def _deep() -> Iterator[Load]:
    with running("/usr/bin/python3", ROOT / "bench/programs/deep.py") as process:
        os.sched_setaffinity(process.pid, {max(os.sched_getaffinity(0))})
        (its := Load(process)).do(0.01)
        yield its


def python(runs: int) -> None:
    tools = {"bare": bare, **_READERS}
    title = f"Python, 50 frames deep, at {RATE} Hz"
    compare(title, runs, {name: partial(in_pairs, _deep, tool) for name, tool in tools.items()})
    rivals = {name: partial(share_of_a_core, _deep, tool) for name, tool in _READERS.items()}
    compare("The same, one at a time", runs, rivals)
