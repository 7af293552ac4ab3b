"""Leaks and crashes, on this kernel's hooks and this machine's registers."""

import subprocess
from pathlib import Path

import pytest

from cpython import SYSTEM
from harness import PIPES, inside, output, wait_until
from makers import (
    assert_both_leaks,
    assert_out_of_memory,
    assert_unloaded_library,
    assert_unmapped_buffer,
    has_in_order,
    limit_memory,
    symbols,
)
from vm.guest import PROGRAMS, ask, status_of, with_hooks

CRASHER = PROGRAMS / "crasher"


@pytest.fixture(scope="module")
def machine(machine):
    """A recorder that has its first unwind rules, which emulation delays until stacks are lost."""

    def has_room():
        before = status_of(machine.socket)["skipped_map_stacks"]
        output(PROGRAMS / "leaker", 50, 5, 20_000, stdin=subprocess.DEVNULL)
        ask(machine.socket, "ps")
        return status_of(machine.socket)["skipped_map_stacks"] == before

    wait_until(has_room)
    return machine


def crash_of(machine, spawn, *command):
    (process := spawn(*command, stdin=subprocess.DEVNULL)).wait()
    (crash,) = ask(machine.socket, "crashes", pids=[process.pid])
    return crash


def test_two_leaks_are_found_amid_churn(machine, spawn):
    leaker = spawn(PROGRAMS / "leaker", 50, 5, 20_000, **PIPES)
    assert_both_leaks(ask(machine.socket, "leaks", int(leaker.stdout.readline())), 50)


def test_a_crash_in_an_unmapped_buffer_names_who_unmapped_it(machine, spawn):
    assert_unmapped_buffer(crash_of(machine, spawn, CRASHER, "unmapped"))


def test_a_crash_in_an_unloaded_library_names_who_unloaded_it(machine, spawn):
    library = PROGRAMS / "plugin"
    assert_unloaded_library(crash_of(machine, spawn, CRASHER, "unloaded", library), library)


def test_a_crash_is_explained_after_a_move_a_protection_or_a_handler(machine, spawn):
    for way, field, function in (
        ("moved", "unmapped_by", "move_buffer"),
        ("sealed", "protected_by", "seal_buffer"),
        ("handler-aborts", "unmapped_by", "free_buffer"),
    ):
        crash = crash_of(machine, spawn, CRASHER, way)
        assert has_in_order(crash[field], function, "main")
        assert has_in_order(crash["mapped_by"], "make_buffer", "main")
        assert crash["access"] == ("write" if way == "sealed" else "read")


def test_an_oom_kill_is_listed_as_a_crash(machine, spawn):
    Path("/sys/fs/cgroup/cgroup.subtree_control").write_text("+memory")
    (cgroup := Path("/sys/fs/cgroup/small")).mkdir()
    limit_memory(cgroup)
    assert_out_of_memory(crash_of(machine, spawn, *inside(cgroup, CRASHER, "greedy")))


def test_pythons_frames_are_read_in_both_hooks(machine, spawn):
    code = """if 1:
        import ctypes, mmap, time
        def make(): return mmap.mmap(-1, 1 << 16)
        def peek(address): ctypes.string_at(address, 8)
        time.sleep(2)
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory := make()))
        memory.close()
        peek(address)"""
    crash = crash_of(machine, spawn, SYSTEM, "-c", code)
    assert "make" in symbols(crash["mapped_by"])
    assert "peek" in symbols(crash["stack"])


def test_kprobes_take_stacks_too(record):
    run = record("--", CRASHER, "unmapped", stdin=subprocess.PIPE, env=with_hooks("kprobes"))
    ask(run.begun().socket, "report")  # the ELF worker starts slower here than a run's end waits
    run.process.stdin.close()
    (crash,) = run.wait(139).ask("crashes")
    assert_unmapped_buffer(crash)
