"""A program that is gone within a block is tracked only when it is asked about, and as exactly."""

import json
import sqlite3
import subprocess
from contextlib import closing

import pytest

from chaos import SEED
from harness import NO_PROBE, PIPES, map_in, our_map, patched, require_root
from oracle import is_exact
from perfmapd.model import events
from perfmapd.model.mapping import FOREVER
from perfmapd.sources.directory import DirectorySource
from perfmapd.store.blocks import scan_blocks
from perfmapd.store.journal import decode_events
from perfmapd.store.journal_reader import decode_with_shortcuts, read_events
from perfmapd.store.recording import Recording
from stored import Stored

COUNT = 100
# The first mapping of the second kind is code, as on arm64, and exec trims it.
LAYOUTS = {"usual": (), "code-first": ("-Wl,-z,noseparate-code",), "static": ("-static",)}


def launch_many(record, program, folder, *arguments, **options):
    """Returns the finished run, and each pid, TIME and map that the programs told of."""
    require_root()
    seeds = range(SEED * COUNT, (SEED + 1) * COUNT)
    script = f"for seed in {' '.join(map(str, seeds))}; do {program} $seed; done >{folder}/told"
    run = record("--freq", 499, *arguments, "--", "sh", "-c", script, **options).wait()
    told = (text.split(None, 2) for text in (folder / "told").read_text().split("@ ")[1:])
    return run, [(int(pid), f"mono:{time_ns}", map_in(maps)) for pid, time_ns, maps in told]


def count_slices(state):
    """Counts the programs that were stored as short ones."""
    with closing(sqlite3.connect(state / "segments/00000001/index.db")) as db:
        return db.execute("SELECT count(*) FROM slices").fetchone()[0]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_asked_only_afterwards_the_map_equals_the_kernels(record, build, tmp_path, layout):
    run, moments = launch_many(record, build("brief.c", "-w", *LAYOUTS[layout]), tmp_path)
    assert len(moments) > 2 * COUNT
    assert count_slices(run.state) > COUNT / 2
    with closing(DirectorySource(run.state)) as source:
        for pid, moment, truth in moments:
            rows = list(source.rows("Maps", {"pid": pid, "at": moment}))
            assert our_map(rows) == truth
            assert is_exact(rows)


def everything(stored):
    found = []
    for fact in stored.segment.processes():
        found += fact, stored.segment.thread_names(fact.id), stored.segment.identities(fact.id)
        for _, since_ns, space, until_ns in stored.segment.mm_bindings(fact.id):
            history = stored.segment.history
            # Whether code was once writable is for data, and may be in a change that is cut out.
            code = [(*m[:4], m[4][:4], *m[5:], ns) for m, ns in history.lifetimes(space, True)]
            found += since_ns, until_ns, sorted(code), sorted(history.lifetimes(space, False))
            found += [*history.changes_in_order(space, 0, FOREVER)], history.lineage(space)[0].heap
            found.append(sorted(interval[1:] for interval in history.inexact_intervals(space)))
    return found


@pytest.mark.parametrize("layout", ["usual", "code-first"])
@pytest.mark.parametrize("source", ["lock", "syscalls", "procfs"])
def test_slices_read_back_as_the_events_would_one_by_one(
    record, build, tmp_path, monkeypatch, source, layout
):
    monkeypatch.setenv("PERFMAPD_PROBE_HOOK", "" if source == "procfs" else source)
    program = build("brief.c", "-w", *LAYOUTS[layout])
    flags = NO_PROBE if source == "procfs" else ()
    run, _ = launch_many(record, program, tmp_path, *flags)
    with Recording(run.state) as recording:
        hook = next(recording.oldest_first()).history.machine.hook
    rivals, journal = [], run.state / "segments/00000001/journal"
    for decode in (decode_events, decode_with_shortcuts):
        (folder := tmp_path / decode.__name__).mkdir()
        rivals.append(stored := Stored(folder, hook))
        with journal.open("rb") as file:
            for block in scan_blocks(file.fileno(), 0, journal.stat().st_size):
                stream = read_events(file.fileno(), block, decode)
                stored.feed(*(event for event in stream if type(event) is not events.Snapshot))
    slow, quick = rivals
    assert everything(quick) == everything(slow)
    assert quick.segment._db.execute("SELECT sum(has_code) FROM slices").fetchone()[0]


def test_watch_shows_the_changes_of_short_programs(record, spawn):
    require_root()
    run = record("--", "sh", **PIPES).begun()
    watch = spawn(*run.offline("watch"), stdout=subprocess.PIPE, text=True)
    print("while sleep 0.05; do /bin/true; done", file=run.process.stdin, flush=True)
    rows = map(json.loads, watch.stdout)
    pid = next(row["pid"] for row in rows if (row["path"] or "").endswith("/true"))
    assert any((row["pid"], row["kind"]) == (pid, "exit") for row in rows)
    run.stop(status=143)


@pytest.mark.parametrize("how", ["rm app", "cp other app", "mv other app"])
def test_a_familiar_file_names_its_last_runs_though_it_changes_at_once(
    record, build, tmp_path, how
):
    require_root()
    for file, name in (("app", "alpha"), ("other", "gamma")):
        (tmp_path / file).write_bytes(build("split.c", "-static", f"-Dsixty={name}").read_bytes())
        (tmp_path / file).chmod(0o755)
    familiar = tmp_path / "familiar"
    patient = patched(
        "replace('recorder.binaries.opener._SETTLED_NS', 0)",
        f"before('native.drain.Drain.add_familiar_file', lambda: open('{familiar}', 'w').close(),"
        f" lambda _, device, inode, generation: inode == {(tmp_path / 'app').stat().st_ino})",
    )
    script = (
        f"until [ -e familiar ]; do ./app 0.02; done; ./app 0.02; ./app 0.02; sleep 0.02; {how}"
    )
    script += "; ! [ -e app ] || ./app 0.05"
    flags = "--freq", 1999, "--call-graph", "fp"  # the unwinder would hurry the capture
    run = record(*flags, "--", "sh", "-c", script, prefix=patient, cwd=tmp_path).wait()
    names = {}
    for sample in run.ask("samples", "--comm", "app"):
        names.setdefault(sample["pid"], set()).update({sample["symbol"]} & {"alpha", "gamma"})
    expected = [{"alpha"}] * 3 + [{"gamma"}] * (how != "rm app")
    assert list(names.values())[-len(expected) :] == expected
    assert run.status()["unsecured_binaries"] == 0
