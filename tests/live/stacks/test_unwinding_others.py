"""--call-graph dwarf, on programs that we did not build. With -s it prints the shares."""

import os
import re
import shutil
import subprocess
import sys
from bisect import bisect_left
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from cpython import cpython
from frame_shapes import OMITTING
from harness import (
    NO_PROBE,
    NOBODY,
    PROGRAMS,
    as_user,
    output,
    prepare_runtime,
    remove_perf_maps,
    require_program,
    require_root,
)

RUNTIMES = PROGRAMS / "runtimes"
STACK_SIZE = 32768
KERNEL_ADDRESS = r"(?!f{16})f{4}\w{12}"  # all ones is where perf has lost its way
# It takes the CPU from the program at any instruction, and both recorders sample that switch.
INTERRUPTER = """
import os, time
os.sched_setaffinity(0, {0})
os.nice(-20)
while True: time.sleep(0.0007)
"""
PYTHON = """
import decimal, json, re, threading, zlib
def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
def work():
    for _ in range(30):
        rows = json.loads(json.dumps([{"a": i, "b": [str(i)] * 5} for i in range(2000)]))
        text = re.sub(r"\\d+", lambda m: m[0][::-1], repr(sorted(rows, key=lambda r: -r["a"])))
        fib(20), zlib.compress(text.encode()), decimal.Decimal(2).sqrt()
work(); threading.Thread(target=work).start()
"""
SQL = """
CREATE TABLE t AS SELECT i, md5(i::text) h, i % 97 g FROM generate_series(1, 100000) i;
CREATE INDEX ON t (h);
SELECT count(*), sum(a.i::numeric / 7) FROM t a JOIN t b USING (h) WHERE a.h ~ '^[0-9a-c]+.*f';
"""


@pytest.fixture
def program(request, build, open_folder):
    open_folder.chmod(0o777)
    if request.param == "qsort":
        return build("frames.c", *OMITTING), "qsort,thread", 0.4
    if request.param == "python3":
        return "/usr/bin/python3", "-c", PYTHON
    if request.param == "xz":
        require_program("xz")
        (data := open_folder / "data").write_bytes(Path(sys.executable).read_bytes()[:1_500_000])
        return "xz", "--stdout", "--threads=2", "--block-size=500K", data
    prepare_runtime("postgres", open_folder)
    postgres = max(Path("/usr/lib/postgresql").glob("*/bin/postgres"))
    return postgres, "--single", "-F", "-D", "data", "-c", "jit=off", "postgres"


def perfs_stacks(data):
    """Lists, by thread, each sample's time and its user frames as a path and an offset."""
    script = (
        "perf",
        "script",
        "-f",
        "--no-inline",
        "--ns",
        "--max-stack",
        1024,
        "-F",
        "tid,time,ip,dso",
    )
    found = defaultdict(list)
    for head, *lines in map(str.splitlines, output(*script, "-i", data).strip().split("\n\n")):
        tid, stamp = head.replace(":", "").replace(".", "").split()[:2]
        frames = [re.fullmatch(r"\s*(\w+) \((.*)\)", line).groups() for line in lines]
        users = [(path, int(at, 16)) for at, path in frames if not re.fullmatch(KERNEL_ADDRESS, at)]
        found[int(tid)].append((int(stamp), users))
    return found


def is_same(ours, perfs):
    """Compares two stacks. perf gives a caller's address within its call, and as an offset."""
    return len(ours) == len(perfs) and all(
        os.path.basename(frame["path"]) == os.path.basename(path)
        and (int(frame["address"], 16) - offset) % 4096 <= 1
        for frame, (path, offset) in zip(ours, perfs, strict=True)
    )


