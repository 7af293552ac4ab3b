"""In a full recording, a user's history of data mappings goes before anybody's samples."""

import os
from contextlib import closing
from mmap import PROT_READ

import pytest

from harness import (
    OBEY,
    PIPES,
    SHORT_SEGMENTS,
    Puppet,
    Runtime,
    as_user,
    disk_usage,
    kernel_map,
    now,
    our_map,
    patched,
    perfmapctl,
    require_root,
    wait_until,
)
from oracle import is_exact
from perfmapd.store.retention.thinning import thin
from perfmapd.store.segment import Segment

GREEDY = 5001
MB = 1 << 20


@pytest.mark.slow
def test_one_users_flood_of_mappings_costs_nobody_else_samples_or_history(record, build, spawn):
    require_root()
    quiet = Puppet(spawn(build("puppet.c"), **PIPES))
    greedy = Puppet(spawn(*as_user(GREEDY, build("puppet.c")), **PIPES))
    pids = f"{quiet.pid},{greedy.pid}"
    run = record("--max-size", "16M", "--freq", 199, "--pid", pids).begun()
    for puppet in (quiet, greedy):
        puppet.do("mmap", 0, 4096, 1)
        puppet.do("burn", 200)
    start, truth, samples = now(), kernel_map(quiet.pid), run.ask("samples")
    journal = run.state / "segments/00000001/journal"
    while run.status()["history_by_user"] == [] or journal.exists():
        greedy.do("storm", 30_000, PROT_READ)
        assert disk_usage(run.state) <= 16 * MB
    for _ in range(5):
        greedy.do("storm", 30_000, PROT_READ)
        wait_until(lambda: not run.status()["lag_ns"])

    status = run.status()
    assert (status["expired_samples"], status["gaps"]) == (0, [])
    assert [user["uid"] for user in status["history_by_user"]] == [GREEDY]
    assert status["started_wall_ns"] < status["history_wall_ns"] < status["tracked_wall_ns"]
    assert 0 < status["history_days"] < status["sample_days"]
    assert f"for uid {GREEDY}" in perfmapctl(*run.where(), "status").stdout
    assert run.ask("samples")[: len(samples)] == samples != []
    rows = run.ask("maps", quiet.pid, "--at", start)
    assert (our_map(rows), is_exact(rows)) == (truth, True)
    rows = run.ask("maps", greedy.pid, "--at", start)
    assert {("x" in row["perms"], row["exact"]) for row in rows} == {(True, False)}
    for question in (("maps", greedy.pid, "--at", start), ("history", greedy.pid), ("ps",)):
        assert "data mappings has expired" in perfmapctl(*run.where(), *question).stderr
    assert is_exact(run.ask("maps", greedy.pid))
    assert "events before segment" in perfmapctl("--state-dir", run.stop().state, "replay").stderr


@pytest.mark.slow
def test_a_segment_ends_for_its_size_while_a_flood_keeps_the_tracker_committing(
    record, build, spawn
):
    require_root()
    puppet = Puppet(spawn(build("puppet.c"), **PIPES))
    always_commits = patched("replace('recorder.indexer._EVENTS_A_COMMIT', 0)")
    options = ("--max-size", "48M", "--freq", 1, "--call-graph", "fp", "--pid", puppet.pid)
    run = record(*options, prefix=always_commits).begun()
    for _ in range(70):
        puppet.do("storm", 10_000, PROT_READ)
        wait_until(lambda: not run.status()["lag_ns"])
    sizes = [disk_usage(folder) for folder in run.stop().state.glob("segments/*")]
    assert sum(sizes) > 8 * MB > max(sizes)


def thin_all(run, jit_pids=()):
    for folder in sorted(run.state.glob("segments/*")):
        thin(folder, {os.getuid()}, set(jit_pids), lambda: False)


def test_thinning_leaves_every_sample_as_it_was(record, build):
    threads = f"(echo threads 50; echo finish 1; echo child 30) | {build('puppet.c')} >/dev/null"
    script = f"for n in $(seq 300); do /bin/true; done; {threads}; {build('split.c')} 0.3"
    run = record("--freq", 199, "--", "sh", "-c", script, prefix=SHORT_SEGMENTS).wait()
    samples, processes, size = run.ask("samples"), run.ask("ps"), disk_usage(run.state / "segments")
    thin_all(run)
    assert run.ask("samples") == samples != []
    left = run.ask("ps")
    assert all(row in left for row in processes if row["samples"])
    assert len(left) < len(processes) - 100
    assert disk_usage(run.state / "segments") < size
    with closing(Segment(run.state / "segments/00000001", [])) as segment:
        assert segment._db.execute("SELECT count(*) FROM changes").fetchone() == (0,)


def test_thinning_leaves_generated_code_its_names(record, spawn, tmp_path):
    require_root()
    runtime = Runtime(spawn(*OBEY, cwd=tmp_path, **PIPES))
    run = record("--pid", runtime.pid, prefix=SHORT_SEGMENTS).begun()
    asked = []
    at = runtime.do("announce(put(memory()), 'first')")
    for step in (f"unmap({at}) or put(memory(at={at}))", f"announce({at}, 'second')", "0"):
        runtime.do("rest()")
        asked.append((at, "--at", now()))
        runtime.do(step)
    run.stop()
    runtime.map.unlink()
    names = [runtime.name(run, *question)["symbol"] for question in asked]
    assert (names[0], names[-1]) == ("first", "second")
    thin_all(run, [runtime.pid])
    assert [runtime.name(run, *question)["symbol"] for question in asked] == names
