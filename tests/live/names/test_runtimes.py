"""Real runtimes, each on a program with a known hot function."""

import re
import tempfile
from collections import Counter
from pathlib import Path

import pytest

from harness import (
    PROGRAMS,
    perfmapctl,
    prepare_runtime,
    remove_perf_maps,
    require_root,
)

SCRIPT = PROGRAMS / "runtimes/run"


@pytest.fixture
def play(record, public):
    require_root()

    def play(case):
        (folder := Path(tempfile.mkdtemp(dir=public))).chmod(0o777)
        prepare_runtime(case, folder)
        recorder = record("--freq", 2999, "--", SCRIPT, "play", case, cwd=folder).wait()
        remove_perf_maps(recorder)
        return recorder

    return play


def in_generated_code(recorder):
    """Lists the samples in generated code, of the process that has the most."""
    every = recorder.ask("samples", "--lines")
    samples = [s for s in every if s["path"] == "" or s["stack"][0]["kind"] in ("java", "jit")]
    ((pid, _),) = Counter(sample["pid"] for sample in samples).most_common(1)
    return [sample for sample in samples if sample["pid"] == pid]


@pytest.mark.parametrize(
    ("case", "source", "hottest"),
    [
        ("node-map", "perf-map", r"\w+:\*hotFunction .*hot\.js:1:21"),
        ("node-dump", "jitdump", r"\w+:\*hotFunction .*hot\.js:1:21"),
        ("java-exit", "jvm", r"Hot\.hotFunction"),
        ("python", "perf-map", r"py::hot_function:.*hot\.py"),
        ("postgres", "jitdump", r"evalexpr_\d+_\d+"),
        ("php", "perf-map", r"TRACE-\d+\$hotFunction\$\d+"),
        ("erlang", "jitdump", r"hot:hot_function/2"),
        ("wasmtime-dump", "jitdump", r".*hot_function"),
        ("wasmtime-map", "perf-map", r".*hot_function"),
        ("wasmtime-plain", "anon-elf", r".*(hot_function|function\[0\])"),
    ],
)
@pytest.mark.slow
def test_jit_code_is_named(play, case, source, hottest):
    samples = in_generated_code(recorder := play(case))
    names = Counter((sample["symbol"], sample["source"]) for sample in samples)
    ((symbol, its_source), _), *_ = names.most_common()
    assert re.fullmatch(hottest, symbol or ""), names
    assert its_source == source
    assert names[None, None] <= 0.01 * len(samples), names
    assert recorder.status()["refused_jit_files"] == 0
    if case == "node-dump":
        leaves = (sample["stack"][0] for sample in samples if sample["symbol"] == symbol)
        # Some versions of node write damaged records, which give no lines.
        assert {leaf["file"] for leaf in leaves} <= {str(SCRIPT.with_name("hot.js")), None}


@pytest.mark.parametrize(
    ("case", "flag"),
    [
        ("node-plain", "--perf-basic-prof"),
        ("postgres-plain", "jit_profiling_support"),
    ],
)
@pytest.mark.slow
def test_report_says_which_flag_would_name_jit_code(play, case, flag):
    recorder = play(case)
    assert {sample["symbol"] for sample in in_generated_code(recorder)} == {None}
    assert flag in recorder.log
    assert flag in perfmapctl(*recorder.where(), "report").stderr
