"""Commands, processes and cgroups, on each kind of hook."""

from pathlib import Path

import pytest

from chaos import SEED, Chaos, hold_to_proc, launch, meet_at_work
from harness import BIN, PIPES, inside, output, rows_of
from vm.guest import (
    PROGRAMS,
    SHARES,
    USUAL_HOOKS,
    short_lives_that_nobody_sees,
    split_shares,
    status_of,
    with_hooks,
)

OPERATIONS = 3000


@pytest.mark.parametrize("hooks", {USUAL_HOOKS: None, "kprobes": None})
def test_a_command_with_racing_threads_is_followed_exactly(record, hooks):
    run, chaos = launch(record, PROGRAMS / "chaos", env=with_hooks(hooks))
    assert hold_to_proc(run, chaos, 4, OPERATIONS)["unmap_reason"].endswith(hooks)


def test_a_running_cgroup_is_followed_exactly(record, spawn):
    (cgroup := Path("/sys/fs/cgroup/chaos")).mkdir()
    chaos = Chaos(spawn(*inside(cgroup, PROGRAMS / "chaos", SEED), **PIPES))
    run = record("--cgroup", cgroup).begun()
    meet_at_work(run, chaos)
    chaos.do("exec", SEED)
    hold_to_proc(run, chaos, 4, OPERATIONS)


def test_only_a_commands_own_samples_are_kept(record, spawn):
    spawn(PROGRAMS / "frames", "qsort", 300)
    rows = record("--", PROGRAMS / "split", 2, 10).wait().ask("report", "--by", "function")
    assert not {"sort", "compare"} & {row["symbol"] for row in rows}
    shares = split_shares((row["symbol"], row["self_share"]) for row in rows)
    assert shares == pytest.approx(SHARES, abs=0.05)


def test_on_system_calls_a_user_sees_their_short_processes(record):
    run = record(env=with_hooks("syscalls")).begun()
    assert status_of(run.socket)["unmap_hook"] == "syscalls"
    seen = short_lives_that_nobody_sees(run.socket)
    assert (seen.count("true"), "dash" in seen, "echo" in seen) == (2, True, True), seen


def test_yama_and_cgroup_v1_are_named_with_their_cures(record, sysctl, public):
    (v1 := public / "v1").mkdir()
    output("mount", "-t", "cgroup", "-o", "perf_event", "none", v1)
    sysctl("kernel.perf_event_paranoid", 2)
    sysctl("kernel.yama.ptrace_scope", 2)
    powerless = "setpriv", "--bounding-set=-all"
    rows = rows_of(output(*powerless, "perfmapctl", "doctor", "--json"))
    fixes = {row["check"]: row["fix"] for row in rows}
    assert "kernel.yama.ptrace_scope=0" in fixes["yama"]
    assert "unified_cgroup_hierarchy" in fixes["cgroup_v2"]
    log = record("--", "true", prefix=(*powerless, BIN / "perfmapd")).wait().log
    assert "kernel.yama.ptrace_scope=0" in log
    log = record("--cgroup", "/sys/fs/cgroup").wait(status=1).log
    assert "the perf_event controller belongs to cgroup v1" in log
