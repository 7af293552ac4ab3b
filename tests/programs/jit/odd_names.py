"""Runs JIT functions whose names would break a careless format, in turn, at one address."""

import os

from stage import Dump, memory, put, run, unmap

NAMES = (
    "semi;colon and\nnewline",
    "</script><img src=x onerror=document.title=1>",
    "ends in 42",
    "[bold]é\x1b[2J",
)

if __name__ == "__main__":
    os.environ["PLAY"] = "odd_names"
    dump, at = Dump(), 0
    for name in NAMES:
        dump.load(at := put(memory(at=at)), name)
        run(at, name)
        unmap(at)
    run(put(memory(at=at)), None)
