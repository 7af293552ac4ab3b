"""Java's frames, in programs that know their own stacks."""

import re
import shutil
import zipfile
from collections import Counter

import pytest

from cpython import held, let_play
from harness import (
    NO_PROBE,
    NOBODY,
    PIPES,
    as_user,
    ask_directory,
    in_own_pid_namespace,
    rows_of,
)
from hotspot import USUAL_SCENES, VERSIONS, assert_whole, java_frames, play_scenes, tool, verdict


@pytest.fixture
def play(record, classes):
    def play(version, seconds, *scenes, options=(), flags=()):
        java = tool(version), *options, *classes, "Scenes", seconds
        run = record("--freq", 999, *flags, "--", *java, "wait", *scenes, "wait", **PIPES)
        truths = play_scenes(run.process, run)
        samples = run.ask("samples", "--lines")
        run.process.communicate()
        return run.wait(), samples, truths

    return play


def outline(sample):
    """Gives the stack from its root: the name of each Java frame, or else its kind's initial."""
    frames = reversed(sample["stack"])
    words = ((f["symbol"] or "?") if f["kind"] == "java" else f["kind"][0] for f in frames)
    return " ".join(word.split(".")[-1] for word in words)


@pytest.mark.parametrize("version", VERSIONS)
def test_each_scene_has_its_whole_stack_from_cold_and_through_a_collection(play, version):
    run, samples, truths = play(version, 0.5, *USUAL_SCENES)
    assert_whole(samples, truths)

    def outlines(symbol):
        own = (s for s, truth in held(samples, truths) if verdict(s, truth) == "whole")
        return {outline(s) for s in own if symbol in {frame["symbol"] for frame in s["stack"]}}

    entry = r"(n )+j run play act "
    for symbol, order in (
        ("vfs_read", r"read read readBytes (n )+(k ?)+"),
        ("Java_java_util_zip_Deflater_deflateBytesBytes", r"compress (deflate\w* )+(n ?)+(k ?)*"),
        ("Scenes.inner", r"chain middle inner.*"),
    ):
        assert outlines(symbol)
        assert [words for words in outlines(symbol) if not re.fullmatch(entry + order, words)] == []
    # By its end the chain has been compiled into one method.
    chains = [s["stack"] for s, truth in held(samples, truths) if truth["scene"] == "chain"]
    ends = ({f["symbol"]: f["address"] for f in stack} for stack in chains[-50:])
    assert sum(end.get("Scenes.count", 0) == end.get("Scenes.chain") for end in ends) > 25
    paths = {(f["symbol"], f["path"]) for sample in samples for f in sample["stack"]}
    assert ("Scenes.count", "Scenes.java") in paths
    assert ("java.util.zip.Deflater.deflate", "java/util/zip/Deflater.java") in paths
    assert run.status()["java_stacks"] > 1000


@pytest.mark.parametrize(
    ("version", "options", "flags"),
    [
        ("21", ["-Xint"], ()),
        ("17", ["-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData"], ()),
        ("25", ["-XX:+UseZGC", "-XX:+PreserveFramePointer"], ()),
        ("25", ["-XX:+UnlockDiagnosticVMOptions", "-XX:+DebugNonSafepoints"], ()),
        ("17", [], (*NO_PROBE, "--stack-size", "60K")),
    ],
)
@pytest.mark.slow
def test_stacks_are_whole_under_other_collectors_and_compilers(play, version, options, flags):
    _, samples, truths = play(version, 0.4, "virtual", "deep", options=options, flags=flags)
    assert_whole(samples, truths, share=0.9)


