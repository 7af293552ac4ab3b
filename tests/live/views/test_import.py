"""Files that the real perf has recorded, with `perf report` as the oracle."""

import json
import os
import random
import re
import shutil
import signal
import struct
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

from frame_shapes import OMITTING
from harness import (
    BIN,
    PAGE,
    PIPES,
    PROGRAMS,
    Puppet,
    ask_directory,
    assert_refused,
    output,
    perfmapctl,
    rows_of,
    wait_until,
)
from kernel_code import NAMES, assert_each_has_its_name
from perfmapd.importer.job import import_file

OWN = ("sixty", "thirty", "ten", "main", "cpu_seconds")


class Imported:
    def __init__(self, file="perf.data", *flags, **options):
        shutil.rmtree("state", ignore_errors=True)
        done = perfmapctl("--state-dir", "state", "import", file, *flags, text=False, **options)
        self.notes = done.stderr.decode()
        assert done.returncode == 0, self.notes

    def ask(self, *question):
        return ask_directory("state", *question)

    def counts(self, *fields):
        counts = Counter()
        for row in self.ask("report"):
            counts[tuple(row[field] for field in fields)] += row["self"]
        return +counts


def by_perf(key, file="perf.data"):
    flags = "--stdio", "-q", "--no-children", "-g", "none", "-F", f"sample,{key}"
    counts = Counter()
    text = output("perf", "report", "-i", file, *flags)
    for count, name in re.findall(r"^ *(\d+) +(?:\[.\] )?(.*?) *$", text, re.M):
        counts[name,] += int(count)
    return counts


def assert_as_perf(imported, file="perf.data"):
    """Checks that an import has perf's counts.

    Where a function has aliases the two may choose differently, so those go by their counts.
    """
    ours, theirs = imported.counts("symbol"), by_perf("sym", file)
    assert theirs["sixty",] > 100
    assert [ours[name,] for name in OWN] == [theirs[name,] for name in OWN]
    assert ours.total() == theirs.total()
    # Any recorder's probe runs in every process, and --no-bpf-event leaves its names out.
    unnamed = [count for (name,), count in theirs.items() if name.startswith(("0x", "bpf_prog_"))]
    assert ours[None,] <= sum(unnamed)


def test_counts_stacks_and_maps_are_those_of_perf(perf, build):
    perf("-N", "-g", "--", "sh", "-c", f"{build('split.c')} 0.3; ls -R /usr/include >/dev/null")
    assert_as_perf(imported := Imported())
    samples = imported.ask("samples")
    assert Counter((sample["comm"],) for sample in samples) == by_perf("comm")
    script = output("perf", "script", "--ns", "-F", "tid,time,ip,sym").strip("\n").split("\n\n")
    for text, sample in zip(script, samples, strict=True):
        head, *frames = (line.split() for line in text.split("\n"))
        assert head == [str(sample["tid"]), "{}.{:09}:".format(*divmod(sample["time_ns"], 10**9))]
        if frames:  # perf shows none of a stack that has certain rubbish in it
            assert frames[0][0] == sample["ip"][2:] or sample["source"] != "kernel"
        if sample["symbol"] == "sixty":
            assert [frame[1] for frame in frames[:2]] == [f["symbol"] for f in sample["stack"][:2]]
    assert sum(sample["source"] == "kernel" for sample in samples) > 5
    sixty = next(sample for sample in samples if sample["symbol"] == "sixty")
    assert sixty["stack"][1]["symbol"] == "main"
    rows = imported.ask("maps", sixty["pid"], "--at", f"mono:{sixty['time_ns']}")
    assert {(row["perms"], row["exact"]) for row in rows} == {("r-xp", False)}
    assert {row["inode"] for row in rows if row["path"] == sixty["path"]} == {
        os.stat(sixty["path"]).st_ino
    }


def test_compressed_and_piped_files_import_with_perfs_counts(perf, build):
    perf("-N", "-g", "-z", "-m", 16, "--buildid-mmap", "--", build("split.c"), 0.6)
    assert_as_perf(Imported())
    assert_as_perf(Imported("-", input=Path("perf.data").read_bytes()))
    Path("piped").write_bytes(data := perf("-g", "-o", "-", "--", build("split.c"), 0.25))
    imported = Imported("-", input=data)
    assert "--trust-paths" in imported.notes
    assert imported.counts("symbol") == {(None,): by_perf("sym", "piped").total()}
    assert_as_perf(Imported("piped", "--trust-paths"), "piped")


