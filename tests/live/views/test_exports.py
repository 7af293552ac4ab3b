"""Each export, read by the program that it is for, has the totals of `report`."""

import json
import re
import signal
import sys
from collections import Counter
from pathlib import Path

import pytest

from harness import (
    BIN,
    NO_PROBE,
    READERS,
    assert_refused,
    output,
    patched,
    perfmapctl,
    require,
    require_program,
    run,
    wait_until,
)
from odd_names import NAMES
from perfmapd.escapes import printable
from perfmapd.export import FORMATS
from readers import perf_report, pprof

FLAMEGRAPH = Path("/usr/share/perl5/Devel/NYTProf/flamegraph.pl")


def expected(rows, escape=str, figure="self"):
    """Adds a report up by function. What has neither a name nor a label goes under None."""
    counts = Counter()
    for row in rows:
        name = row["symbol"] or row.get("label")
        counts[name and escape(name)] += row[figure]
    return +counts


def found(pairs):
    counts = Counter()
    for name, count in pairs:
        counts[None if re.fullmatch(r"\[[^]]*\]", name) else name] += int(count)
    return +counts


def in_folded(name):
    return printable(name).replace(";", ":").replace("in 42", "in_42")


def test_folded_is_read_by_flamegraph_pl(varied, tmp_path):
    require(FLAMEGRAPH.exists(), "needs flamegraph.pl")
    path = varied.export("folded", tmp_path / "folded")
    lines = [line.rsplit(" ", 1) for line in path.read_text().splitlines()]
    leaves = found((stack.rpartition(";")[2], count) for stack, count in lines)
    assert leaves == expected(varied.report, in_folded)
    assert any(re.match(r"split;.*main;sixty$", stack) for stack, _ in lines)
    done = run("perl", FLAMEGRAPH, "--minwidth", 0, path)
    assert done.stderr == ""
    assert f"<title>all ({len(varied.samples):,} samples" in done.stdout
    boxes = re.findall(r"<title>ends in_42 \((\d+) samples", done.stdout)
    assert sum(map(int, boxes)) == expected(varied.report, figure="total")["ends in 42"]


def test_folded_is_read_by_speedscope(varied, browser, tmp_path):
    require(READERS.exists(), "needs speedscope")
    page = browser.new_page()
    page.goto((READERS / "speedscope/dist/release/index.html").as_uri())
    page.set_input_files("input[type=file]", varied.export("folded", tmp_path / "profile.txt"))
    page.get_by_text("Sandwich").click()
    for name in ("sixty", *NAMES):
        row = page.locator("tr", has=page.get_by_text(in_folded(name), exact=True))
        own = re.match(r"[\d,]+", row.locator("td").nth(1).inner_text())[0]
        assert int(own.replace(",", "")) == expected(varied.report)[name]


def test_pprof_reads_names_mappings_build_ids_and_labels(varied, build, tmp_path):
    path = varied.export("pprof", tmp_path / "profile.pb.gz")
    text = pprof(path, "-top", "-sample_index=samples", "-nodefraction=0", "-nodecount=0")
    for name in NAMES:
        text = text.replace(name, name.replace("\n", " "))
    rows = re.findall(r"^ *(\d+) +\S+% +\S+% +(\d+) +\S+%  (.*)$", text, re.M)
    assert found((n, own) for own, _, n in rows) == expected(
        varied.report, lambda n: n.replace("\n", " ")
    )
    totals = found((name, total) for _, total, name in rows)
    assert totals["sixty"] == expected(varied.report, figure="total")["sixty"]
    program = build("split.c", "-g")
    build_id = re.search(r"Build ID: (\w+)", output("readelf", "-n", program))[1]
    assert re.search(rf"^\d+: 0x\w+/0x\w+/0x1000 {program} {build_id} ", pprof(path, "-raw"), re.M)
    own = [sample for sample in varied.samples if sample["comm"] == "split"]
    text = pprof(path, "-top", "-sample_index=samples", "-nodefraction=0", "-tagfocus=comm=^split$")
    assert f"accounting for {len(own)}," in text


