"""How soon `status` and `resolve` answer, while a process is being recorded."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path

from costs import cost, output
from loads import built, load
from perfmapd import Client
from recorders import PERFMAPCTL, perfmapd
from table import Figures, compare

CALLS, PAUSE_SECONDS = 200, 0.2


def _milliseconds(call: Callable[[], object], pause_seconds: float = 0) -> float:
    time.sleep(pause_seconds)
    began = time.monotonic()
    call()
    return 1000 * (time.monotonic() - began)


def _address_of_main(pid: int) -> int:
    symbols = (line.split() for line in output("nm", built("load")).splitlines())
    offset = next(int(words[0], 16) for words in symbols if words[-1] == "main")
    return int(Path(f"/proc/{pid}/maps").read_text().split("-")[0], 16) + offset


def _commands(where: tuple[object, ...], pid: int, address: int, how: str) -> Figures:
    return {
        f"{question[0]} {how}, ms": 1000 * cost(PERFMAPCTL, *where, *question).seconds
        for question in (("status",), ("resolve", pid, hex(address)))
    }


def _one_run() -> Figures:
    with load() as its, perfmapd("--freq", 99)(its.pid) as recorder:
        its.order("spin", 9999)
        time.sleep(2)
        address, where = _address_of_main(its.pid), ("--socket", recorder.socket)
        figures = _commands(where, its.pid, address, "as the first command")
        figures |= _commands(where, its.pid, address, "as a later command")
        with Client(recorder.socket) as client:
            assert client.resolve(its.pid, [address])[0]["symbol"] == "main"
            calls = {"status": client.status, "resolve": lambda: client.resolve(its.pid, [address])}
            for name, call in calls.items():
                times = [_milliseconds(call) for _ in range(CALLS)]
                figures[f"{name} on an open socket, ms"] = statistics.median(times)
                times = [_milliseconds(call, PAUSE_SECONDS) for _ in range(CALLS // 10)]
                figures[f"{name} there after a pause, ms"] = statistics.median(times)
    return figures | _commands(("--state-dir", recorder.path), its.pid, address, "with no recorder")


def answers(runs: int) -> None:
    compare("Short questions", runs, {"perfmapd": _one_run})
