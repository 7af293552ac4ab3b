"""The installed versions of CPython, and how to judge the stacks of programs/python."""

import re
from collections import Counter, defaultdict
from pathlib import Path

from harness import BIN, PIPES, PROGRAMS, require, rows_of

VERSIONS = "3.9", "3.10", "3.11", "3.12", "3.13", "3.14"
SYSTEM = Path("/usr/bin/python3")
SCENES, CHURN = PROGRAMS / "python/scenes.py", PROGRAMS / "python/churn.py"
USUAL_SCENES = (
    *("method", "callback", "without_gil", "generator", "coroutine"),
    *("deep", "deep_through_c", "any_script", "replaced", "children"),
)
EVALUATOR = "_PyEval_EvalFrameDefault"


def cpython(version):
    python = BIN.parent / f"pythons/{version}/bin/python{version}"
    require(python.exists(), f"needs Python {version}")
    return python


def scenes(python, seconds, *names):
    """Gives the command, which waits for a line before it begins."""
    return *(python if isinstance(python, tuple) else [python]), SCENES, seconds, "wait", *names


def let_play(process, recorder):
    """Waits until the recorder has met the program, lets it go on, and returns its truths."""
    assert process.stdout.readline() == "{}\n"
    recorder.begun().ask("report")  # which waits for the binaries
    return rows_of(process.communicate("\n")[0])


def record_scenes(record, python, seconds, *names, flags=(), **options):
    run = record(*flags, "--", *scenes(python, seconds, *names), **PIPES, **options)
    truths = let_play(run.process, run)
    return run.wait(), truths


def python_frames(sample):
    frames = (frame for frame in sample["stack"] if frame["kind"] == "python")
    return [[frame["symbol"], frame["path"], frame["line"]] for frame in frames]


def held(samples, truths):
    """Yields each sample that was taken while a scene held, with that scene's truth."""
    by_thread = defaultdict(list)
    for truth in truths:
        by_thread[truth["tid"]].append(truth)
    for sample in samples:
        for truth in by_thread[sample["tid"]]:
            if truth["since_ns"] < sample["time_ns"] < truth["until_ns"]:
                yield sample, truth


def assert_whole(samples, truths, least=10):
    """No stack is wrong, and 99% are whole. Samples must have been asked for with lines."""
    whole, lacking = Counter(), Counter()
    for sample, truth in held(samples, truths):
        if frames := python_frames(sample):
            *work, (holder, _, _) = frames[: -len(truth["stack"])]
            assert (holder, frames[len(work) + 1 :]) == ("hold", truth["stack"]), truth["scene"]
            assert all(re.fullmatch(r"count|.*<lambda>", name) for name, _, _ in work), work
        (whole if frames else lacking)[truth["scene"]] += 1
    assert all(whole[truth["scene"]] >= least for truth in truths), (whole, lacking)
    assert lacking.total() <= 0.01 * whole.total(), (whole, lacking)


def assert_calls_are_real(samples, least):
    """Each call in a stack of churn.py is one that its line makes, and 99% of samples have one."""
    calls = [re.search(r"# calls (\w+)|$", line)[1] for line in CHURN.read_text().splitlines()]
    stacks = list(map(python_frames, samples))
    main = ["main", str(CHURN)]
    running = [n for n, stack in enumerate(stacks) if any(f[:2] == main for f in stack)]
    stacks = stacks[running[0] : running[-1] + 1]
    for stack in filter(None, stacks):
        assert stack[-1][:2] == ["<module>", str(CHURN)], stack
        for (callee, _, _), (_, _, line) in zip(stack, stack[1:]):  # noqa: B905, RUF007
            assert callee.rpartition(".")[2] == calls[line - 1], stack
    assert sum(map(bool, stacks)) >= max(0.99 * len(stacks), least)