def test_pprof_shows_lines_and_inlined_functions(record, build, tmp_path):
    recorder = record(*NO_PROBE, "--freq", 999, "--", build("inlined.c", "-g")).wait()
    text = pprof(recorder.export("pprof", tmp_path / "lines", "--lines"), "-top", "-lines")
    assert re.search(r"innermost \S*inlined.c:5 \(inline\)\n(.*\n)*.* local \S*inlined.c:9", text)


def test_the_firefox_profiler_reads_threads_and_times(varied, profiler, tmp_path):
    path = varied.export("firefox", tmp_path / "profile.json")
    threads = json.loads(path.read_text())["threads"]
    ask, pairs = profiler(path), []
    tids = dict.fromkeys(sample["tid"] for sample in varied.samples)  # by their first samples
    assert [thread["tid"] for thread in threads] == list(tids)
    for index, thread in enumerate(threads):
        answer = ask("thread", "functions", "--thread", f"t-{index}", "--limit", 100_000)
        assert answer["friendlyThreadName"] == thread["name"]
        pairs += ((function["name"], function["selfSamples"]) for function in answer["functions"])
    assert found(pairs) == expected(varied.report, printable)
    span_ms = (varied.samples[-1]["time_ns"] - varied.samples[0]["time_ns"]) / 1e6
    assert answer["context"]["rootRange"]["end"] == pytest.approx(span_ms, abs=1)


def test_perf_shows_our_names_stacks_and_times(varied, tmp_path):
    path = varied.export("perf", tmp_path / "perf.data")
    text = perf_report(path, "--no-children", "-F", "sample,sym")
    rows = re.findall(r"^ *(\d+) +\[\.\] (.*?) *$", text, re.M)
    assert found((name, count) for count, name in rows) == expected(varied.report, printable)
    script = output("perf", "script", "-i", path, "--ns", "-F", "comm,tid,cpu,time,ip,sym")
    told = [block.split("\n") for block in script.strip("\n").split("\n\n")]
    for (head, *frames), sample in zip(told, varied.samples, strict=True):
        stamp = "{}.{:09}:".format(*divmod(sample["time_ns"], 10**9))
        assert head.split() == [sample["comm"], str(sample["tid"]), f"[{sample['cpu']:03}]", stamp]
        assert frames
        for line, frame in zip(frames, sample["stack"], strict=False):
            assert not frame["symbol"] or line.endswith(" " + printable(frame["symbol"]))


def test_perf_does_not_take_the_symbols_of_a_later_export(varied, tmp_path):
    kept = varied.export("perf", path := tmp_path / "perf.data").rename(tmp_path / "kept.data")
    varied.export("perf", path, "--comm", "python3", "--since", "-300ms")
    require_program("perf")
    assert "[.] 0x" in run("perf", "report", "-i", kept, "--stdio", "-q").stdout.split("\n")[0]


def sampled_lines(folded):
    return sorted(line for line in folded.splitlines() if "[unsampled]" not in line)


def test_a_running_recorder_gives_what_its_directory_does_and_loads_no_library_for_it(
    record, puppet, tmp_path
):
    spy = "import os, signal, sys\n"
    spy += "signal.signal(signal.SIGUSR2, lambda *_: print('loaded:', *filter(sys.modules.get, "
    spy += "list(sys.modules)), ':end', file=sys.stderr, flush=True))"
    events = "--event", "cpu-clock", "--event", "page-faults"
    recorder = record(*NO_PROBE, *events, "--freq", 999, "--pid", puppet.pid, prefix=patched(spy))
    recorder.begun()
    puppet.do("burn", 30)
    live = {format: recorder.export(format, tmp_path / format) for format in FORMATS}
    recorder.process.send_signal(signal.SIGUSR2)
    wait_until(lambda: ":end" in recorder.log)
    loaded = set(re.search("loaded: (.*) :end", recorder.log)[1].split())
    assert "perfmapd.query.methods.status" in loaded
    heavy = {"numpy", "pyarrow", "google", "textual", "rich", "zstandard", "shtab"}
    assert not loaded & (heavy | {"perfmapd.export", "perfmapd.importer"})
    done = perfmapctl(*recorder.stop().where(), "export", "--format", "folded", "-o", "-")
    assert ";burn " in done.stdout
    # The last of the unsampled time is stored only as the recorder stops.
    assert sampled_lines(done.stdout) == sampled_lines(live["folded"].read_text())


