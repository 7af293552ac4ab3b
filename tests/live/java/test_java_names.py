"""A name holds only while its code does, whether it is read from the JVM or from its perf map."""

from collections import Counter
from pathlib import Path

import pytest

from harness import PIPES, Puppet, now, output, perfmapctl, wait_until
from hotspot import UNKNOWN_VERSION, VERSIONS, tool

# So that code is freed at once, and is not inlined where a perf map could not show it.
EAGER = "-XX:SweeperThreshold=0", "-XX:-Inline"
DUMPS_AT_EXIT = "-XX:+UnlockDiagnosticVMOptions", "-XX:+DumpPerfMapAtExit"


@pytest.fixture
def start_jvm(spawn, classes):
    """Starts a JVM that loads, runs and unloads plug-ins on request."""
    pids = []

    def start_jvm(version, *options):
        jvm = spawn(tool(version), *EAGER, *options, *classes, "Plugins", **PIPES)
        pids.append(jvm.pid)
        return Puppet(jvm)

    yield start_jvm
    for pid in pids:
        Path(f"/tmp/perf-{pid}.map").unlink(missing_ok=True)
        Path(f"/tmp/.java_pid{pid}").unlink(missing_ok=True)


def write_perf_map(version, jvm):
    output(tool(version, "jcmd"), jvm.pid, "Compiler.perfmap")
    assert "Gen" in Path(f"/tmp/perf-{jvm.pid}.map").read_text()


def tally(samples):
    """Counts each plug-in's samples in generated code by whether they have a name: its own."""
    counts = Counter()
    for sample in samples:
        if sample["comm"].startswith("Gen") and sample["stack"][0]["kind"] in ("java", "jit"):
            names = [f["symbol"] for f in sample["stack"] if "Gen" in (f["symbol"] or "")]
            assert all(sample["comm"] in name for name in names), sample
            counts[sample["comm"], bool(names)] += 1
    return counts


@pytest.mark.parametrize("version", [*VERSIONS, UNKNOWN_VERSION])
@pytest.mark.slow
def test_a_reloaded_plug_in_takes_no_name_from_an_old_perf_map(record, start_jvm, version):
    jvm = start_jvm(version, *DUMPS_AT_EXIT)
    jvm.do(1, 200)
    write_perf_map(version, jvm)
    jvm.do(2, 0)
    run = record("--pid", jvm.pid, "--freq", 999).begun()
    for number in range(6, 10):
        jvm.do(number, 500)
    jvm.quit()
    samples = run.wait().ask("samples")
    counts = tally(samples)
    named = sum(count for (_, is_named), count in counts.items() if is_named)
    if version == UNKNOWN_VERSION:
        assert {name for name, is_named in counts if is_named} <= {"Gen09"}
        assert run.status()["lost_java_stacks"]["unknown_version"] >= counts.total() > 300
    else:
        # Each is unloaded as it ends, so its last samples cannot always be shown to be its own.
        assert named > 0.8 * counts.total() > 300
        assert "perf-map" not in {s["source"] for s in samples if s["stack"][0]["kind"] == "java"}
    # The test is worth something only if plug-ins did take each other's place.
    generated = (s for s in samples if s["stack"][0]["kind"] in ("java", "jit"))
    own = (s for s in generated if s["comm"].startswith("Gen") and "Gen" in (s["symbol"] or "Gen"))
    occupants = {(int(sample["ip"], 16) >> 9, sample["comm"]) for sample in own}
    assert len({place for place, _ in occupants}) < len(occupants)


def test_a_jvm_that_is_not_read_is_named_by_a_jcmd_that_it_is_told_of_in_time(record, start_jvm):
    jvm = start_jvm(UNKNOWN_VERSION)
    jvm.do(1, 100)
    run = record("--pid", jvm.pid, "--freq", 999).begun()
    advice = f"`jcmd {jvm.pid} Compiler.perfmap`"
    wait_until(lambda: advice in run.log)
    jvm.do(2, 200)
    notes = perfmapctl(*run.where(), "report").stderr
    assert advice in notes
    assert "Only 64-bit HotSpot 17, 21 and 25 are read" in notes

    print(3, 3000, file=jvm.process.stdin, flush=True)
    wait_until(lambda: run.ask("samples", "--comm", "Gen03")[200:])
    write_perf_map(UNKNOWN_VERSION, jvm)
    since = now()
    wait_until(lambda: run.ask("samples", "--comm", "Gen03", "--since", since)[200:])
    until = now()
    run.ask("report")  # which brings a check of the code
    jvm.process.stdout.readline()
    jvm.do(4, 200)
    jvm.quit()
    counts = tally(run.wait().ask("samples", "--since", since, "--until", until))
    assert counts["Gen03", True] > 2 * counts["Gen03", False]
    counts = tally(run.ask("samples"))
    assert min(counts["Gen02", False], counts["Gen04", False]) > 50
    assert "jcmd" not in perfmapctl(*run.where(), "report").stderr
