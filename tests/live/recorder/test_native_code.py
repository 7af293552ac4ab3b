"""What the C promises of a running recorder: the libraries that it links, and its BPF loader."""

import os
from pathlib import Path

import pytest

from harness import NO_PROBE, require_root, wait_until
from perfmapd.kernel.probe import BpfLoader, ProbeError
from perfmapd.native import syscalls


def test_a_recorder_that_unwinds_and_names_maps_neither_libdw_nor_libelf(record, puppet):
    recorder = record(*NO_PROBE, "--call-graph", "dwarf", "--pid", puppet.pid).begun()
    puppet.do("burn", 100)
    assert "burn" in recorder.shares()
    wait_until(lambda: recorder.status()["complete_stacks"])
    maps = Path(f"/proc/{recorder.process.pid}/maps").read_text()
    assert "/_ffi.abi3.so" in maps
    assert [name for name in ("/_elf.", "/libdw", "/libelf", "/libZydis") if name in maps] == []


def test_the_loader_gives_each_map_and_function_by_name():
    require_root()
    program = BpfLoader(["unmaps:pids"]).next_program()
    try:
        kinds = {name: os.readlink(f"/proc/self/fd/{fd}") for name, fd in program.fds.items()}
        assert kinds["targets"] == "anon_inode:bpf-map"
        assert kinds["sampled"] == "anon_inode:bpf-prog"
        assert syscalls.bpf_get(program.fds["missed"], 0) == 0
    finally:
        program.close()


def test_a_program_that_cannot_be_loaded_costs_no_other():
    require_root()
    before = set(os.listdir("/proc/self/fd"))
    loader = BpfLoader(["absent", "runtimes:all"])
    with pytest.raises(ProbeError, match="absent"):
        loader.next_program()
    program = loader.next_program()
    assert "begin" in program.fds
    program.close()
    assert set(os.listdir("/proc/self/fd")) <= before