def test_the_report_at_the_end_of_a_run_loads_no_library_for_exports(record, build):
    command = sys.executable, "-X", "importtime", BIN / "perfmapd"
    log = record(*NO_PROBE, "--", build("split.c"), 0.1, prefix=command).wait().log
    assert "perfmapd.query.symbolize.stacks" in log
    assert not re.search(r"\| +(numpy|pyarrow|google|textual|zstandard|perfmapd.export)\b", log)


def test_an_export_keeps_events_apart(record, build, tmp_path):
    events = "--event", "cpu-clock", "--event", "page-faults"
    recorder = record(*NO_PROBE, *events, "--freq", 999, "--", build("split.c"), 0.2).wait()
    totals = {row["event"]: row for row in recorder.ask("report")}
    counts = {event: row["event_samples"] for event, row in totals.items()}
    export = *recorder.where(), "export", "--format", "folded", "-o", "-"
    for flags, event in (((), "cpu-clock"), (("--event", "page-faults"), "page-faults")):
        done = perfmapctl(*export, *flags)
        lines = sampled_lines(done.stdout)
        figure = "event_period" if "periods vary" in done.stderr else "event_samples"
        assert sum(int(line.split()[-1]) for line in lines) == totals[event][figure]
        assert ("cpu-clock alone" in done.stderr) == (not flags)
    require_program("perf")
    script = output(
        "perf", "script", "-i", recorder.export("perf", tmp_path / "data"), "-F", "event"
    )
    assert Counter(script.replace(":", "").split()) == counts


@pytest.mark.parametrize("format", FORMATS)
def test_an_empty_selection_is_said_and_a_bad_place_is_refused(varied, tmp_path, format):
    export = *varied.where(), "export", "--format", format, "-o"
    done = perfmapctl(*export, tmp_path / "empty", "--pid", 4194303)
    assert (done.returncode, "no samples" in done.stderr) == (0, True)
    assert_refused(perfmapctl(*export, varied.state / "format.json/x"), 1, "cannot write")


def test_a_failure_leaves_the_earlier_file_and_no_other(varied, tmp_path):
    (path := tmp_path / "kept").write_text("earlier")
    export = *varied.where(), "export", "--format"
    assert_refused(perfmapctl(*export, "html", "-o", path, "--event", "x"), 1, "not recorded")
    assert_refused(perfmapctl(*export, "perf", "-o", "-"), 2, "plain file")
    assert_refused(perfmapctl(*export, "folded", "-o", path, "--lines"), 2, "only for")
    assert_refused(perfmapctl(*export, "folded", "-o", "/dev/full"), 1, "No space")
    (folder := tmp_path / "kept.symbols").mkdir()
    assert_refused(perfmapctl(*export, "perf", "-o", path), 1, "in the way")
    assert (path.read_text(), {*tmp_path.iterdir()}) == ("earlier", {path, folder})


def test_an_export_takes_its_format_from_its_name(varied, tmp_path):
    for name, start in (("x.HTML", b"<!doctype"), ("x.pb.gz", b"\x1f\x8b"), ("x.json", b'{"meta"')):
        output(
            BIN / "perfmapctl", *varied.where(), "export", "-o", tmp_path / name, "--comm", "split"
        )
        assert (tmp_path / name).read_bytes().startswith(start)
    assert "Give --format" in perfmapctl(*varied.where(), "export", "-o", tmp_path / "x.txt").stderr
