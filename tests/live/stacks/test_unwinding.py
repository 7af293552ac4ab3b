"""--call-graph dwarf, on a program whose stacks are known."""

import os
import random
import re
import shutil
import signal
import subprocess
import time
from itertools import pairwise

import psutil
import pytest

from frame_shapes import OMITTING, PATHS, assert_right, names_in, own_path
from harness import (
    NO_PROBE,
    avoidable_losses,
    inside,
    output,
    patched,
    perfmapctl,
    require,
    require_root,
    wait_until,
)
from perfmapd.store.blocks import scan_blocks
from perfmapd.symbols.elf_headers import Headers

FAST = (*NO_PROBE, "--freq", 1999)
USUAL = "qsort,thread,signal,vdso,plt,kernel,realigned,child,last_call"
GENERATED = "jit_leaf,jit_frame,jit_stub,bare_frame,untabled"
NO_TABLES = ("-fno-asynchronous-unwind-tables", "-fno-unwind-tables")


def of_shape(samples, shape):
    own = (sample for sample in samples if sample["comm"] == shape)
    return [sample for sample in own if shape != "thread" or sample["tid"] != sample["pid"]]


def check(samples, shapes, **more):
    for shape in shapes.split(","):
        unwound = [s for s in of_shape(samples, shape) if s["truncated"] is not None]
        assert_right(shape, [(names_in(s), s["truncated"]) for s in unwound], **more)


def spinning(samples, shape):
    found = [sample for sample in of_shape(samples, shape) if sample["symbol"] == "spin"]
    assert len(found) > 20
    return found


def fell_back(sample):
    return sample["truncation"] == "frame_pointers"


def assert_all_counted(recorder, samples):
    status, ends = recorder.status(), [sample["truncated"] for sample in samples]
    assert status["complete_stacks"] == ends.count(False)
    assert status["truncated_stacks"] + status["fallback_stacks"] == ends.count(True)
    # A process that is exiting has no stack to unwind.
    with_users = [s["truncated"] for s in samples if int(s["stack"][-1]["address"], 16) < 1 << 63]
    assert None not in with_users
    assert status["fallback_stacks"] == sum(map(fell_back, samples))
    assert status["too_deep_stacks"] == sum(s["truncation"] == "too_deep" for s in samples)
    return status


def library(build, room, *flags):
    return build("entered.c", *OMITTING, "-shared", "-fPIC", f"-DROOM={room}", *flags)


@pytest.fixture
def frames(build):
    return build("frames.c", *OMITTING)


def test_stacks_reach_the_entry_with_no_frame_pointers(record, frames):
    recorder = record(*FAST, "--", frames, f"{USUAL},{GENERATED}", 0.12).wait()
    check(samples := recorder.ask("samples"), f"{USUAL},{GENERATED}")
    status = assert_all_counted(recorder, samples)
    assert (status["call_graph"], status["fallback_stacks"]) == ("dwarf", 0)
    assert avoidable_losses(status) == 0
    assert {names_in(sample)[-1] for sample in spinning(samples, "realigned")} == {"_start"}
    assert any(sample["path"] == "[vdso]" for sample in of_shape(samples, "vdso"))
    times = [sample["time_ns"] for sample in samples]
    assert times == sorted(times)
    if status["samples_kernel"]:
        paths = [[f["path"] for f in sample["stack"]] for sample in of_shape(samples, "kernel")]
        assert any(stack[0].startswith("[kernel") and stack[-1] == str(frames) for stack in paths)


def test_a_plt_entry_is_named_and_unwound(record, frames):
    check(samples := record(*FAST, "--", frames, "plt", 1.5).wait().ask("samples"), "plt")
    assert any(sample["symbol"] == "pthread_getspecific@plt" for sample in samples)


