"""Measures each export of a million samples, the opening of its page, and an import of as many.

Usage, as root: .venv/bin/python bench/exports.py [RUNS]
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from footprint import BIN, LIKE_PERF, output, spell
from playwright.sync_api import sync_playwright

from perfmapd.export import FORMATS

TREE = Path(__file__).with_name("tree.c")
RATE, THREADS, SECONDS = 25_000, 2, 22
PEER = "perf script"  # through which perf's samples go to any other tool


def measured(*command: object) -> tuple[float, float]:
    """Seconds, and the peak of resident megabytes."""
    began, nowhere = time.monotonic(), subprocess.DEVNULL
    process = subprocess.Popen(list(map(str, command)), stdout=nowhere, stderr=nowhere)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {command}")
    return time.monotonic() - began, usage.ru_maxrss * 1024 / 1e6


def opening_seconds(page: Path) -> float:
    """From asking a running browser for the page until it has been drawn."""
    quiet = ("gpu", "quic", "background-networking", "component-update", "sync")
    flags = ["--no-first-run", *(f"--disable-{feature}" for feature in quiet)]
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=flags
        ).new_page()
        began = time.monotonic()
        tab.goto(page.as_uri())
        tab.locator("body.ready").wait_for()
        tab.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
        return time.monotonic() - began


def record(folder: Path) -> None:
    output("cc", "-O1", "-fno-omit-frame-pointer", "-pthread", TREE, "-o", tree := folder / "tree")
    command = "--", tree, SECONDS, THREADS
    places = "--state-dir", folder / "state", "--socket", folder / "socket"
    output(BIN / "perfmapd", *places, *LIKE_PERF, "--event", "cpu-clock", "--freq", RATE, *command)
    output(
        "perf", "record", "-N", "-g", "-e", "cpu-clock", "-F", RATE, "-o", folder / "data", *command
    )


def one_run(folder: Path) -> dict[str, tuple[float, float, float]]:
    """Seconds, megabytes of memory, and megabytes written."""
    figures = {PEER: (*measured("perf", "script", "-i", folder / "data"), 0.0)}
    with tempfile.TemporaryDirectory(dir=folder) as name:
        commands: dict[str, tuple[object, ...]] = {
            format: ("--state-dir", folder / "state", "export", "--format", format, "-o", to)
            for format in FORMATS
            for to in [Path(name, f"out.{format}")]
        }
        commands["import"] = "import", folder / "data", "--json", "--state-dir", Path(name, "state")
        for what, command in commands.items():
            cost = measured(BIN / "perfmapctl", *command)
            figures[what] = *cost, int(output("du", "-sb", command[-1]).split()[0]) / 1e6
        figures["opening the page"] = opening_seconds(Path(name, "out.html")), 0, 0
    return figures


def main() -> None:
    if not (shutil.which("perf") and shutil.which("chromium")):
        sys.exit("perf or chromium is missing. Install them: scripts/setup --dev")
    runs: dict[str, list[tuple[float, float, float]]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as name:
        record(folder := Path(name))
        asking = BIN / "perfmapctl", "--state-dir", folder / "state"
        stacks = output(*asking, "export", "--format", "folded", "-o", folder / "folded", "--json")
        theirs = output(BIN / "perfmapctl", "import", folder / "data", "--state-dir", folder / "i")
        count = int(output("wc", "-l", folder / "folded").split()[0])
        print(
            f"{json.loads(stacks)['samples']} samples in {count} stacks. {theirs.split(' and')[0]}."
        )
        for _ in range(int(sys.argv[1]) if sys.argv[1:] else 5):
            for what, figures in one_run(folder).items():
                runs[what].append(figures)
    peers = statistics.median(seconds for seconds, _, _ in runs[PEER])
    print(f"{'median (range)':20}{'seconds':26}{'ratio':8}{'peak MB':10}MB written")
    for what, found in runs.items():
        seconds, memory, size = map(list, zip(*found, strict=True))
        ratio = statistics.median(seconds) / peers
        print(f"{what:20}{spell(seconds):26}{ratio:<8.2f}{max(memory):<10.0f}{max(size):.1f}")


if __name__ == "__main__":
    main()