def test_a_stack_that_is_too_deep_keeps_its_innermost_frames_and_says_so(play):
    run, samples, truths = play("17", 0.7, "deep", options=["-Xint"], flags=("--stack-size", "8K"))
    deep = [(s, truth) for s, truth in held(samples, truths) if s["symbol"] == "Scenes.count"]
    deep = [each for each in deep if verdict(*each) != "unnamed"]
    assert {(verdict(*each), each[0]["truncation"]) for each in deep} == {("truncated", "too_deep")}
    assert min(len(java_frames(sample)) for sample, _ in deep) > 50
    assert run.status()["lost_java_stacks"]["too_deep"] >= len(deep) > 20
    assert "[truncated]" in {row["path"] for row in run.ask("report", "--frames", "java")}


@pytest.mark.parametrize(("call_graph", "callers"), [("fp", "play act "), ("none", "")])
def test_stacks_that_are_not_unwound_are_named(play, call_graph, callers):
    options, flags = ["-XX:+PreserveFramePointer"], ("--call-graph", call_graph)
    _, samples, truths = play("21", 0.6, "chain", options=options, flags=flags)
    late = Counter(outline(sample) for sample, _ in list(held(samples, truths))[-100:])
    ((words, count),) = late.most_common(1)
    assert words.endswith(f"{callers}chain middle inner count")
    assert count > 70


def test_a_running_jvm_of_another_user_is_read_and_keeps_its_names_when_it_is_killed(
    record, spawn, classes, public
):
    java = as_user(NOBODY, tool("17").resolve(), *classes)
    jvm = spawn(*java, "Scenes", 0.5, "chain", "wait", "chain", "deep", "wait", cwd="/", **PIPES)
    assert "{}\n" in jvm.stdout  # which reads up to the first wait
    run = record("--pid", jvm.pid, "--freq", 999).begun()
    print(end="x", file=jvm.stdin, flush=True)
    truths = rows_of(jvm.stdout.readline() + jvm.stdout.readline())
    jvm.kill()
    shutil.rmtree(run.wait().state / "binaries")
    assert_whole(run.ask("samples", "--lines"), truths, share=0.85)


def test_the_whole_machine_has_a_jvm_in_a_container(tmp_path, classes):
    script = f"""
        mkdir upper work root
        perfmapd --state-dir state --socket socket --freq 999 2>log &
        until [ -e socket ]; do kill -0 $!; sleep 0.1; done
        (sleep 1; perfmapctl --socket socket report >/dev/null; printf x; sleep 1.5) |
            unshare --mount --pid --fork --mount-proc sh -ec '
                mount -t overlay none root \\
                    -o lowerdir={tool("25").resolve().parents[1]},upperdir=upper,workdir=work
                root/bin/java {" ".join(map(str, classes))} Scenes 0.5 wait deep wait'
        kill $! && wait $!
    """
    _, truth, _ = rows_of(in_own_pid_namespace(script, tmp_path))
    samples = ask_directory(tmp_path / "state", "samples", "--lines", "--comm", "deep")
    assert_whole(samples, [truth | {"tid": samples[-1]["tid"]}])


@pytest.mark.slow
def test_nearly_all_of_javacs_generated_code_is_named(record, classes, tmp_path):
    with zipfile.ZipFile(tool("21").parents[1] / "lib/src.zip") as sources:
        own = [name for name in sources.namelist() if name.startswith("java.net.http/")]
        sources.extractall(tmp_path, own)
    files = [tmp_path / name for name in own if name.endswith(".java")]
    java = tool("21"), *classes, "Compile", "-nowarn", "-proc:none", "-d", tmp_path / "out"
    run = record("--freq", 499, "--", *java, *files, **PIPES)
    let_play(run.process, run)
    samples = run.wait().ask("samples")
    generated = [s for s in samples if s["stack"][0]["kind"] in ("java", "jit")]
    assert sum(bool(s["symbol"]) for s in generated) >= 0.98 * len(generated) > 200
    assert sum(not s["truncated"] for s in generated) >= 0.95 * len(generated)
    rows = run.ask("report", "--frames", "java")
    shares = {row["symbol"]: row["total_share"] for row in rows}
    assert shares["com.sun.tools.javac.main.JavaCompiler.compile"] > 0.7
