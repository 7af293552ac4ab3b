"""Every page fault of a storm, with its physical address and stack."""

import re
from collections.abc import Callable
from functools import partial

from costs import cost, disk_mb, output
from loads import built, scratch
from recorders import FP, PERF_RECORD, PERFMAPCTL, PERFMAPD, rows
from table import Figures, compare

PROCESSES, SECONDS = 2, 5
RATES = {"210,000 faults a second": 210_000, "Faults as fast as they come": 0}

Command = tuple[object, ...]


def _storm(*command: object) -> tuple[int, Figures]:
    faults, seconds = output(*command).split()
    return int(faults), {"thousands a second": int(faults) / float(seconds) / 1000}


def _kept(faults: int, recorded: int, lost: int, path: str) -> Figures:
    size = 1e6 * disk_mb(path) / recorded
    return {"recorded, %": 100 * recorded / faults, "lost": lost, "bytes a sample": size}


def _bare(play: Command) -> Figures:
    return _storm(*play)[1]


def _by_perfmapd(play: Command) -> Figures:
    faults, rate = _storm(
        PERFMAPD, "--state-dir", "s", "--socket", "k", *FP, "--freq", 99, "--data", "--", *play
    )
    recorded, lost = rows("s", "shared")[0]["samples"], rows("s", "status")[0]["lost"]
    questions = (("report", "--by", "object"), ("pages",), ("shared",))
    times = {f"{q[0]}, s": cost(PERFMAPCTL, "--state-dir", "s", *q).seconds for q in questions}
    return rate | _kept(faults, recorded, lost, "s/segments") | times


def _by_perf(play: Command) -> Figures:
    """Records with perf, with rings as large as perfmapd's, and compressed as its files are."""
    what = "-e", "minor-faults", "-c", 1, "-d", "--phys-data", "--data-page-size", "-g"
    faults, rate = _storm(*PERF_RECORD, "-o", "perf.data", "-m", "4M", "-z", *what, "--", *play)
    view = "--stdio", "--no-children", "-g", "none", "--mem-mode", "--sort"
    report = "perf", "report", "-i", "perf.data", *view
    text = output(*report, "dso_daddr", "-n")
    recorded, lost = (re.findall(p, text)[0] for p in (r"% +(\d+) +zero", r"Lost Samples: (\d+)"))
    keys = {"report": "dso_daddr", "pages": "phys_daddr"}
    times = {f"{question}, s": cost(*report, key).seconds for question, key in keys.items()}
    return rate | _kept(faults, int(recorded), int(lost), "perf.data") | times


def _one_run(rate: int, tool: Callable[[Command], Figures]) -> Figures:
    with scratch():
        return tool((built("faults"), PROCESSES, SECONDS, rate))


def faults(runs: int) -> None:
    tools = {"bare": _bare, "perfmapd": _by_perfmapd, "perf": _by_perf}
    for title, rate in RATES.items():
        compare(title, runs, {name: partial(_one_run, rate, t) for name, t in tools.items()})
