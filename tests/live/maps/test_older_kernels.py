"""This kernel, with what came later hidden from the recorder, which must find that out itself."""

import os
import re
from pathlib import Path

import pytest

from chaos import (
    A_CHECKPOINT,
    OPERATIONS,
    SEED,
    SLOW_DRAIN,
    TIMEOUT,
    Chaos,
    build_for_32_bits,
    converge,
    hold_to_proc,
    launch,
    meet_at_work,
)
from harness import (
    BIN,
    NO_PROBE,
    PIPES,
    kernel_map,
    our_map,
    patched,
    require,
    require_root,
    wait_until,
)
from oracle import Oracle, family

pytestmark = TIMEOUT
BTF = Path("/sys/kernel/btf/vmlinux")
FEWER = OPERATIONS // 4
# Names in the BTF, by the version that brought them.
NAMES = {
    "BPF_FUNC_task_pt_regs": 515,
    "btf_trace_mmap_lock_acquire_returned": 511,
    "BPF_FUNC_probe_read_kernel": 505,
    "btf_trace_cgroup_attach_task": 505,
}
# Before 6.6 few reports of the heap say so. Here none does.
UNNAMED_HEAP = patched(
    "def unnamed(real, path, *more): return real(path.replace(b'[heap]', b'//anon'), *more)",
    "wrap('store.journal.backing_in', unnamed)",
)


@pytest.fixture
def linux(build, tmp_path):
    """Gives the start of a command that runs the recorder as if on that version: 515 for 5.15."""
    require_root()
    require(BTF.exists(), "needs BTF")

    def linux(version, recorder=(BIN / "perfmapd",)):
        types, symbols = BTF.read_bytes(), Path("/proc/kallsyms").read_bytes()
        for name in (name for name, since in NAMES.items() if version < since):
            types = types.replace(f"\0{name}\0".encode(), f"\0{name[:-1]}X\0".encode())
        if version < 505:
            symbols = re.sub(rb".*bpf_probe_read_(kernel|user).*\n", b"", symbols)
        (tmp_path / "btf").mkdir()
        (tmp_path / "btf" / ("vmlinux" if version >= 504 else "none")).write_bytes(types)
        (tmp_path / "kallsyms").write_bytes(symbols)
        library = build("old_kernel.c", "-shared", "-fPIC", f"-DVERSION={version}")
        script = (
            f"mount --bind {tmp_path}/btf {BTF.parent}; mount --bind {tmp_path}/kallsyms "
            f'/proc/kallsyms; LD_PRELOAD={library} exec "$@"'
        )
        return "unshare", "--mount", "sh", "-ec", script, "-", *recorder

    return linux


@pytest.mark.parametrize("threads", [1, 4])
def test_the_heap_is_named_though_reports_call_it_anonymous(record, build, threads):
    hold_to_proc(*launch(record, build("chaos.c"), prefix=UNNAMED_HEAP), threads, FEWER)


def test_the_heap_of_a_running_process_is_named_though_reports_call_it_anonymous(
    record, build, spawn
):
    require_root()
    chaos = Chaos(spawn(build("chaos.c"), SEED, **PIPES))
    run = record("--unmap-source", "bcc", "--pid", chaos.pid, prefix=UNNAMED_HEAP)
    meet_at_work(run, chaos)
    hold_to_proc(run, chaos, 4, FEWER, allows_inexact=True)


def test_5_15_is_exact_with_racing_threads(record, build, linux):
    status = hold_to_proc(*launch(record, build("chaos.c"), prefix=linux(515)), 4, FEWER)
    assert status["unmap_hook"] == "lock"


@pytest.mark.parametrize(("version", "operations"), [(510, OPERATIONS), (504, FEWER)])
def test_the_system_calls_hooks_are_exact_for_one_thread(record, build, linux, version, operations):
    run, chaos = launch(record, build("chaos.c"), "--data", prefix=linux(version))
    status = hold_to_proc(run, chaos, 1, operations)
    assert (status["unmap_source"], status["unmap_hook"]) == ("bcc", "syscalls")
    assert "5.15" in status["unmap_reason"]
    pages = run.ask("pages")
    assert pages
    assert {row["page_size"] for row in pages} == {None}


def test_the_system_calls_hooks_are_exact_for_a_32_bit_process(record, build):
    environment = os.environ | {"PERFMAPD_PROBE_HOOK": "syscalls"}
    run, chaos = launch(record, build_for_32_bits(build), env=environment)
    assert hold_to_proc(run, chaos, 1, FEWER)["unmap_hook"] == "syscalls"


@pytest.mark.slow
def test_the_system_calls_hooks_give_racing_threads_a_right_map_or_an_inexact_one(
    record, build, linux
):
    hold_to_proc(*launch(record, build("chaos.c"), prefix=linux(510)), 4, allows_inexact=True)


@pytest.mark.parametrize("target", ["--pid", "--cgroup"])
@pytest.mark.slow
def test_the_system_calls_hooks_give_a_running_process_a_right_map_or_an_inexact_one(
    record, build, spawn, cgroup, linux, target
):
    chaos = Chaos(spawn(build("chaos.c"), SEED, **PIPES))
    (cgroup / "cgroup.procs").write_text(str(chaos.pid))
    chaos.do("run", 4 * A_CHECKPOINT, 4)
    arguments = "--unmap-source", "bcc", target, chaos.pid if target == "--pid" else cgroup
    run = record(*arguments, prefix=linux(504)).begun()
    hold_to_proc(run, chaos, 4, FEWER, allows_inexact=True)


def test_with_no_btf_the_map_converges_and_status_says_why(record, build, linux):
    run = record("--", build("chaos.c"), SEED, prefix=linux(503), **PIPES)
    chaos = Chaos(run.process)
    chaos.do("run", 4 * A_CHECKPOINT, 4)
    for pid in family(chaos.pid):
        assert our_map(run.ask("maps", pid)) == kernel_map(pid)
    status = run.status()
    assert status["unmap_source"] == "procfs"
    assert "CONFIG_DEBUG_INFO_BTF" in status["unmap_reason"]


def test_lost_map_events_are_counted_though_nothing_follows_them(record, build, linux):
    prefix = linux(515, SLOW_DRAIN)
    run, chaos = launch(record, build("chaos.c"), "--ring-size", "8K", prefix=prefix)
    run.pause()
    chaos.do("run", 2000, 4)
    run.resume()
    converge(Oracle(run), chaos)
    wait_until(lambda: run.status()["lost_by_cause"]["map_ring"] > 1000)


def test_the_lost_samples_of_a_command_that_has_ended_are_counted(record, build, linux):
    arguments = "--event", "cpu-clock", "--freq", 1000, "--ring-size", "8K", "--call-graph", "fp"
    command = "sh", "-c", f"echo begun; read go; {build('split.c')} 1; echo done"
    run = record(*NO_PROBE, *arguments, "--", *command, prefix=linux(515), **PIPES)
    assert run.process.stdout.readline() == "begun\n"
    run.pause()
    print(file=run.process.stdin, flush=True)
    assert run.process.stdout.readline() == "done\n"
    run.resume()
    status = run.wait().status()
    assert status["lost_by_cause"]["sample_ring"] > status["samples"] > 0