def test_ctrl_c_ends_perf_and_lets_the_import_finish(perf, build, spawn):
    data = perf("-o", "-", "--", build("split.c"), 0.2)
    command = BIN / "perfmapctl", "--state-dir", "state", "import", "-", "--json"
    process = spawn(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    process.stdin.write(data[:100])
    process.stdin.flush()
    wait_until(Path("state/segments/00000001").exists)
    process.send_signal(signal.SIGINT)
    assert json.loads(process.communicate(data[100:])[0])["samples"] > 200


def test_each_event_of_a_process_that_perf_attached_to_has_its_count(perf, build, spawn):
    process = spawn(build("split.c"), 900)
    perf("-N", "-e", "task-clock", "-p", process.pid, "--", "sleep", 0.3)
    counts = Imported().counts("event", "symbol")
    events = Counter(output("perf", "script", "-F", "event").replace(":", "").split())
    assert len(events) == 2
    for event, count in events.items():
        assert sum(n for (own, _), n in counts.items() if own == event) == count
        assert counts[event, "sixty"] > 0.8 * count


def test_a_binary_is_used_only_if_its_build_id_matches(perf, build, tmp_path):
    program = shutil.copy(build("split.c"), tmp_path / "program")
    perf("--", program, 0.2)
    shutil.copy(build("inlined.c"), program)

    def own_names(imported):
        return {name for name, path in imported.counts("symbol", "path") if path == str(program)}

    cached = own_names(Imported())  # from perf's cache, if that is not a hard link
    shutil.rmtree(tmp_path / ".debug")
    imported = Imported("perf.data", "--trust-paths")
    assert f"build id of {program}" in imported.notes
    assert own_names(imported) == {None}
    assert set() < cached <= {None, *OWN}
    (tmp_path / "elsewhere").mkdir()
    shutil.copy(build("split.c"), "elsewhere/program")
    assert Imported(shutil.copy("perf.data", "elsewhere")).counts("symbol")["sixty",] > 100


def test_a_deleted_binary_is_found_in_perfs_cache(perf, build, tmp_path):
    perf("--", program := shutil.copy(build("split.c"), tmp_path / "program"), 0.2)
    os.unlink(program)
    assert_as_perf(Imported())


def wrongly_and_rightly_named(imported, truths):
    wrong = right = 0
    for sample in imported.ask("samples"):
        for truth in truths:
            if truth["since"] < sample["time_ns"] < truth["until"]:
                is_there = 0 <= int(sample["ip"], 16) - truth["at"] < 64
                wrong += is_there and sample["symbol"] not in (None, truth["name"])
                right += is_there and sample["symbol"] == truth["name"] is not None
    return wrong, right


def test_a_jitdump_names_each_holder_of_an_address_and_an_unmap_is_inferred(perf):
    said = perf("-N", "-k", "mono", "--", sys.executable, "-S", PROGRAMS / "jit/odd_names.py")
    truths = list(map(json.loads, said.splitlines()))
    os.mkdir("moved")
    for name in ("perf.data", *map(str, Path().glob("jit-*.dump"))):
        shutil.move(name, "moved")
    wrong, right = wrongly_and_rightly_named(imported := Imported("moved/perf.data"), truths)
    assert (wrong, right > 300) == (0, True)
    assert {(truth["name"],) for truth in truths} <= imported.counts("symbol").keys()
    changes = imported.ask("history", imported.ask("ps")[0]["pid"], hex(truths[0]["at"]))
    assert [change["kind"] for change in changes].count("replace") >= 4


@pytest.mark.parametrize(
    ("play", "is_named"),
    [("map_in_every_spelling", True), ("map_of_an_address_that_is_used_again", False)],
)
def test_a_perf_map_names_only_what_it_can_mean_one_way(perf, play, is_named):
    said = perf("-N", "-k", "mono", "--", sys.executable, "-S", PROGRAMS / "jit/plays.py", play)
    truths = list(map(json.loads, said.splitlines()))
    wrong, right = wrongly_and_rightly_named(imported := Imported(), truths)
    path = f"/tmp/perf-{imported.ask('ps')[0]['pid']}.map"
    os.utime(path, (1e9, 1e9))
    stale = Imported()
    stale_names = wrongly_and_rightly_named(stale, truths)
    shutil.move(path, ".")
    assert (wrong, right > 200, right > 0) == (0, is_named, is_named)
    assert (stale_names, "from another time" in stale.notes) == ((0, 0), True)
    imported = Imported()
    assert wrongly_and_rightly_named(imported, truths) == (0, right)
    assert sum(row["backdated"] for row in imported.ask("report")) >= right


def test_a_truncated_file_gives_what_it_holds(perf, build):
    # perf writes one CPU's ring after another, so a cut could part samples from their mappings.
    one_cpu = "taskset", "-c", min(os.sched_getaffinity(0))
    perf("-N", "-g", "--buildid-mmap", "--", *one_cpu, build("split.c"), 0.3)
    whole = Imported().ask("samples")
    Path("cut").write_bytes(Path("perf.data").read_bytes()[: 48 * len(whole)])
    imported = Imported("cut")
    assert "truncated" in imported.notes
    part = {(sample["time_ns"], sample["symbol"]) for sample in imported.ask("samples")}
    assert len(whole) / 4 < len(part) < len(whole)
    assert part <= {(sample["time_ns"], sample["symbol"]) for sample in whole}


def test_our_own_export_imports_with_its_counts_and_names(varied, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    counts = Imported(varied.export("perf", tmp_path / "ours")).counts("symbol")
    assert counts.total() == len(varied.samples)
    assert counts["sixty",] == sum(sample["symbol"] == "sixty" for sample in varied.samples)
    assert perfmapctl("import", "ours").returncode == 0
    assert "sixty" in perfmapctl("report").stdout


def test_our_own_export_keeps_its_names_when_samples_were_lost(perf, record, build, spawn):
    process = spawn(build("split.c"), 900)
    run = record("--freq", 1999, "--ring-size", "64K", "--pid", process.pid).begun()
    run.pause()
    time.sleep(1)
    run.resume()
    wait_until(lambda: run.status()["lost"])
    named = sum(sample["symbol"] == "sixty" for sample in run.stop().ask("samples"))
    imported = Imported(run.export("perf", Path("ours")))
    assert imported.counts("symbol")["sixty",] == named > 0
    assert imported.ask("status")[0]["lost"] == run.status()["lost_samples"] > 0


def test_what_is_not_a_perf_data_is_refused_and_leaves_nothing(varied, tmp_path):
    state, file = tmp_path / "state", tmp_path / "file"
    assert_refused(perfmapctl("--state-dir", state, "import", file), 1, "No such file")
    assert_refused(perfmapctl("--state-dir", state, "import", tmp_path), 1, "a directory")
    for content, phrase in (
        (b"", "empty"),
        (b"\x7fELF" + bytes(200), "not a perf.data"),
        (b"\x1f\x8b" + bytes(200), "Unpack it"),
        (b"PERFILE2h\0\0\0\0\0\0\0" + bytes(20), "cut short"),
        (b"PERFILE2\x10\0\0\0\0\0\0\0", "before its first event"),
    ):
        file.write_bytes(content)
        assert_refused(perfmapctl("--state-dir", state, "import", file), 1, phrase)
        assert not state.exists()
    assert_refused(perfmapctl(*varied.where(), "import", file), 1, "already holds")
    assert_refused(perfmapctl("--socket", file, "import", file), 2, "--state-dir")


def test_code_that_was_replaced_during_a_loss_does_not_get_the_old_names(perf, build, spawn):
    old, new = (build("plugin.c", "-shared", "-fPIC", f"-DNAME={n}") for n in ("alpha", "gamma"))
    command = "perf", "record", "-q", "--no-bpf-event", "-e", "cpu-clock", "-F", 1999, "-m", 4
    process = spawn(*command, "-k", "mono", "-o", "perf.data", "--", build("puppet.c"), **PIPES)
    puppet = Puppet(process)
    puppet.do("plugin", 400, 0, 0, 0, old, "alpha")
    process.send_signal(signal.SIGSTOP)
    puppet.do("burn", 400)
    replaced_ns = time.monotonic_ns()
    print("plugin", 600, 0, 0, 0, new, "gamma", file=process.stdin, flush=True)
    wait_until(lambda: str(new) in Path(f"/proc/{puppet.pid}/maps").read_text())
    process.send_signal(signal.SIGCONT)
    puppet.quit()
    process.wait()
    imported = Imported()
    samples = imported.ask("samples")
    late = [sample["symbol"] for sample in samples if sample["time_ns"] > replaced_ns]
    assert (len(late) > 100, "alpha" in late) == (True, False)
    assert "alpha" in {sample["symbol"] for sample in samples}
    assert "has no names" in imported.notes


def stacks_by_perf():
    """The name of each frame of each sample, as `perf script` gives them."""
    script = output("perf", "script", "--no-inline", "-F", "tid,ip,sym").strip("\n").split("\n\n")
    return [[line.split()[1] for line in text.split("\n")[1:]] for text in script]


@pytest.mark.parametrize(
    "more", [(), ("-z", "--buildid-mmap", "-R", "-d")], ids=["plain", "packed"]
)
def test_dwarf_stacks_are_those_that_perf_script_gives(perf, build, more):
    program = build("frames.c", *OMITTING)
    perf("-N", "--call-graph", "dwarf", *more, "--", program, "qsort,thread,kernel,child", 0.08)
    samples, theirs = (imported := Imported()).ask("samples"), stacks_by_perf()
    own = set(re.findall(r" [tT] (\w+)", output("nm", program))) - {"_init", "_fini", "_start"}
    compared = 0
    for sample, names in zip(samples, theirs, strict=True):
        ours = [frame["symbol"] for frame in sample["stack"] if frame["path"] == str(program)]
        # perf also stops at clone3 in the thread that calls it.
        if names[-1:] == ["_start"] or names[-2:-1] == ["start_thread"]:
            assert [name for name in ours if name in own] == [name for name in names if name in own]
            compared += len(names) == len(sample["stack"]) and sample["truncated"] is False
    assert compared > 0.9 * len(samples) > 100
    assert imported.ask("status")[0]["complete_stacks"] >= compared


def test_stacks_that_perf_copied_too_little_of_are_truncated_and_told_of(perf, build):
    perf("--call-graph", "dwarf,64", "--", build("split.c"), 0.1)
    samples = (imported := Imported()).ask("samples")
    assert {sample["truncation"] for sample in samples if sample["symbol"] == "sixty"} == {
        "too_deep"
    }
    assert "--call-graph dwarf,65528" in imported.notes


def test_damaged_stacks_and_addresses_give_a_recording_that_answers(perf, build):
    flags = "-N", "--buildid-mmap", "-e", "page-faults", "-d", "-R", "--call-graph", "dwarf,256"
    perf(*flags, "--", build("split.c"), 0.02)
    chance, sound, counts = random.Random(8), Path("perf.data").read_bytes(), []
    start, size = struct.unpack_from("=2Q", sound, 40)
    for number in range(12):
        data = bytearray(sound)
        for at in chance.sample(range(start, start + size, 8), 20 * number):
            if data[at + 6 : at + 8] == bytes(2):  # or else it may be a header, and end the file
                data[at : at + 8] = chance.choice([b"\xff" * 8, bytes(8), chance.randbytes(8)])
        Path("damaged").write_bytes(data)
        totals = import_file("damaged", Path(str(number)), False, lambda *_: None, lambda _: None)
        counts.append(totals.complete_stacks + totals.truncated_stacks)
    assert min(counts) > 20
    assert len(ask_directory(str(number), "samples")) == totals.samples


@pytest.mark.parametrize("gone", ["nothing", "jit-*.dump", "jitted-*.so"])
def test_what_perf_inject_has_made_has_its_names(perf, gone):
    play = PROGRAMS / "jit/plays.py", "dump_of_functions_that_take_turns"
    truths = rows_of(perf("-N", "-k", "mono", "--", sys.executable, "-S", *play))
    output("perf", "inject", "--jit", "-i", "perf.data", "-o", "injected")
    files = list(Path().glob(gone))
    assert files or gone == "nothing"
    for file in files:
        file.unlink()
    samples = Imported("injected").ask("samples")
    assert len(truths) == 3
    for truth in truths:
        during = (s for s in samples if truth["since"] <= s["time_ns"] <= truth["until"])
        names = Counter(s["symbol"] for s in during if 0 <= int(s["ip"], 16) - truth["at"] < 64)
        assert (names.keys(), names.total() > 30) == ({truth["name"]}, True)


def test_an_import_says_what_would_name_the_rest(perf, build):
    play = PROGRAMS / "jit/plays.py", "dump_of_functions_that_take_turns"
    script = f"{build('split.c', '-s')} 0.1; {sys.executable} -S {play[0]} {play[1]}"
    perf("-N", "-k", "mono", "--", "sh", "-c", script)
    output("perf", "inject", "--jit", "-i", "perf.data", "-o", "injected")
    for file in Path().glob("jit*"):
        file.unlink()
    notes = Imported("injected").notes
    assert "3 of the files that `perf inject` wrote were not found" in notes
    assert "in stripped code of" in notes


@pytest.mark.parametrize("to", ["perf.data", "-"])
def test_tracepoints_have_their_names_and_stacks(perf, build, to):
    events = "-e", "sched:sched_switch", "-e", "sched:sched_process_exec"
    command = "perf", "record", "-q", "--no-bpf-event", "--buildid-mmap", "--call-graph", "dwarf"
    # perf mounts tracefs if it must, and that is not to last.
    data = output("unshare", "--mount", *command, *events, "-o", to, "sleep", 0.01, text=False)
    imported = Imported(to, input=data)
    assert {event for (event,) in imported.counts("event")} == {*events[1::2]}
    switches = imported.ask("samples", "--event", "sched:sched_switch")
    assert any("clock_nanosleep" in {f["symbol"] for f in s["stack"]} for s in switches)


def test_data_addresses_are_those_of_perf_and_lie_in_their_objects(perf, build):
    command = "perf", "record", "-q", "--no-bpf-event", "-d", "-c", 1, "-e", "page-faults"
    touch = "import mmap; mmap.mmap(-1, 1 << 22).write(bytes(1 << 22))"
    output(*command, "-o", "perf.data", "--", sys.executable, "-Sc", touch)
    samples = (imported := Imported()).ask("samples")
    assert [s["address"][2:] for s in samples] == output("perf", "script", "-F", "addr").split()
    objects = imported.ask("report", "--by", "object")
    assert (1 << 22) // PAGE in {row["samples"] for row in objects if row["kind"] == "anon"}
    assert imported.counts("event") == {("page-faults",): len(samples)}


def test_bpf_programs_have_their_names_while_perf_and_a_recorder_both_listen(
    perf, record, build, spawn
):
    """The kernel pads the records of each listener but the first."""
    process = spawn(build("toolchains/filters.c"), *NAMES, **PIPES)
    process.stdout.readline()
    runs = [record("--freq", 999, "--pid", process.pid).begun() for _ in range(2)]
    for run in runs:
        run.ask("report")
    command = "perf", "record", "-q", "-k", "mono", "-e", "cpu-clock", "-F", 999
    printed = output(
        *command, "-o", "perf.data", "--", build("toolchains/filters.c"), *NAMES, input="\n"
    )
    assert_each_has_its_name(Imported().ask("samples"), printed)
    printed, _ = process.communicate("\n")
    for run in runs:
        assert_each_has_its_name(run.wait().ask("samples"), printed)


@pytest.mark.parametrize("flags", [(), ("--trust-paths",)], ids=["during", "after"])
def test_a_file_overwritten_in_place_lends_no_names_to_its_earlier_code(perf, build, flags):
    shutil.copy(build("split.c"), "app")
    other = build("split.c", "-Dsixty=other_sixty")
    if flags:
        perf("-k", "mono", "--no-buildid", "--", "./app", 0.2)
        shutil.copyfile(other, "app")
    else:
        perf("-k", "mono", "--", "sh", "-c", f"./app 0.2; cp {other} app; ./app 0.2; true")
    imported = Imported("perf.data", *flags)
    own = [
        sample for sample in imported.ask("samples") if sample["path"] == str(Path.cwd() / "app")
    ]
    assert {sample["symbol"] for sample in own if sample["pid"] == own[0]["pid"]} == {None}
    assert ("other_sixty" in {sample["symbol"] for sample in own}) == (not flags)
    assert "was written to" in imported.notes