@pytest.mark.parametrize("program", ["qsort", "python3", "postgres", "xz"], indirect=True)
def test_stacks_are_complete_and_agree_with_perfs(request, record, spawn, program, open_folder):
    require_root()
    require_program("perf")
    spawn(sys.executable, "-S", "-c", INTERRUPTER)
    perf = "perf", "record", "-N", "-B", "-k", "mono", "-e", "cs", "-c", 1, "-m", "16M"
    perf += "--call-graph", f"dwarf,{STACK_SIZE}", "-o", (data := open_folder / "perf.data")
    ours = "--event", "cs", "--period", 1, "--call-graph", "dwarf", "--stack-size", STACK_SIZE
    # perf is misled by the libraries of an earlier program, so it must start this one itself.
    caps = (f"--{kind}-caps=+perfmon,+ipc_lock" for kind in ("inh", "ambient"))
    command = "taskset", "-c", 0, *as_user(NOBODY, *caps, *perf, "--", *program)
    (sql := open_folder / "sql").write_text(SQL)
    with sql.open() as text:
        streams = {"stdin": text, "stdout": subprocess.DEVNULL}
        recorder = record(*NO_PROBE, *ours, "--", *command, cwd=open_folder, **streams).wait()
    perfs, ends, pairs = perfs_stacks(data), Counter(), []
    for sample in recorder.ask("samples"):
        theirs = perfs.get(sample["tid"], [])
        at = bisect_left(theirs, (sample["time_ns"] - 100_000,))
        near = [s for s in theirs[at : at + 9] if s[0] < sample["time_ns"] + 100_000]
        if near:
            ends[sample["truncation"] or sample["truncated"]] += 1
        if len(near) == 1:
            users = [frame for frame in sample["stack"] if int(frame["address"], 16) < 1 << 63]
            pairs.append((users, sample["truncated"], near[0][1]))
    # Where a thread's stacks end is taken from perf: it is where most of its own do.
    outermost = Counter(theirs[-1] for *_, theirs in pairs if theirs)
    entries = {end for end, count in outermost.items() if count > 50 and end[0] != "[unknown]"}
    complete = [(ours, perfs) for ours, _, perfs in pairs if perfs and perfs[-1] in entries]
    differing = [pair for pair in complete if not is_same(*pair)]
    fitting = ends.total() - ends["too_deep"] - ends["not_copied"]
    print(f"\n{request.node.name}: {dict(ends)}; {len(differing)} of {len(complete)} differ")
    assert ends[False] >= 0.99 * fitting > 0.8 * ends.total()
    assert len(complete) > 200
    assert len(differing) <= 2, differing[0]  # two switches may be taken for one


def complete_stacks(recorder, pattern):
    """Lists the complete stacks that match a pattern, and checks that 98% of matches are."""
    samples = recorder.ask("samples")
    stacks = [(" < ".join(str(f["symbol"]) for f in s["stack"]), s["truncated"]) for s in samples]
    ends = [(stack, is_truncated) for stack, is_truncated in stacks if re.search(pattern, stack)]
    complete = [stack for stack, is_truncated in ends if is_truncated is False]
    assert len(complete) >= 0.98 * len(ends) > 50
    return complete


def test_node_has_javascript_and_native_frames_in_one_stack(record, tmp_path):
    require_program("node")
    script = """
        function pack(data) { return require("zlib").deflateSync(data).length }
        const data = require("fs").readFileSync(process.execPath).subarray(0, 200000);
        for (const end = Date.now() + 600; Date.now() < end;) pack(data)"""
    node = "node", "--perf-basic-prof", "--interpreted-frames-native-stack", "-e", script
    recorder = record(*NO_PROBE, "--freq", 499, "--", *node, cwd=tmp_path).wait()
    remove_perf_maps(recorder)
    for stack in complete_stacks(recorder, "deflate.* < .*DoThreadPoolWork"):
        assert re.search(r"deflate.* < \w+:.?pack .* < node::Start < .* < _start$", stack)


def test_pythons_stubs_are_crossed(record):
    python = cpython("3.12")
    script = PYTHON + "import time\nwhile time.process_time() < 1.5: work()"
    recorder = record(*NO_PROBE, "--freq", 999, "--", python, "-X", "perf", "-c", script).wait()
    remove_perf_maps(recorder)
    assert all("py::work" in stack for stack in complete_stacks(recorder, "py::fib"))


def test_go_is_followed_to_the_start_of_its_goroutine(record, tmp_path):
    require_program("go")
    shutil.copy(RUNTIMES / "hot.go", tmp_path)
    output("go", "build", "hot.go", cwd=tmp_path)
    recorder = record(*NO_PROBE, "--freq", 499, "--", tmp_path / "hot").wait()
    for stack in complete_stacks(recorder, "^main.hotFunction"):
        assert re.search(r"hotFunction < main.main < runtime.main < runtime.goexit[\w.]*$", stack)
