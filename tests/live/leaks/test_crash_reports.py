"""`crashes`, on programs that die in known ways."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from harness import (
    NO_PROBE,
    PIPES,
    PUNCTUAL_SEGMENTS,
    inside,
    perfmapctl,
    plugin,
    require,
    require_root,
    wait_until,
)
from makers import (
    assert_out_of_memory,
    assert_unloaded_library,
    assert_unmapped_buffer,
    has_in_order,
    limit_memory,
    symbols,
)
from perfmapd import Client
from perfmapd.store.retention.thinning import thin

SEGV, ABORT = 128 + signal.SIGSEGV, 128 + signal.SIGABRT


@pytest.fixture
def crasher(build):
    require_root()
    return build("crasher.c", "-fomit-frame-pointer", "-w")


@pytest.fixture
def crash(record, crasher):
    """Runs the crasher to its end, and gives the run and its one crash."""

    def crash(*way, status=SEGV, flags=(), **options):
        run = record(*flags, "--", crasher, *way, stdin=subprocess.DEVNULL, **options).wait(status)
        (found,) = run.ask("crashes")
        return run, found

    return crash


@pytest.fixture
def memory_cgroup():
    """Makes a cgroup with a limit, in whichever hierarchy has the memory controller."""
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    old = [Path(m[1]) for m in mounts if m[2] == "cgroup" and "memory" in m[3].split(",")]
    roots = old or [Path(m[1]) for m in mounts if m[2] == "cgroup2"]
    require(roots and os.access(roots[0], os.W_OK), "needs cgroups")
    (path := roots[0] / f"perfmapd-test-memory-{os.getpid()}").mkdir()
    try:
        if old:
            (path / "memory.limit_in_bytes").write_text("44M")
            (path / "memory.swappiness").write_text("0")
        else:
            require((path / "memory.max").exists(), "needs the memory controller")
            limit_memory(path)
        yield path
    finally:
        wait_until(lambda: not (path / "cgroup.procs").read_text())
        path.rmdir()


def test_a_read_of_an_unmapped_buffer_has_all_three_stacks(crash):
    run, found = crash("unmapped")
    assert_unmapped_buffer(found)
    assert run.status()["crashes"] == 1
    said = run.log[run.log.index("SIGSEGV") :]
    order = ["which was anonymous memory", "read_buffer", "(janitor)", "free_buffer", "make_buffer"]
    assert sorted(order, key=said.index) == order


def test_a_call_into_an_unloaded_library_names_the_function(crash, build):
    library = plugin(build, "greet")
    run, found = crash("unloaded", library)
    assert_unloaded_library(found, library)
    assert f"which was greet in {library}, and was unmapped" in run.log


def test_crashes_of_a_running_shells_children_are_explained_live(record, spawn, crasher, build):
    library = plugin(build, "greet")
    script = f"read a; {crasher} unmapped <&-; {crasher} unloaded {library} <&-; echo; read a"
    shell = spawn("sh", "-c", script, **PIPES)
    run = record("--pid", shell.pid).begun()
    print(file=shell.stdin, flush=True)
    shell.stdout.readline()
    with Client(run.socket) as client:
        first, second = live = client.crashes()
        assert client.crashes(pids=[second["pid"]]) == [second]
        assert client.crashes(until=f"mono:{second['time_ns'] - 1}") == [first]
    assert_unmapped_buffer(first)
    assert_unloaded_library(second, library)
    assert run.stop().ask("crashes") == live


def test_a_crash_is_explained_by_a_map_and_an_unmap_in_earlier_segments(crash):
    run, found = crash("long-unmapped", prefix=PUNCTUAL_SEGMENTS)
    assert len(list(run.state.glob("segments/*"))) > 3
    assert_unmapped_buffer(found)


@pytest.mark.parametrize(
    ("way", "cause", "leaf", "words"),
    [
        ("null", "never_mapped", "read_buffer", "a read of 0x8, which was never mapped"),
        ("wild", "never_mapped", "write_buffer", "a write to 0x123450000, which was never mapped"),
        ("moved", "unmapped", "read_buffer", "by mremap, which moved it to 0x"),
        ("overflow", "stack_overflow", "recurse", "the guard gap below the stack"),
        ("thread-overflow", "guard_page", "recurse", "a guard page"),
    ],
)
def test_a_crash_report_says_what_was_at_the_address(crash, way, cause, leaf, words):
    _, found = crash(way)
    assert (found["cause"], found["stack"][0]["symbol"]) == (cause, leaf)
    assert words in found["explanation"]
    assert (found["mapped_by"] is None) == (way in ("null", "wild", "overflow"))


@pytest.mark.parametrize(
    ("way", "cause", "protector"),
    [("sealed", "protected", "seal_buffer"), ("guard", "guard_page", "add_guard")],
)
def test_a_crash_report_says_who_protected_the_memory(crash, way, cause, protector):
    _, found = crash(way)
    assert (found["cause"], found["access"], found["unmapped_by"]) == (cause, "write", None)
    assert has_in_order(found["protected_by"], protector, "main")
    assert has_in_order(found["mapped_by"], "make_buffer", "main")


def test_a_read_past_the_end_of_a_file_names_the_file_and_who_mapped_it(crash, tmp_path):
    (path := tmp_path / "short").write_text("text")
    _, found = crash("short-file", path, status=128 + signal.SIGBUS)
    assert (found["signal"], found["cause"]) == ("SIGBUS", "past_end_of_file")
    assert found["path"] == str(path)
    assert has_in_order(found["mapped_by"], "map_file", "main")


def test_an_illegal_instruction_has_its_function_and_stack(crash):
    _, found = crash("illegal", status=128 + signal.SIGILL)
    assert (found["cause"], found["symbol"]) == ("illegal_instruction", "go_wrong")
    assert symbols(found["stack"])[:2] == ["go_wrong", "main"]


@pytest.mark.parametrize("way", ["abort", "recovers-then-aborts"])
def test_an_abort_is_not_blamed_on_a_fault_that_was_handled(crash, way):
    _, found = crash(way, status=ABORT)
    assert (found["signal"], found["cause"], found["address"]) == ("SIGABRT", "abort", None)
    assert has_in_order(found["stack"], "abort", "give_up")


@pytest.mark.parametrize(
    ("way", "fatal"), [("raised-again", signal.SIGSEGV), ("handler-aborts", signal.SIGABRT)]
)
def test_a_handler_that_ends_the_process_does_not_hide_the_fault(crash, way, fatal):
    _, found = crash(way, status=128 + fatal)
    assert (found["signal"], found["fatal_signal"]) == ("SIGSEGV", fatal.name)
    assert symbols(found["stack"])[:2] == ["read_buffer", "main"]
    assert has_in_order(found["unmapped_by"], "free_buffer", "main")


def test_a_flood_of_handled_faults_is_no_crash_and_is_not_stored(record, crasher):
    run = record("--", crasher, "recovers", stdin=subprocess.DEVNULL).wait()
    status = run.status()
    assert (run.ask("crashes"), status["crashes"]) == ([], 0)
    assert status["map_events"] + status["map_stacks"] < 100
    assert sum(path.stat().st_size for path in run.state.glob("segments/*/map-stacks")) < 2000


def test_a_signal_from_another_process_is_told_apart(record, spawn, crasher):
    victim = spawn(crasher, "waits", stdin=subprocess.DEVNULL)
    run = record("--pid", victim.pid).begun()
    victim.send_signal(signal.SIGSEGV)
    (found,) = run.wait().ask("crashes")
    assert (found["cause"], found["address"]) == ("sent", None)


def test_pythons_frames_are_in_the_stacks(record, tmp_path):
    require_root()
    (script := tmp_path / "script.py").write_text(
        "import ctypes, mmap, time\n"
        "def make(): return mmap.mmap(-1, 1 << 16)\n"
        "def drop(memory): memory.close()\n"
        "def peek(address): ctypes.string_at(address, 8)\n"
        "time.sleep(0.5)\n"
        "address = ctypes.addressof(ctypes.c_char.from_buffer(memory := make()))\n"
        "drop(memory)\n"
        "peek(address)\n"
    )
    run = record("--", sys.executable, "-X", "faulthandler", script, cwd=tmp_path).wait(SEGV)
    (found,) = run.ask("crashes")
    for field, name, line in (
        ("mapped_by", "make", 2),
        ("unmapped_by", "drop", 3),
        ("stack", "peek", 4),
    ):
        own = [(f["symbol"], f["line"]) for f in found[field] if f["path"] == str(script)]
        assert own == [(name, line), ("<module>", line + 4)]


def test_an_oom_kill_has_the_largest_and_the_growing_stacks(record, crasher, memory_cgroup):
    command = inside(memory_cgroup, crasher, "greedy")
    run = record("--", *command, stdin=subprocess.DEVNULL).wait(128 + signal.SIGKILL)
    (found,) = run.ask("crashes")
    assert_out_of_memory(found)
    assert "The OOM killer ended it" in run.log


def test_a_sigkill_that_is_not_the_oom_killers_is_no_crash(record):
    require_root()
    assert record("--", "sh", "-c", "kill -9 $$").wait(128 + signal.SIGKILL).ask("crashes") == []


@pytest.mark.parametrize("flags", [["--no-map-stacks"], ["--call-graph", "none"]])
def test_with_no_map_stacks_a_crash_has_its_cause_and_names_the_flag(crash, flags):
    run, found = crash("unmapped", flags=flags)
    assert (found["cause"], found["mapped_by"], found["unmapped_by"]) == ("unmapped", None, None)
    assert (found["stack"] is None) == ("none" in flags)
    assert "Record without --no-map-stacks" in run.log
    assert run.status()["map_stacks"] == run.status()["skipped_map_stacks"] == 0


def test_without_the_probe_each_command_says_that_it_needs_it(record, crasher):
    run = record(*NO_PROBE, "--", crasher, "unmapped", stdin=subprocess.DEVNULL).wait(SEGV)
    assert "crashes need the probe" in run.log
    (process,) = run.ask("ps")
    pid = process["pid"]
    for question in (
        *(["crashes"], ["leaks"], ["leaks", pid], ["history", pid], ["resolve", pid, "0x8"]),
        ["report", "--event", "live-bytes"],
    ):
        done = perfmapctl(*run.where(), *question)
        assert (done.returncode, "need the probe" in done.stderr) == (0, True), question


def test_the_hooks_on_system_calls_take_stacks_too(crash):
    run, found = crash("unmapped", env=os.environ | {"PERFMAPD_PROBE_HOOK": "syscalls"})
    assert run.status()["unmap_hook"] == "syscalls"
    assert_unmapped_buffer(found)


def test_thinning_drops_stacks_but_for_those_that_explain_a_crash(record, crasher, build):
    script = f"{build('leaker.c')} 200 5 0 >/dev/null; {crasher} unmapped"
    run = record("--", "sh", "-c", script, stdin=subprocess.DEVNULL).wait(SEGV)
    (stacks,), crashes = run.state.glob("segments/*/map-stacks"), run.ask("crashes")
    size = stacks.stat().st_size
    thin(stacks.parent, {0}, set(), lambda: False)
    assert stacks.stat().st_size < size / 4
    assert run.ask("crashes") == crashes
    assert_unmapped_buffer(crashes[0])