@pytest.mark.parametrize(
    "flags",
    [
        ("-fuse-ld=lld", "-Wl,-z,lazy"),
        ("-static",),
        ("-g", *NO_TABLES),
        ("-s", "-rdynamic", "-no-pie"),
        NO_TABLES,
    ],
    ids=["lld", "static", "debug_frame", "stripped", "no_tables"],
)
def test_a_program_is_unwound_however_it_was_built(record, build, flags):
    program = build("frames.c", *OMITTING, *flags)
    recorder = record(*FAST, "--", program, "qsort,signal,plt", 0.1).wait()
    check(recorder.ask("samples"), "qsort,signal,plt")


def test_the_tables_may_be_in_a_debug_file(record, build, tmp_path):
    program = shutil.copy(build("frames.c", *OMITTING, "-g", *NO_TABLES), tmp_path / "frames")
    output("objcopy", "--only-keep-debug", program, debug := tmp_path / "frames.debug")
    output("objcopy", "--strip-all", f"--add-gnu-debuglink={debug}", program)
    check(record(*FAST, "--", program, "vdso,qsort", 0.3).wait().ask("samples"), "qsort")


def test_deleted_libraries_that_shared_an_address_are_unwound(record, build, frames, tmp_path):
    copies = [shutil.copy(library(build, room), tmp_path / f"{room}.so") for room in (200, 900)]
    # A mapping has no names if its file is gone before the recorder has had a CPU to open it.
    script = '"$0" library 0.3 "$@"; sleep 0.1; rm "$@"'
    samples = record(*FAST, "--", "sh", "-c", script, frames, *copies).wait().ask("samples")
    check(samples, "library")
    inner = [sample["stack"][1] for sample in spinning(samples, "library")]
    assert {frame["path"] for frame in inner} == set(map(str, copies))
    assert len({int(frame["address"], 16) >> 12 for frame in inner}) == 1


def test_a_file_that_is_overwritten_gets_new_rules(record, build, frames, tmp_path):
    # A mapping too close to a write is not vouched for.
    script = 'for so; do cp "$so" same.so; sleep 0.02; "$0" library 0.15 ./same.so; sleep 0.3; done'
    command = "sh", "-c", script, frames, library(build, 200), library(build, 900)
    check(record(*FAST, "--", *command, cwd=tmp_path).wait().ask("samples"), "library")


def test_text_that_was_copied_in_place_keeps_its_tables(record, frames):
    require_root()
    samples = record("--freq", 999, "--", frames, "copied_text", 1).wait().ask("samples")
    check(spinning(samples, "copied_text")[-100:], "copied_text")


def test_a_stack_that_ends_early_says_so(record, frames, tmp_path):
    recorder = record(*FAST, "--", frames, "depths,unreadable,other_stack,vdso", 0.1).wait()
    check(samples := recorder.ask("samples"), "depths,unreadable,other_stack", min_complete=0)
    for shape, why, outermost in (
        ("depths", "too_deep", "descend"),
        ("unreadable", "no_rule", "unreadable_code"),
        ("other_stack", "not_copied", "handler"),
    ):
        ends = {(s["truncation"], own_path(names_in(s))[0]) for s in spinning(samples, shape)}
        assert ends == {(why, outermost)}
    count = assert_all_counted(recorder, samples)["truncated_stacks"]
    (root,) = (row for row in recorder.ask("report") if row["path"] == "[truncated]")
    assert (root["symbol"], root["self"], root["total"]) == (None, 0, count)
    folded = recorder.export("folded", tmp_path / "folded").read_text()
    assert "unreadable;[truncated];unreadable_code;spin " in folded
    assert f"{count} truncated" in perfmapctl(*recorder.where(), "status").stdout
    assert "< unreadable_code < [truncated]" in perfmapctl(*recorder.where(), "samples").stdout
    assert "--stack-size" in perfmapctl(*recorder.where(), "report").stderr


def test_stack_size_reaches_deeper(record, frames):
    recorder = record(*FAST, "--stack-size", "64K", "--", frames, "depths", 0.1).wait()
    check(recorder.ask("samples"), "depths")


def test_frame_pointers_go_on_where_the_copy_ends(record, build):
    program = build("frames.c", "-O2")
    samples = (
        record(*FAST, "--stack-size", "4K", "--", program, "depths", 0.1).wait().ask("samples")
    )
    for sample in spinning(samples, "depths"):
        assert own_path(names_in(sample)) == PATHS["depths"].split()


