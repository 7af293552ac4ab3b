"""Runs each case bare, under perfmapd and under perf, in turn. docs/performance.md has the figures.

Usage, as root: .venv/bin/python bench [--runs N] [CASE ...]
"""

import argparse
import os
import resource
import shutil
from collections.abc import Callable
from functools import partial

from cases import (
    answers,
    big_host,
    calm,
    crashes,
    disk,
    exports,
    faults,
    footprint,
    java,
    jit,
    launches,
    machine,
    many_cpus,
    overload,
    python,
    rate,
    reports,
    soak,
    storm,
    tracker,
    unwinding,
    viewer,
    waits,
)
from loads import scratch

Case = Callable[[int], None]  # it is given the number of runs

GOALS: dict[str, Case] = {
    "busy": calm.busy,
    "idle": calm.idle,
    "machine": machine.machine,
    "getppid": calm.getppid,
    "python": python.python,
    "java": java.cost,
    "javac": java.javac,
    "pgbench": waits.pgbench,
    "idle-waits": waits.idle_waits,
    "ping-pong": waits.ping_pong,
    "storm": storm.storm,
    "build": launches.build,
    "launch": launches.launch,
    "realloc": overload.realloc,
    "fair-share": overload.fair_share,
    "big-host": big_host.big_host,
    "many-cpus": many_cpus.many_cpus,
    "start": footprint.start,
    "rate": rate.highest,
    "drain": rate.drain_alone,
    "disk": disk.disk,
    "report": reports.million,
    "total": reports.total,
    "jit": jit.to_a_profile,
    "answers": answers.answers,
    "last-minute": reports.last_minute,
    "week": viewer.week,
    "memory": footprint.crowd,
}
OTHERS: dict[str, Case] = {
    "long-storm": storm.long_storm,
    "long-report": reports.ten_million,
    "build-10x": partial(launches.build, scale=10),
    "launch-10x": partial(launches.launch, scale=10),
    "realloc-10x": partial(overload.realloc, scale=10),
    "fair-share-10x": partial(overload.fair_share, scale=10),
    "big-host-10x": partial(big_host.big_host, scale=10),
    "jit-intake": jit.intake,
    "jit-names": jit.names,
    "unwinding": unwinding.unwinding,
    "faults": faults.faults,
    "exports": exports.exports,
    "tracker": tracker.tracker,
    "soak": soak.soak,
    "crashes": crashes.crashes,
}


def main() -> None:
    cases = GOALS | OTHERS
    parser = argparse.ArgumentParser(
        prog="bench", epilog=f"Run by default: {', '.join(GOALS)}. Others: {', '.join(OTHERS)}."
    )
    parser.add_argument("--runs", type=int, default=5, metavar="N", help="of each; default 5")
    parser.add_argument("cases", nargs="*", metavar="CASE")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - cases.keys():
        parser.error(f"there is no case {min(unknown)}. Choose from: {', '.join(cases)}")
    if arguments.runs < 1:
        parser.error("--runs must be at least 1")
    if arguments.cases != ["tracker"] and (os.geteuid() or not shutil.which("perf")):
        parser.error("it needs root and perf. Run `scripts/setup --dev`, and then this with sudo")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # for thousands of events or rings
    for name in arguments.cases or GOALS:
        with scratch():
            cases[name](arguments.runs)


if __name__ == "__main__":
    main()
