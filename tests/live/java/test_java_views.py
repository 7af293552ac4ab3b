"""Java's frames in waits, leaks, crashes and exports."""

import pytest

from harness import PIPES, Puppet, wait_until
from hotspot import tool

DEPTH = ["Deeds.descend"] * 451


def java_names(stack):
    return [frame["symbol"] for frame in stack if frame["kind"] == "java"]


@pytest.fixture(params=["17", "25"])
def jvm(request, spawn, classes, tmp_path):
    # A JVM that has crashed can be gone in 10 ms, and none of this one's methods is yet known.
    options = "-Xint", "-XX:OnError=sleep 0.5", *classes
    java = "prlimit", "--core=0", tool(request.param), *options, "Deeds"
    return Puppet(spawn(*java, cwd=tmp_path, **PIPES))


def test_waits_and_leaks_have_whole_java_stacks(record, jvm, tmp_path):
    jvm.do("hang")
    run = record("--pid", jvm.pid, "--off-cpu").begun()
    jvm.do("doze")
    jvm.do("hoard")

    leaks = run.ask("leaks", jvm.pid, "--frames", "java")
    leak = max((row for row in leaks if row["stack"]), key=lambda row: row["bytes"])
    assert java_names(leak["stack"])[-453:] == ["Deeds.hoard", *DEPTH, "Deeds.main"]
    assert leak["bytes"] >= 96 << 20
    waits = wait_until(lambda: run.ask("waits", "--idle-threads", "--top", 1000))
    stacks = {tuple(java_names(wait["stack"])): wait for wait in waits}
    (doze,) = (names for names in stacks if "Deeds.doze" in names)
    assert list(doze[-453:]) == ["Deeds.doze", *DEPTH, "Deeds.main"]
    (hung,) = (names for names in stacks if "Deeds.await" in names)
    assert (hung.count("Deeds.descend"), hung[-1]) == (451, "java.lang.Thread.run")

    rows = run.stop().ask("report", "--wall", "--frames", "java", "--by", "line")
    assert ("Deeds.java", 9) in {(row["file"], row["line"]) for row in rows}
    run.export("folded", tmp_path / "folded", "--wall")
    assert "Deeds.descend;Deeds.doze;java.lang.Thread.sleep" in (tmp_path / "folded").read_text()


def test_a_fault_in_a_jvm_has_its_java_stack(record, jvm):
    run = record("--pid", jvm.pid).begun()
    run.ask("report")  # which waits for the binaries
    print("wreck", file=jvm.process.stdin, flush=True)
    (crash,) = run.wait().ask("crashes")
    assert "Unsafe_PutLong" in {frame["symbol"] for frame in crash["stack"]}
    assert java_names(crash["stack"])[-453:] == ["Deeds.wreck", *DEPTH, "Deeds.main"]
