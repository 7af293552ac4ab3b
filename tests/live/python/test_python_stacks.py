"""Python's frames, in programs that know their own stacks."""

import re
import shutil
from collections import Counter
from itertools import dropwhile

import pytest

from cpython import (
    CHURN,
    EVALUATOR,
    SCENES,
    SYSTEM,
    USUAL_SCENES,
    VERSIONS,
    assert_calls_are_real,
    assert_whole,
    cpython,
    held,
    python_frames,
    record_scenes,
)
from harness import PIPES, PROGRAMS, PUNCTUAL_SEGMENTS, remove_perf_maps, require_root, rows_of
from perfmapd.runtimes.python.builds import layouts


@pytest.fixture(autouse=True)
def _root():
    require_root()


@pytest.fixture(params=["system", *VERSIONS])
def python(request):
    return SYSTEM if request.param == "system" else cpython(request.param)


def outline(sample):
    """Gives the stack from its root: the name of each Python frame, or else its kind's initial."""
    frames = reversed(sample["stack"])
    words = (f["symbol"].split(".")[-1] if f["kind"] == "python" else f["kind"][0] for f in frames)
    return " ".join(words)


def out_of_order(samples, order):
    """Lists the outlines that do not match this pattern."""
    return [words for words in map(outline, samples) if not re.fullmatch(order, words)]


def test_each_scene_has_its_whole_stack_in_true_order(record, python):
    run, truths = record_scenes(record, python, 0.1, *USUAL_SCENES)
    samples = run.ask("samples", "--lines")
    assert_whole(samples, truths)

    unwound = [(s, t["scene"]) for s, t in held(samples, truths) if s["truncated"] is False]
    called_back = [s for s, scene in unwound if scene == "callback"]
    in_kernel = [s for s in called_back if re.search("<lambda>.* k$", outline(s))]
    reading = [s for s in in_kernel if "vfs_read" in {frame["symbol"] for frame in s["stack"]}]
    callers = r"(n )+<module> (n )*callback (n )+key (n )*hold (n )*<lambda> "
    assert reading
    assert out_of_order(reading, callers + "(n )+(k ?)+") == []
    # An interrupt enters the kernel straight from the lambda's own bytecode.
    assert out_of_order(in_kernel, callers + "(n )*(k ?)+") == []
    in_zlib = [s for s, _ in unwound if "deflate" in {frame["symbol"] for frame in s["stack"]}]
    assert len({sample["tid"] for sample in in_zlib}) == 3
    evaluators = [s for s, _ in unwound if EVALUATOR in {f["symbol"] for f in s["stack"]}]
    assert len(evaluators) <= 0.01 * len(unwound)


@pytest.mark.slow
def test_no_call_is_made_up_while_frames_come_and_go(record, python):
    run = record("--freq", 4999, "--", python, CHURN, 1).wait()
    assert_calls_are_real(run.ask("samples", "--lines"), least=2000)


@pytest.mark.parametrize("flags", [("--stack-size", "1K"), ("--call-graph", "fp")])
@pytest.mark.parametrize("version", ["3.9", "3.13"])
@pytest.mark.slow
def test_python_is_whole_however_short_the_native_stack(record, version, flags):
    run, truths = record_scenes(record, cpython(version), 0.1, "deep_through_c", flags=flags)
    samples = run.ask("samples", "--lines", "--frames", "python")
    assert_whole(samples, truths)
    assert not any(sample["truncated"] for sample, _ in held(samples, truths))
    assert "[truncated]" not in {row["path"] for row in run.ask("report", "--frames", "python")}
    # Where C is missing between two frames, neither passes for the other's caller.
    assert "[truncated]" in {row["path"] for row in run.ask("report") if row["total_share"] > 0.2}
    stacks = [sample["stack"] for sample, _ in held(run.ask("samples"), truths)]
    past_gaps = [list(dropwhile(lambda f: f["path"] != "[truncated]", s))[1:] for s in stacks]
    assert sum(map(bool, past_gaps)) > 0.9 * len(stacks)
    assert {frame["kind"] for frames in past_gaps for frame in frames} == {"python"}
    for sample in run.ask("samples", "--frames", "native"):
        assert "[truncated]" not in {frame["path"] for frame in sample["stack"]}


