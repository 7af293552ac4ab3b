"""The installed JDKs, and how to judge the stacks of programs/java/Scenes.java."""

from collections import Counter
from itertools import takewhile

from cpython import held
from harness import BIN, PROGRAMS, require, rows_of

VERSIONS, UNKNOWN_VERSION = ("17", "21", "25"), "23"
SOURCES = PROGRAMS / "java"
USUAL_SCENES = (
    *("chain", "virtual", "deep", "indirect", "compress"),
    *("read", "copy", "allocate", "attempt"),
)


def tool(version, name="java"):
    path = BIN.parent / f"jdks/{version}/bin/{name}"
    require(path.exists(), f"needs JDK {version}")
    return path


def java_frames(sample):
    """Lists each one's name and line, from the root."""
    frames = (frame for frame in reversed(sample["stack"]) if frame["kind"] == "java")
    return [(frame["symbol"], frame["line"]) for frame in frames]


def _own(frames):
    """Leaves out the adapters of method handles, which the JVM replaces as it goes."""
    kept = [frame for frame in frames if not frame[0].startswith("java.lang.invoke.")]
    while kept and not kept[-1][0].startswith("Scenes"):  # and the library, below the program
        kept.pop()
    return [(name, max(line or 0, 0)) for name, line in kept]


def _fits(frames, truth, start):
    """Says whether the frames are the truth's from there on. The innermost may be on any line."""
    there = truth[start : start + len(frames)]
    return there[:-1] == frames[:-1] and [f[0] for f in there] == [f[0] for f in frames]


def verdict(sample, truth):
    """Gives "whole", "truncated", "unnamed" if a method has no name, or "wrong"."""
    if sample["truncated"] and sample["stack"] and not sample["stack"][-1]["symbol"]:
        sample = sample | {"stack": sample["stack"][:-1]}  # its method may be beyond the copy
    if any(f["kind"] in ("java", "jit") and not f["symbol"] for f in sample["stack"]):
        named = {name for name, _ in _own([frame for frame in java_frames(sample) if frame[0]])}
        is_right = named <= {name for stack in truth["stacks"] for name, _ in stack}
        return "unnamed" if is_right else "wrong"
    frames, stacks = _own(java_frames(sample)), [_own(stack[::-1]) for stack in truth["stacks"]]
    if sample["truncated"]:
        places = ((stack, start) for stack in stacks for start in range(len(stack)))
        return "truncated" if any(_fits(frames, *place) for place in places) else "wrong"
    return "whole" if frames and any(_fits(frames, stack, 0) for stack in stacks) else "wrong"


def assert_whole(samples, truths, least=50, share=0.95):
    """No stack is wrong, and that share is whole, with most in each scene. Samples need lines."""
    verdicts = {truth["scene"]: Counter() for truth in truths}
    for sample, truth in held(samples, truths):
        verdicts[truth["scene"]][found := verdict(sample, truth)] += 1
        frames = [(frame["symbol"], frame["line"]) for frame in sample["stack"]]
        assert found != "wrong", (truth["scene"], frames)
    overall = sum(verdicts.values(), Counter())
    assert overall["whole"] >= share * overall.total(), verdicts
    for counts in verdicts.values():
        assert counts["whole"] >= max(least, (share - 0.15) * counts.total()), verdicts


def play_scenes(process, recorder):
    """Plays the scenes between two of "wait", and returns their truths. The JVM is still there."""
    assert process.stdout.readline() == "{}\n"
    recorder.begun().ask("report")  # which waits for the binaries
    print(end="x", file=process.stdin, flush=True)
    return rows_of("".join(takewhile(lambda line: line != "{}\n", process.stdout)))
