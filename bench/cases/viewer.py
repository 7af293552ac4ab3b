"""How long the viewer takes over a week's recording of 100 million samples.

A quarter of an hour is recorded, which is one segment. The week is made of copies of that, each
with a later clock.
"""

import os
import random
import shutil
import sys
import time
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from browser import browser_tab, seconds_to_draw
from costs import cost, output
from loads import ROOT, built, running
from perfmapd.query.load.writer import store_loads
from perfmapd.store import extent, layout
from perfmapd.store.summary import Ending, read_summary, write_summary
from perfmapd.store.totals import Totals
from recorders import PERFMAPCTL, PERFMAPD, rows
from table import Figures, compare

SEGMENTS, SEGMENT_SECONDS, RATE = 680, 890, 172
MINUTES_A_RUN = 10


def record_segment(state: Path) -> None:
    """Keeps one core busy with C in 32,768 stacks, Python 50 frames deep, and a compiler."""
    programs = ROOT / "bench/programs"
    python = f"echo 2 | {sys.executable} {programs}/deep.py"
    compiler = f"cc -O2 -c {programs}/load.c -o /dev/null"
    with running(
        "sh", "-c", f"while :; do {built('tree')} 2 1 5; {python}; {compiler}; done"
    ) as sh:
        how = "--freq", RATE, "--duration", f"{SEGMENT_SECONDS}s", "--pid", sh.pid
        output(PERFMAPD, "--state-dir", state, "--socket", "socket", *how)


def stretch_to_a_week(state: Path) -> None:
    first = layout.segment_folder(state, 1)
    summary, totals = read_summary(first), Totals()
    assert summary
    for number in range(1, SEGMENTS + 1):
        if (folder := layout.segment_folder(state, number)) != first:
            shutil.copytree(first, folder, copy_function=os.link)
        (folder / layout.SUMMARY).unlink()
        shift_ns = (number - SEGMENTS) * (summary.tracked_ns - summary.started_ns)
        syncs = [
            s._replace(wall_offset_ns=s.wall_offset_ns + shift_ns) for s in summary.clock_syncs
        ]
        earlier_samples, totals = totals.samples, totals.plus(summary.totals)
        ending = Ending.CONTINUED if number < SEGMENTS else Ending.STOPPED
        copy = summary._replace(clock_syncs=syncs, totals=totals, ending=ending)
        write_summary(folder, copy._replace(earlier_samples=earlier_samples))
    extent.write_newest(state, SEGMENTS)
    store_loads(state)  # as the recorder would have


def _minutes(state: Path, choices: random.Random) -> list[list[str]]:
    (status,) = rows(state, "status")
    first = status["started_wall_ns"] // 10**9
    starts = [
        first + choices.randrange((SEGMENTS - 1) * SEGMENT_SECONDS) for _ in range(MINUTES_A_RUN)
    ]
    return [
        [datetime.fromtimestamp(at, UTC).strftime("%FT%TZ") for at in (start, start + 60)]
        for start in starts
    ]


def _in_browser(state: Path, choices: random.Random, *source: object) -> Figures:
    minutes = _minutes(state, choices)
    with browser_tab() as tab, running(PERFMAPCTL, *source, "view", "--no-open") as server:
        assert server.stdout
        first = seconds_to_draw(tab, url := server.stdout.readline().strip())
        assert tab.locator("#flames div").count() > 10
        times = [seconds_to_draw(tab, f"{url}#since={a}&until={b}") for a, b in minutes]
        assert " in 1 min" in tab.inner_text("#summary")
    return {
        "first picture, s": first,
        "a minute, s": sum(times) / len(times),
        "the slowest minute, s": max(times),
    }


def _in_terminal(state: Path, choices: random.Random) -> Figures:
    since, until = _minutes(state, choices)[0]
    window = "--since", since, "--until", until
    return {"a minute, s": cost(PERFMAPCTL, "--state-dir", state, "report", *window).seconds}


def time_week(state: Path, runs: int) -> None:
    (status,), choices = rows(state, "status"), random.Random(1)
    days = (status["tracked_wall_ns"] - status["started_wall_ns"]) / 86_400e9
    rivals = {
        "perfmapd, of a directory": partial(_in_browser, state, choices, "--state-dir", state),
        "perfmapd, of a recorder": partial(_in_browser, state, choices, "--socket", "socket"),
        "report": partial(_in_terminal, state, choices),
    }
    with running("sleep", "inf") as idler:
        where = "--state-dir", state, "--socket", "socket", "--max-size", "100G"
        with running(PERFMAPD, *where, "--pid", idler.pid) as recorder:
            while recorder.poll() is None and not Path("socket").exists():
                time.sleep(0.1)
            compare(f"{days:.1f} days with {status['samples']:,} samples", runs, rivals)


def week(runs: int) -> None:
    record_segment(state := Path("state").absolute())
    stretch_to_a_week(state)
    time_week(state, runs)