def test_a_stack_that_is_too_deep_keeps_its_innermost_frames_and_says_so(record):
    run, (truth,) = record_scenes(record, cpython("3.12"), 0.1, "too_deep")
    samples = [s for s, _ in held(run.ask("samples", "--lines", "--frames", "python"), [truth])]
    for sample in samples:
        frames = [frame for frame in python_frames(sample) if frame[0].startswith("level_")]
        assert frames == truth["stack"][: len(frames)]
        assert sample["truncation"] == "too_deep"
    assert max(len(sample["stack"]) for sample in samples) >= 900
    lost = run.status()["lost_python_stacks"]
    assert lost["too_deep"] + lost["no_room"] >= len(samples) > 10
    assert "[truncated]" in {row["path"] for row in run.ask("report", "--frames", "python")}


def test_a_thread_is_found_among_hundreds(record):
    run, truths = record_scenes(record, SYSTEM, 0.1, "crowd")
    assert_whole(run.ask("samples", "--lines"), truths)


def test_a_subinterpreter_is_shown_above_the_one_that_runs_it(record):
    run, _ = record_scenes(record, cpython("3.13"), 0.2, "subinterpreter")
    outlines = [words for words in map(outline, run.ask("samples")) if "within" in words]
    order = r".*<module> subinterpreter hold <lambda> (n )*<module> within.*"
    assert len(outlines) > 50
    assert all(re.fullmatch(order, words) for words in outlines), outlines


def test_each_segment_has_its_own_names_and_needs_no_file(record, tmp_path):
    run, truths = record_scenes(record, SYSTEM, 2, "generator", prefix=PUNCTUAL_SEGMENTS)
    segments = sorted((run.state / "segments").iterdir())
    for segment in segments[: len(segments) // 2]:
        shutil.rmtree(segment)
    shutil.rmtree(run.state / "binaries")
    assert len(segments) > 3
    assert_whole(run.ask("samples", "--lines"), truths[1:])


def test_the_stubs_of_x_perf_do_not_double_the_frames(record):
    python = cpython("3.12"), "-X", "perf"
    run, truths = record_scenes(record, python, 0.2, "callback", "generator")
    remove_perf_maps(run)
    samples = run.ask("samples", "--lines")
    assert_whole(samples, truths)
    assert run.status()["jit_functions"] > 0
    callers = (frame for sample, _ in held(samples, truths) for frame in sample["stack"][1:])
    assert "jit" not in {frame["kind"] for frame in callers}


def test_corrupt_memory_costs_those_stacks_and_is_counted(record):
    offsets = (layouts()[10]["fixed"][m] for m in ("frame_previous", "frame_code", "code_name"))
    run = record("--", cpython("3.10"), PROGRAMS / "python/corrupt.py", *offsets, **PIPES)
    run.begun().ask("report")
    harms = rows_of(run.process.communicate("\n")[0])
    samples, found = run.wait().ask("samples", "--lines"), {}
    for harm in harms:
        own = [s for s in samples if harm["since_ns"] < s["time_ns"] < harm["until_ns"]]
        found[harm["harm"]] = Counter(tuple(f[0] for f in python_frames(s)) for s in own)
    assert set(found.pop("none")) == {("spin", "victim", "<module>")}
    assert {harm: set(stacks) for harm, stacks in found.items()} == {h: {()} for h in found}
    lost = run.status()["lost_python_stacks"]
    assert min(lost["half_built"], lost["unreadable"]) > 50
    assert lost["half_built"] + lost["unreadable"] >= sum(c.total() for c in found.values())


def test_a_flood_of_names_is_bounded_and_none_is_wrong(record):
    run, truths = record_scenes(record, cpython("3.13"), 0.8, "method", "flood")
    samples = run.ask("samples", "--lines", "--frames", "python")
    for sample, truth in held(samples, truths):
        frames = [f for f in python_frames(sample) if f[0] not in ("count", "hold")]
        assert frames == truth["stack"][: len(frames)]
        assert sample["truncated"] == (frames != truth["stack"])
    assert run.status()["lost_python_stacks"]["no_room"] > 100
    names = {frame["symbol"] for sample in samples for frame in sample["stack"]}
    assert 3 << 20 < sum(map(len, names)) < 5 << 20
    # A function keeps its name when the room runs out. One first seen after that has none.
    late = [sample for sample, _ in held(samples, truths)][-100:]
    assert sum(str(SCENES) in {frame["path"] for frame in s["stack"]} for s in late) >= 95
