"""A stack that is called complete lacks no caller, in code that has no .eh_frame."""

import os
import shutil
import sys

import pytest

from frame_shapes import names_in
from harness import NO_PROBE, PROGRAMS, output, require, require_program

RUNTIMES = PROGRAMS / "runtimes"


def chains(samples, expected):
    """Gives each sample's expected frames, outermost first, and whether it is truncated."""
    found = [([n for n in reversed(names_in(s)) if n in expected], s["truncated"]) for s in samples]
    return [(names, is_truncated) for names, is_truncated in found if names]


def assert_no_caller_is_missing(found, expected, min_complete):
    for names, is_truncated in found:
        start = expected.index(names[0]) if is_truncated else 0
        assert names == expected[start : start + len(names)]
    assert sum(not is_truncated for _, is_truncated in found) >= min_complete * len(found)
    assert len(found) > 100


def generated(record, tmp_path, expected, *more):
    require(os.uname().machine == "x86_64", "needs x86_64")
    command = sys.executable, "-S", PROGRAMS / "jit/jit_frames.py", 0.6, ",".join(expected), *more
    recorder = record(*NO_PROBE, "--freq", 2999, "--", *command, cwd=tmp_path).wait()
    return chains(recorder.ask("samples"), expected)


@pytest.mark.parametrize(
    "chain",
    [
        "framed1 looping framed2 framed3 leaf",
        "framed looping unframed1 unframed2 leaf",
        "framed looping clobbering1 unframed clobbering2 leaf",
        "looping unframed late_linking1 late_linking2 framed leaf",
    ],
)
def test_generated_code_is_unwound_from_any_instruction(record, tmp_path, chain):
    found = generated(record, tmp_path, expected := chain.split())
    assert_no_caller_is_missing(found, expected, min_complete=0.99)
    assert {names[-1] for names, _ in found} >= set(expected[2:])


def test_a_generated_frame_that_cannot_be_read_ends_the_stack(record, tmp_path):
    found = generated(record, tmp_path, expected := ["framed", "opaque", "looping", "leaf"])
    assert_no_caller_is_missing(found, expected, min_complete=0)
    assert {(names[0], is_cut) for names, is_cut in found if "leaf" in names} == {("opaque", True)}


def test_a_jitdumps_unwind_record_crosses_a_frame_that_cannot_be_read(record, tmp_path):
    expected = ["framed", "opaque", "looping", "leaf"]
    found = generated(record, tmp_path, expected, "with-records")
    assert_no_caller_is_missing(found, expected, min_complete=0.99)


@pytest.mark.parametrize("flags", [(), ("-buildmode=pie",)], ids=["plain", "pie"])
def test_a_go_leaf_with_no_frame_keeps_its_caller(record, tmp_path, flags):
    require_program("go")
    shutil.copy(RUNTIMES / "leaves.go", tmp_path)
    output("go", "build", *flags, "leaves.go", cwd=tmp_path)
    samples = record(*NO_PROBE, "--freq", 2999, "--", tmp_path / "leaves").wait().ask("samples")
    expected = ["runtime.main", "main.main", "main.looper", "main.small", "main.leaf"]
    assert_no_caller_is_missing(chains(samples, expected), expected, min_complete=0.9)
    copying = [names_in(s) for s in samples if s["symbol"] == "runtime.memmove"]
    assert {names[1] for names in copying if names[2:3] == ["main.main"]} == {"main.copier"}
    assert not any(names[1:2] == ["main.main"] for names in copying)
    assert all(not s["truncated"] for s in samples if "main.copier" in names_in(s)[:2])
