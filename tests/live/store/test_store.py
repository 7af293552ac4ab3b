"""A recording keeps opening: continued, cut into segments, killed, damaged or moved."""

import hashlib
import json
import os
import shutil
import time
from datetime import datetime

from harness import (
    BIN,
    NO_PROBE,
    PIPES,
    SHORT_SEGMENTS,
    Puppet,
    assert_refused,
    kernel_map,
    now,
    our_map,
    output,
    perfmapctl,
    perfmapd,
    require_root,
    rows_of,
    wait_until,
)
from perfmapd.kernel.system import fixed_mappings
from perfmapd.model.machine import Hook, Machine
from perfmapd.store.blocks import scan_blocks
from perfmapd.store.journal import decode_events
from perfmapd.store.journal_reader import read_events
from perfmapd.store.recording import Recording
from perfmapd.tracker.tracker import Tracker


def test_a_named_directory_is_continued(record, puppet):
    first = record(*NO_PROBE, "--pid", puppet.pid).begun()
    puppet.do("burn", 200)
    count, gap = first.stop().status()["samples"], now()
    second = record(*NO_PROBE, "--pid", puppet.pid, state=first.state).begun()
    puppet.do("child", 200)
    second.stop()
    assert {"burn", "burn_in_child"} <= second.shares().keys()
    assert second.status()["samples"] == len(second.ask("samples")) > count
    assert [row["pid"] for row in second.ask("ps")].count(puppet.pid) == 1
    assert (" burn_in_child\n" in second.log, " burn\n" in second.log) == (True, False)
    assert "continuing the recording" in second.log
    assert perfmapctl(*second.where(), "maps", puppet.pid, "--at", gap).returncode == 1


def test_each_segment_stands_alone(record, build):
    require_root()
    run = record("--freq", 499, "--", build("puppet.c"), prefix=SHORT_SEGMENTS, **PIPES)
    puppet = Puppet(run.process)
    puppet.pid = puppet.do("fork")
    while len(os.listdir(run.state / "segments")) < 4:
        puppet.do("storm", 100)
        puppet.do("burn", 100)
    puppet.do("burn", 100)
    truth = kernel_map(puppet.pid)
    puppet.quit()
    assert (
        len(run.wait().ask("samples"))
        == run.status()["samples"]
        == sum(r["samples"] for r in run.ask("ps"))
    )
    assert len(run.ask("ps")) == 2
    for segment in sorted((run.state / "segments").iterdir())[:2]:
        shutil.rmtree(segment)
    assert run.shares()["burn"] > 0.7
    assert our_map(run.ask("maps", puppet.pid)) == truth


def test_a_killed_recorders_directory_opens_and_is_continued(record, puppet):
    run = record(*NO_PROBE, "--pid", puppet.pid).begun()
    puppet.do("burn", 300)
    wait_until(lambda: rows_of(perfmapctl("--state-dir", run.state, "report", "--json").stdout))
    time.sleep(0.2)
    run.kill()
    assert not run.status()["recording"]
    assert run.shares()["burn"] > 0.8
    assert record(*NO_PROBE, "--", "true", state=run.state).wait().shares()["burn"] > 0.7


def test_a_damaged_block_costs_that_block_and_is_reported(record, puppet):
    run = record(*NO_PROBE, "--freq", 999, "--pid", puppet.pid).begun()
    for _ in range(3):
        puppet.do("burn", 100)
        run.ask("ps")  # ends a block
    times = [sample["time_ns"] for sample in run.stop().ask("samples")]
    (path,) = run.state.glob("segments/*/samples")
    original = path.read_bytes()
    with path.open("rb") as file:
        block = list(scan_blocks(file.fileno(), 0, len(original)))[1]
    others = [ns for ns in times if not block.header.first_ns <= ns <= block.header.last_ns]
    assert 0 < len(others) < len(times)
    for offset in (block.offset + 5, block.end - 20):  # in its header, and in its body
        path.write_bytes(original[:offset] + b"oops" + original[offset + 4 :])
        done = perfmapctl(*run.where(), "samples", "--json")
        assert [row["time_ns"] for row in rows_of(done.stdout)] == others
        assert "damaged" in done.stderr


