"""How long `report` takes, as a command."""

import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from costs import cost, disk_mb
from loads import LEVELS, built, load, running, scratch
from recorders import FP, PERF_RECORD, PERF_REPORT, PERFMAPCTL, PERFMAPD, Tool, perf, perfmapd, rows
from table import Figures, compare

MILLION, RATE, THREADS = 1_000_000, 25_000, 2
TOOLS = {"perfmapd": perfmapd(*FP, "--freq", RATE), "perf": perf("-g", "-F", RATE)}
LONG_SECONDS, LONG_RATE = 60, 10_000
QUIET_RATE = 2000


def recorded(tool: Tool, samples: int, levels: int = 6) -> Path:
    with running(built("tree"), 9999, THREADS, levels) as tree, tool(tree.pid) as recorder:
        time.sleep(1.03 * samples / RATE / THREADS)
    print(f"{recorder.counts()['samples']:,} samples by {type(recorder).__name__.lower()}")
    return recorder.path


def _asking(*command: object) -> Figures:
    return dict(zip(("time, s", "CPU, s", "peak memory, MB"), cost(*command), strict=True))


def _ours(state: Path, *flags: object) -> Figures:
    return _asking(PERFMAPCTL, "--state-dir", state, "report", *flags)


def million(runs: int) -> None:
    for levels in LEVELS:
        state, data = (recorded(tool, MILLION, levels) for tool in TOOLS.values())
        rivals = {
            "perfmapd": partial(_ours, state),
            "perf": partial(_asking, *PERF_REPORT, "-i", data),
            "perf, self alone": partial(_asking, *PERF_REPORT, "--no-children", "-i", data),
        }
        compare(f"A report on a million samples in {8**levels:,} stacks", runs, rivals)


def ten_million(runs: int) -> None:
    states = {n: recorded(TOOLS["perfmapd"], n * MILLION) for n in (1, 10)}
    rivals = {f"perfmapd, {n} million": partial(_ours, state) for n, state in states.items()}
    compare("A report on ten times as many", runs, rivals)


def _record_and_report(levels: int, is_ours: bool) -> Figures:
    with scratch(), running(built("tree"), 9999, 1, levels) as tree:
        if is_ours:
            how = *FP, "--freq", LONG_RATE, "--duration", f"{LONG_SECONDS}s", "--pid", tree.pid
            recording = cost(PERFMAPD, "--state-dir", "state", "--socket", "socket", *how)
            reporting = cost(PERFMAPCTL, "--state-dir", "state", "report")
        else:
            what = "-g", "-F", LONG_RATE, "-p", tree.pid, "-o", "perf.data"
            recording = cost(*PERF_RECORD, *what, "--", "sleep", LONG_SECONDS)
            reporting = cost(*PERF_REPORT, "-i", "perf.data")
    whole = recording.cpu_seconds + reporting.cpu_seconds
    return {"CPU, s": whole, "of which recording": recording.cpu_seconds}


def total(runs: int) -> None:
    for levels in LEVELS:
        rivals = {name: partial(_record_and_report, levels, name == "perfmapd") for name in TOOLS}
        title = (
            f"Recording {8**levels:,} stacks for {LONG_SECONDS} s at {LONG_RATE} Hz, and a report"
        )
        compare(title, runs, rivals)


def last_minute(runs: int) -> None:
    """Times a report on the last minute of recordings of three sizes.

    Only page faults come fast enough to make so many. All three end with the same minute.
    """
    tool = perfmapd(*FP, "--event", "page-faults", "--period", 1, "--ring-size", "16M")
    with ExitStack() as stack:
        loads = {millions: stack.enter_context(load()) for millions in (0, 10, 100)}
        states = {n: stack.enter_context(tool(its.pid)).path for n, its in loads.items()}
        for millions, its in loads.items():
            its.do("fault", millions * MILLION + 1, 0)
        for its in loads.values():
            its.order("fault", 62 * QUIET_RATE, QUIET_RATE)
        for its in loads.values():
            its.answer()
    rivals = {}
    for state in states.values():
        whole, last = rows(state, "status")[0]["samples"], rows(state, "report", "--since", "-1m")
        asked = last[0]["event_samples"]
        print(f"{whole:,} samples in {disk_mb(state):.0f} MB, of which {asked:,} are asked about")
        rivals[f"perfmapd, {whole / MILLION:.1f} million"] = partial(_ours, state, "--since", "-1m")
    compare("A report on the last minute", runs, rivals)
