"""Records every page fault of a storm, with its physical address and stack, beside perf.

Usage, as root: .venv/bin/python bench/faults.py [RUNS]
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from footprint import BIN, LIKE_PERF, output, spell

SOURCE = Path(__file__).resolve().parent.parent / "tests/programs/faults.c"
PROCESSES, SECONDS = 2, 5
RATES = {"paced": 210_000, "flat out": 0}

Figures = dict[str, float]


def seconds_for(*command: object) -> float:
    began = time.monotonic()
    quiet = subprocess.DEVNULL
    subprocess.run(list(map(str, command)), stdout=quiet, stderr=quiet, check=True)
    return time.monotonic() - began


def storm(*command: object) -> tuple[int, float]:
    faults, seconds = output(*command).split()
    return int(faults), float(seconds)


def figures(faults: int, seconds: float, recorded: int, lost: int, size: int) -> Figures:
    return {
        "thousands of faults a second": faults / seconds / 1000,
        "of those, recorded (%)": 100 * recorded / faults,
        "lost, by its own count": lost,
        "bytes a sample": size / recorded,
    }


def by_perfmapd(play: list[object]) -> Figures:
    made = storm(
        BIN / "perfmapd", "--state-dir", "state", "--socket", "s", *LIKE_PERF, "--data", "--", *play
    )
    ask = [BIN / "perfmapctl", "--state-dir", "state"]
    recorded = json.loads(output(*ask, "shared", "--json").splitlines()[0])["samples"]
    lost = json.loads(output(*ask, "status", "--json"))["lost"]
    size = sum(path.stat().st_size for path in Path("state").glob("segments/*/*"))
    return figures(*made, recorded, lost, size) | {
        "report by object (s)": seconds_for(*ask, "report", "--by", "object"),
        "pages (s)": seconds_for(*ask, "pages"),
        "shared (s)": seconds_for(*ask, "shared"),
    }


def by_perf(play: list[object]) -> Figures:
    """With rings as large as perfmapd's, and compressed as its files are."""
    what = ["-e", "minor-faults", "-c", 1, "-d", "--phys-data", "--data-page-size", "-g"]
    made = storm("perf", "record", "-N", "-o", "perf.data", "-m", "4M", "-z", *what, "--", *play)
    report = [
        "perf",
        "report",
        "-i",
        "perf.data",
        "--stdio",
        "--no-children",
        "-g",
        "none",
        "--mem-mode",
        "--sort",
    ]
    text = output(*report, "dso_daddr", "-n")
    recorded = re.search(r"% +(\d+) +zero", text)
    lost = re.search(r"Total Lost Samples: (\d+)", text)
    assert recorded, text
    assert lost, text
    return figures(*made, int(recorded[1]), int(lost[1]), os.path.getsize("perf.data")) | {
        "report by object (s)": seconds_for(*report, "dso_daddr"),
        "pages (s)": seconds_for(*report, "phys_daddr"),
    }


def bare(play: list[object]) -> Figures:
    faults, seconds = storm(*play)
    return {"thousands of faults a second": faults / seconds / 1000}


def one_run(tool: Callable[[list[object]], Figures], rate: int) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        output("cc", "-O1", "-fno-omit-frame-pointer", SOURCE, "-o", "faults")
        return tool(["./faults", PROCESSES, SECONDS, rate])


def main() -> None:
    for title, rate in RATES.items():
        count = int(sys.argv[1]) if sys.argv[1:] else 3
        runs = [
            [one_run(tool, rate) for tool in (by_perfmapd, by_perf, bare)] for _ in range(count)
        ]
        print(f"{title + ': median (range)':32}{'perfmapd':30}{'perf':30}{'ratio':8}bare")
        for figure in runs[0][0]:
            ours, perfs, alone = ([r[i][figure] for r in runs if figure in r[i]] for i in range(3))
            base = statistics.median(perfs or [0])
            ratio = f"{statistics.median(ours) / base:.2f}" if base else ""
            cells = [spell(values) if values else "" for values in (ours, perfs, alone)]
            print(f"{figure:32}{cells[0]:30}{cells[1]:30}{ratio:8}{cells[2]}", flush=True)


if __name__ == "__main__":
    main()