def test_damage_anywhere_in_a_segment_costs_no_other_segment(record, puppet):
    first = record(*NO_PROBE, "--freq", 499, "--pid", puppet.pid).begun()
    puppet.do("burn", 100)
    run = record(*NO_PROBE, "--freq", 499, "--pid", puppet.pid, state=first.stop().state).begun()
    puppet.do("child", 100)
    whole = len(run.stop().ask("samples"))
    index, summary = (run.state / "segments/00000001" / name for name in ("index.db", "summary"))
    original = index.read_bytes()
    for damaged in (b"oops" * 2000, original[:12288].ljust(len(original), b"?")):
        index.write_bytes(damaged)
        done = perfmapctl(*run.where(), "report", "--json")
        assert "index.db cannot be read" in done.stderr
        assert sum(row["self"] for row in rows_of(done.stdout)) == whole
        assert run.shares().keys() & {"burn", "burn_in_child"} == {"burn_in_child"}
    index.write_bytes(original)
    summary.write_bytes(summary.read_bytes().replace(b"1", b"2"))
    assert {"burn", "burn_in_child"} <= run.shares().keys()  # since the index has a copy
    index.unlink()
    assert "is left out" in perfmapctl(*run.where(), "report").stderr
    assert "burn_in_child" in run.shares()


def test_a_damaged_copy_of_a_binary_gives_no_names_until_it_is_replaced(record, build):
    program = build("split.c")
    run = record(*NO_PROBE, "--freq", 499, "--", program, 0.2).wait()
    original = program.read_bytes()
    (copy,) = run.state.glob(f"binaries/*/{hashlib.sha256(original).hexdigest()}")
    copy.write_bytes(original.replace(b"sixty", b"fifty"))
    done = perfmapctl(*run.where(), "report", "--json")
    assert {row["symbol"] for row in rows_of(done.stdout) if row["path"] == str(program)} == {None}
    assert sum(row["self"] for row in rows_of(done.stdout)) == run.status()["samples"]
    assert f"is damaged; put the original at {copy}" in done.stderr
    copy.write_bytes(original)
    assert "sixty" in run.shares()


def test_a_newer_format_is_refused_and_left_alone(record):
    run = record(*NO_PROBE, "--", "true").wait()
    marker = run.state / "format.json"
    assert json.loads(marker.read_text()) == {"perfmapd_format": 2}
    marker.write_text('{"perfmapd_format": 99}')
    assert_refused(perfmapctl(*run.where(), "status"), 1, "format 99", "Upgrade")
    assert_refused(perfmapd("--state-dir", run.state, "--", "true"), 1, "format 99")
    assert len(os.listdir(run.state / "segments")) == 1


def test_a_recording_opens_on_read_only_media(record, build):
    require_root()
    state = record(*NO_PROBE, "--", build("split.c"), 0.2).wait().state
    script = f"mount -o bind,ro {state} {state} && {BIN}/perfmapctl --state-dir {state} report"
    assert "sixty" in output("unshare", "--mount", "sh", "-c", script)


def test_the_journal_replays_to_what_the_index_holds(record):
    run = record(
        "--", "sh", "-c", "ls / | sort >/dev/null; /usr/bin/python3 -c 'import json'"
    ).wait()
    tracker = Tracker(Machine(Hook.LOCK if os.geteuid() == 0 else None, True, fixed_mappings()))
    (path,) = run.state.glob("segments/*/journal")
    with path.open("rb") as file:
        for block in scan_blocks(file.fileno(), 0, path.stat().st_size):
            tracker.apply(read_events(file.fileno(), block, decode_events))
    facts = tracker.take_facts()
    with Recording(run.state) as recording:
        (segment,) = recording.oldest_first()
        assert segment.processes() == sorted({fact.id: fact for fact in facts.processes}.values())
        spaces = {binding[:2]: binding.space for binding in facts.mm_bindings}
        all_news = {news.space: news for news in facts.news}
        bindings = [b for fact in segment.processes() for b in segment.mm_bindings(fact.id)]
        assert len(bindings) >= 4  # sh, ls, sort and python3
        for binding in bindings:
            stored = segment.history.lifetimes(binding.space, code_only=False)
            assert set(all_news[spaces[binding[:2]]].lives()) <= set(stored)


def test_a_wall_clock_time_selects_the_same_samples_in_any_zone(record, puppet):
    run = record(*NO_PROBE, "--freq", 499, "--pid", puppet.pid).begun()
    puppet.do("burn", 100)
    time.sleep(0.02)
    middle = time.time()
    time.sleep(0.02)
    puppet.do("child", 100)
    stamp = datetime.fromtimestamp(middle).astimezone().isoformat()
    far_east = os.environ | {"TZ": "XXX-13"}
    clock = output("date", f"--date=@{middle}", "+%H:%M:%S.%6N", env=far_east).strip()
    for _ in ("live", "offline"):
        for moment in (stamp, clock):
            text = perfmapctl(*run.where(), "report", "--since", moment, env=far_east).stdout
            assert (" burn_in_child\n" in text, " burn\n" in text) == (True, False)
        run.stop()