def test_code_with_frame_pointers_needs_no_tables(record, build):
    program = build("frames.c", "-O0", *NO_TABLES)
    check(record(*FAST, "--", program, "qsort", 0.2).wait().ask("samples"), "qsort")


def test_a_32_bit_program_follows_frame_pointers(record, build):
    require(os.uname().machine == "x86_64", "needs x86_64")
    recorder = record(*FAST, "--", build("frames.c", "-m32", "-O0"), "realigned", 0.1).wait()
    for sample in spinning(samples := recorder.ask("samples"), "realigned"):
        assert fell_back(sample)
    check(samples, "realigned", min_complete=0)
    assert sum("main" in names_in(s) for s in spinning(samples, "realigned")) > 20
    assert_all_counted(recorder, samples)


def test_bad_tables_cost_only_the_stacks_that_need_them(record, build, frames, tmp_path):
    sound, chance, copies = library(build, 200).read_bytes(), random.Random(8), []
    sections = Headers(lambda size, at: sound[at : at + size]).sections
    tables = [s for s in sections if s.name.startswith(b".eh_frame")]
    for number in range(60):
        damaged, section = bytearray(sound), chance.choice(tables)
        for _ in range(chance.choice([1, 4, 100])):
            damaged[section.offset + chance.randrange(section.size)] = chance.randrange(256)
        copies.append(tmp_path / f"{number}.so")
        copies[-1].write_bytes(damaged)
    recorder = record(*FAST, "--", frames, "library,qsort", 0.5, *copies).wait()
    check(samples := recorder.ask("samples"), "library", min_complete=0.1)
    check(samples, "qsort")
    assert {sample["truncated"] for sample in spinning(samples, "library")} == {True, False}
    assert assert_all_counted(recorder, samples)["fallback_stacks"] == 0


def test_nothing_of_a_stack_is_stored_but_its_calls(record, frames):
    recorder = record(*FAST, "--", frames, "secret", 0.3).wait()
    check(recorder.ask("samples"), "secret")
    secret = bytes(ord("A") + i * 7 % 26 for i in range(8))
    plain = b""
    for path in recorder.state.rglob("*"):
        if path.name in ("samples", "journal"):
            with path.open("rb") as file:
                blocks = scan_blocks(file.fileno(), 0, path.stat().st_size)
                plain += b"".join(block.read(file.fileno()) for block in blocks)
        assert not path.is_file() or secret not in path.read_bytes()
    assert secret not in plain
    assert 0 < len(plain) < 100 * recorder.status()["samples"]


def test_a_running_process_is_unwound_from_its_first_sample(record, frames, spawn):
    parent = spawn(frames, "thread", 5, start_new_session=True)
    try:
        wait_until(
            lambda: [c for c in psutil.Process(parent.pid).children() if c.num_threads() > 1]
        )
        recorder = record(*FAST, "--pid", parent.pid).begun()
        time.sleep(0.1)
        check(recorder.ask("samples"), "thread")
        assert recorder.stop().status()["fallback_stacks"] == 0
    finally:
        os.killpg(parent.pid, signal.SIGKILL)


def test_a_cgroup_is_unwound_unless_frame_pointers_are_asked_for(record, frames, cgroup, spawn):
    recorders = [
        record(*FAST, *more, "--cgroup", cgroup).begun() for more in (["--call-graph", "fp"], [])
    ]
    output(*inside(cgroup, frames, "realigned", 0.1))
    outsider = psutil.Process(spawn(frames, "qsort", 1.2).pid)
    (cgroup / "cgroup.procs").write_text(str(wait_until(outsider.children)[0].pid))
    outsider.wait()
    plain, unwinding = (recorder.stop() for recorder in recorders)
    assert plain.status()["call_graph"] == "fp"
    assert {sample["truncated"] for sample in plain.ask("samples")} == {None}
    check(samples := unwinding.ask("samples"), "realigned")
    check(samples, "qsort", min_complete=0.5)  # its map is not known at first
    assert of_shape(samples, "qsort")[-50]["truncated"] is False
    assert_all_counted(unwinding, samples)


