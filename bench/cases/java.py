"""What reading a JVM costs, and how its methods' shares compare with Java Flight Recorder's."""

import json
import os
import time
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import groupby
from operator import attrgetter, itemgetter
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from cases.calm import in_pairs, share_of_a_core
from costs import output
from loads import ROOT, TEST_PROGRAMS, Load, running, scratch
from recorders import PERFMAPD, Recorder, Tool, bare, perf, perfmapd, rows
from table import Figures, compare, show

RATE, VERSIONS = 99, ("17", "21", "25")
LIBRARY = "java.xml/com/sun/org/apache/bcel/"  # among the JDK's own sources
WARM_SECONDS, MINUTES, LEADERS = 20, 5, 10
SAMPLING = "settings=none", "+jdk.ExecutionSample#enabled=true"


class Methods(NamedTuple):
    """Those that a sample is in."""

    innermost: str
    compiled: str  # into which that was inlined, or itself


def _tool(version: str, name: str) -> Path:
    return PERFMAPD.parents[1] / f"jdks/{version}/bin/{name}"


@contextmanager
def _flight_recorder(
    pid: int, version: str = VERSIONS[-1], period_ms: int = 10
) -> Iterator[Recorder]:
    """Attaches Flight Recorder, which leaves its samples in flight.jfr."""
    jcmd, period = (_tool(version, "jcmd"), pid), f"+jdk.ExecutionSample#period={period_ms}ms"
    output(*jcmd, "JFR.start", "name=flight", *SAMPLING, period)
    yield Recorder()
    output(*jcmd, "JFR.stop", "name=flight", f"filename={Path.cwd()}/flight.jfr")


@contextmanager
def _deep() -> Iterator[Load]:
    pinned = "taskset", "--cpu-list", max(os.sched_getaffinity(0))
    with running(
        *pinned, _tool(VERSIONS[-1], "java"), ROOT / "bench/programs/Deep.java"
    ) as process:
        (its := Load(process)).do(2)
        yield its


def _compile_for(its: Load, seconds: float) -> None:
    while seconds > 0:
        seconds -= its.do()


@contextmanager
def _javac(version: str, *options: str) -> Iterator[Load]:
    """Starts a JVM that compiles the library once for each order, and warms it up."""
    with zipfile.ZipFile(_tool(VERSIONS[1], "java").parents[1] / "lib/src.zip") as sources:
        own = [name for name in sources.namelist() if name.startswith(LIBRARY)]
        sources.extractall(".", own)
    Path("files").write_text("\n".join(name for name in own if name.endswith(".java")))
    java = _tool(version, "java"), *options, TEST_PROGRAMS / "java/Compile.java"
    flags = "-nowarn", "-proc:none", "-Xlint:none", "--patch-module", "java.xml=java.xml"
    with running(*java, *flags, "-d", "out", "@files") as process:
        assert process.stdout
        process.stdout.readline()
        _compile_for(its := Load(process), WARM_SECONDS)
        yield its


def _shares_on_javac(tools: dict[str, Tool]) -> dict[str, Figures]:
    """Measures each recorder's share of a core, by the minute.

    A large program keeps showing addresses that are new, though ever fewer.
    """
    shares: dict[str, Figures] = {name: {} for name in tools}
    with scratch(), _javac(VERSIONS[-1]) as its, ExitStack() as stack:
        recorders = {name: stack.enter_context(tool(its.pid)) for name, tool in tools.items()}
        for minute in range(1, MINUTES + 1):
            before = {name: recorder.cpu_seconds() for name, recorder in recorders.items()}
            began = time.monotonic()
            _compile_for(its, 60)
            for name, recorder in recorders.items():
                share = (recorder.cpu_seconds() - before[name]) / (time.monotonic() - began)
                shares[name][f"share of a core in minute {minute}, %"] = 100 * share
    return shares


def cost(runs: int) -> None:
    readers: dict[str, Tool] = {
        "perfmapd": perfmapd("--freq", RATE),
        "perf": perf("-g", "-F", RATE),
    }
    tools = {"bare": bare, **readers, "Flight Recorder": _flight_recorder}
    title = f"Java, 200 frames deep, at {RATE} Hz"
    compare(title, runs, {name: partial(in_pairs, _deep, tool) for name, tool in tools.items()})
    rivals = {name: partial(share_of_a_core, _deep, tool) for name, tool in readers.items()}
    compare("The same, one at a time", runs, rivals)
    results = [_shares_on_javac(readers) for _ in range(runs)]
    show(f"javac, at {RATE} Hz", {name: [run[name] for run in results] for name in readers})


def _flights_methods(version: str) -> Iterator[Methods]:
    printing = "print", "--json", "--stack-depth", 16, "--events", "jdk.ExecutionSample"
    recording = json.loads(output(_tool(version, "jfr"), *printing, "flight.jfr"))["recording"]
    for stack in filter(None, (event["values"]["stackTrace"] for event in recording["events"])):
        if whole := [frame for frame in stack["frames"] if frame["type"] != "Inlined"]:
            methods = stack["frames"][0]["method"], whole[0]["method"]
            yield Methods(*(f"{m['type']['name'].replace('/', '.')}.{m['name']}" for m in methods))


def _our_methods(samples: list[dict[str, Any]]) -> Iterator[Methods]:
    """Yields each sample's methods. A stub is charged to the method that called it."""
    for sample in samples:
        if frames := [frame for frame in sample["stack"] if frame["kind"] == "java"]:
            _, (*_, compiled) = next(groupby(frames, itemgetter("address")))
            yield Methods(frames[0]["symbol"], compiled["symbol"])


def _likeness(view: str, our_methods: list[Methods], their_methods: list[Methods]) -> Figures:
    ours, theirs = (Counter(map(attrgetter(view), each)) for each in (our_methods, their_methods))
    leaders = dict(theirs.most_common(LEADERS))
    gaps = (abs(ours[name] / ours.total() - theirs[name] / theirs.total()) for name in leaders)
    return {
        f"{view} methods: leaders in common": len(leaders.keys() & dict(ours.most_common(LEADERS))),
        f"{view} methods: its leaders among twice as many of ours": len(
            leaders.keys() & dict(ours.most_common(2 * LEADERS))
        ),
        f"{view} methods: the widest gap in share, points": 100 * max(gaps),
    }


def _agreement(version: str, *options: str) -> Figures:
    """Compares perfmapd's shares with Flight Recorder's, of the same rounds of javac."""
    with scratch(), _javac(version, *options) as its:
        with perfmapd("--freq", 499)(its.pid) as recorder, _flight_recorder(its.pid, version, 2):
            _compile_for(its, WARM_SECONDS)
        samples = rows(recorder.path, "samples")
        theirs = list(_flights_methods(version))
    generated = [sample for sample in samples if sample["stack"][0]["kind"] in ("java", "jit")]
    ours = list(_our_methods(generated))
    return {
        "generated code that is named, %": 100 * mean(bool(s["symbol"]) for s in generated),
        "its stacks that are whole, %": 100 * mean(not s["truncated"] for s in generated),
        **_likeness("innermost", ours, theirs),
        **_likeness("compiled", ours, theirs),
    }


def javac(runs: int) -> None:
    rivals = {f"perfmapd, {version}": partial(_agreement, version) for version in VERSIONS}
    detailed = "-XX:+UnlockDiagnosticVMOptions", "-XX:+DebugNonSafepoints"
    rivals["perfmapd, 21, in detail"] = partial(_agreement, "21", *detailed)
    compare(
        f"javac on Apache BCEL, beside Flight Recorder's {LEADERS} leading methods", runs, rivals
    )
