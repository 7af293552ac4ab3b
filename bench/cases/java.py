"""What reading a JVM costs, and how its methods' shares compare with Java Flight Recorder's."""

import json
import os
import time
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from cases.calm import SECONDS, in_pairs, share_of_a_core
from costs import output
from loads import ROOT, TEST_PROGRAMS, Load, running, scratch
from recorders import PERFMAPD, Recorder, Tool, bare, perf, perfmapd, rows
from table import Figures, compare

RATE, VERSIONS = 99, ("17", "21", "25")
LIBRARY = "java.xml"  # of the JDK's own sources: 1,800 files
WARM_ROUNDS, ROUNDS, LEADERS = 6, 4, 10
SAMPLING = "settings=none", "+jdk.ExecutionSample#enabled=true"


def _tool(version: str, name: str) -> Path:
    return PERFMAPD.parents[1] / f"jdks/{version}/bin/{name}"


@contextmanager
def _flight_recorder(
    pid: int, version: str = VERSIONS[-1], period_ms: int = 10
) -> Iterator[Recorder]:
    """It leaves its samples in flight.jfr."""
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


@contextmanager
def _javac(version: str, *options: str) -> Iterator[Load]:
    """It compiles the library once for each order, and is warm."""
    with zipfile.ZipFile(_tool(VERSIONS[1], "java").parents[1] / "lib/src.zip") as sources:
        own = [name for name in sources.namelist() if name.startswith(f"{LIBRARY}/")]
        sources.extractall(".", own)
    Path("files").write_text("\n".join(name for name in own if name.endswith(".java")))
    java = _tool(version, "java"), *options, TEST_PROGRAMS / "java/Compile.java"
    with running(*java, "-nowarn", "-proc:none", "-d", "out", "@files") as process:
        assert process.stdout
        process.stdout.readline()
        its = Load(process)
        for _ in range(WARM_ROUNDS):
            its.do()
        yield its


def _share_on_javac(tool: Tool) -> Figures:
    with scratch(), _javac(VERSIONS[-1]) as its, tool(its.pid) as recorder:
        for _ in range(99):
            its.order()
        shares = {}
        for name, seconds in (("in its first 10 s", SECONDS), ("", 50), ("after a minute", 30)):
            before = recorder.cpu_seconds()
            time.sleep(seconds)
            if name:
                shares[f"share of a core {name}, %"] = (
                    100 * (recorder.cpu_seconds() - before) / seconds
                )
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
    rivals = {name: partial(_share_on_javac, tool) for name, tool in readers.items()}
    compare(f"A warm javac, at {RATE} Hz", runs, rivals)


def _flights_methods(version: str) -> Counter[str]:
    printing = "print", "--json", "--stack-depth", 1, "--events", "jdk.ExecutionSample"
    events = json.loads(output(_tool(version, "jfr"), *printing, "flight.jfr"))["recording"][
        "events"
    ]
    stacks = filter(None, (event["values"]["stackTrace"] for event in events))
    methods = (stack["frames"][0]["method"] for stack in stacks if stack["frames"])
    return Counter(f"{each['type']['name'].replace('/', '.')}.{each['name']}" for each in methods)


def _agreement(version: str, *options: str) -> Figures:
    """Both record the same rounds. Flight Recorder charges a stub to the method that called it."""
    with scratch(), _javac(version, *options) as its:
        with perfmapd("--freq", 499)(its.pid) as recorder, _flight_recorder(its.pid, version, 2):
            for _ in range(ROUNDS):
                its.do()
        samples = rows(recorder.path, "samples")
        theirs = _flights_methods(version)
    generated = [sample for sample in samples if sample["stack"][0]["kind"] in ("java", "jit")]
    callers = (
        [f["symbol"] for f in sample["stack"] if f["kind"] == "java"] for sample in generated
    )
    ours = Counter(names[0] for names in callers if names)
    leaders = [name for name, _ in theirs.most_common(LEADERS)]
    shares = [(ours[name] / ours.total(), theirs[name] / theirs.total()) for name in leaders]
    if os.environ.get("SHOW"):
        for k in dict.fromkeys([k for k, _ in theirs.most_common(12) + ours.most_common(12)]):
            print(f"{theirs[k] / theirs.total():6.1%} {ours[k] / ours.total():6.1%} {k}")
    return {
        "generated code that is named, %": 100
        * sum(bool(s["symbol"]) for s in generated)
        / len(generated),
        "its stacks that are whole, %": 100
        * sum(not s["truncated"] for s in generated)
        / len(generated),
        "its leaders that are among ours": len({*leaders} & {*dict(ours.most_common(LEADERS))}),
        "their widest difference in share, points": 100 * max(abs(a - b) for a, b in shares),
    }


def javac(runs: int) -> None:
    rivals = {f"perfmapd, {version}": partial(_agreement, version) for version in VERSIONS}
    detailed = "-XX:+UnlockDiagnosticVMOptions", "-XX:+DebugNonSafepoints"
    rivals["perfmapd, 21, in detail"] = partial(_agreement, "21", *detailed)
    compare(f"javac on {LIBRARY}, beside Flight Recorder's {LEADERS} leading methods", runs, rivals)