def test_page_faults_are_unwound_only_if_asked(record, frames):
    command = "--", frames, "child", 0.1
    usual = record(*FAST, "--data", *command).wait()
    assert "page-faults follow frame pointers" in usual.log
    faults = [sample for sample in of_shape(usual.ask("samples"), "child") if "address" in sample]
    assert sum(map(fell_back, faults)) > 0.9 * len(faults) > 0
    asked = record(*FAST, "--data", "--call-graph", "dwarf", *command).wait()
    faults = [sample for sample in of_shape(asked.ask("samples"), "child") if "address" in sample]
    assert sum("in_child" in names_in(s) and not s["truncated"] for s in faults) > len(faults) / 2


def worker_of(recorder):
    children = psutil.Process(recorder.process.pid).children
    return wait_until(lambda: [c for c in children() if "elf_worker" in "".join(c.cmdline())])[0]


def test_a_worker_that_dies_is_replaced_and_one_that_stalls_costs_no_sample(record, frames):
    script = 'for shape in qsort realigned; do read go; "$0" $shape 0.2; echo; done; cat'
    command = "--freq", 2000, "--", "sh", "-c", script, frames
    recorder = record(*NO_PROBE, *command, stdin=subprocess.PIPE, stdout=subprocess.PIPE).begun()

    def go_on():
        os.write(recorder.process.stdin.fileno(), b"\n")
        recorder.process.stdout.readline()
        return recorder.ask("samples")

    worker_of(recorder).kill()
    check(samples := go_on(), "qsort")
    assert not any(map(fell_back, samples))
    (stalled := worker_of(recorder)).suspend()
    go_on()
    stalled.resume()
    recorder.process.stdin.close()
    samples = recorder.wait().ask("samples")
    assert all(map(fell_back, spinning(samples, "realigned")))
    check(samples, "realigned", min_complete=0)
    assert avoidable_losses(assert_all_counted(recorder, samples)) == 0


def test_ring_pressure_turns_unwinding_to_frame_pointers_and_back(record, frames):
    arguments = *NO_PROBE, "--freq", 4000, "--ring-size", "4M", "--", frames, "realigned", 4
    prefix = patched("replace('recorder.unwind.backpressure.LONGEST_SECONDS', 0.25)")
    recorder = record(*arguments, prefix=prefix).begun()
    for _ in range(3):  # a busy machine may add pressure of its own, and spoil the pattern
        time.sleep(0.7)
        recorder.pause()
        time.sleep(0.3)
        recorder.resume()
    samples = spinning(everything := recorder.wait().ask("samples"), "realigned")
    kinds = "".join("f" if fell_back(sample) else "u" for sample in samples)
    assert re.search("u{100}f{100,}u{100}", kinds)
    assert "follow frame pointers instead" in recorder.log
    assert_all_counted(recorder, everything)
    gaps = [b["time_ns"] - a["time_ns"] for a, b in pairwise(samples)]
    assert sum(gap < 100_000 for gap in gaps) < len(gaps) / 20  # never by both events at once


@pytest.mark.parametrize("flags", [OMITTING, ("-O0",)], ids=["omitted", "kept"])
def test_frame_pointers_are_believed_only_where_they_are_kept(record, build, flags):
    """Rings that are too small for copies make every stack fall back."""
    arguments = "--ring-size", "32K", "--", build("frames.c", *flags), "qsort,realigned", 0.2
    recorder = record(*NO_PROBE, *arguments).wait()
    assert "rings are too small" in recorder.log
    check(samples := recorder.ask("samples"), "qsort,realigned", min_complete=0)
    assert assert_all_counted(recorder, samples)["call_graph"] == "fp"
    assert all(map(fell_back, spins := spinning(samples, "realigned")))
    assert any("main" in names_in(sample) for sample in spins) == (flags != OMITTING)
