"""Captured journals, fed through the tracker, give the maps that /proc showed at the time.

recordings/make-journals captures them.
"""

import json
import re
import shutil
from contextlib import suppress

import pytest

from harness import assert_refused, map_in, our_map, perfmapctl, rows_of
from kept import unpack
from perf_data import PerfData
from perfmapd.errors import PerfmapdError
from perfmapd.query import replay_rows
from perfmapd.query.replay import replayed
from perfmapd.sources.directory import DirectorySource
from perfmapd.store.recording import Recording

# With the least share of their maps that must be exact.
CASES = {
    "one-thread": 1,
    "racing-threads": 1,
    "storm-and-shared-space": 1,
    "already-running": 0.5,
    "syscall-hooks": 0.5,
    "no-probe": 0,
}


@pytest.fixture(scope="module")
def journals(tmp_path_factory):
    return unpack("journals", tmp_path_factory.mktemp("journals"))


@pytest.fixture
def copy(journals, tmp_path):
    return shutil.copytree(journals / "one-thread", tmp_path / "state")


def truths(state):
    """Yields a pid, a TIME and the true map then.

    Only an index, which these lack, tells of [vsyscall].
    """
    for truth in rows_of((state / "truth.jsonl").read_text()):
        text = re.sub(r".*\[vsyscall\]\n", "", truth["maps"])
        yield truth["pid"], f"mono:{truth['time_ns']}", map_in(text)


def without_vsyscall(rows):
    return our_map(row for row in rows if row["path"] != "[vsyscall]")


@pytest.mark.parametrize("case", CASES)
def test_a_captured_journal_gives_the_maps_that_proc_showed(journals, case):
    exact = []
    with Recording(journals / case) as recording, replayed(recording) as scratch:
        source = DirectorySource(scratch)
        for pid, moment, truth in truths(journals / case):
            rows = list(source.rows("Maps", {"pid": pid, "at": moment}))
            assert without_vsyscall(rows) == truth, (pid, moment)
            exact.append(rows[0]["exact"])
    assert len(exact) >= 4
    assert sum(exact) >= CASES[case] * len(exact)
    assert any(exact) == (case != "no-probe")


def test_the_command_prints_a_map_and_leaves_no_scratch_files(copy, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(scratch := tmp_path / "tmp"))
    scratch.mkdir()
    pid, moment, truth = next(truths(copy))
    done = perfmapctl("--state-dir", copy, "replay", "--at", moment, "--json")
    assert without_vsyscall(row for row in rows_of(done.stdout) if row["pid"] == pid) == truth
    assert list(scratch.iterdir()) == []


def test_a_recording_of_format_1_replays_to_the_map_in_its_index(tmp_path):
    state = unpack("format-1", tmp_path) / "state"
    (kept,) = tmp_path.glob("maps *.jsonl")
    pid = int(kept.stem.split()[1])
    expected = [{"pid": pid} | row for row in rows_of(kept.read_text())]
    assert list(replay_rows.maps(state, [pid], None, print)) == expected


def test_events_are_listed_one_by_one_even_in_a_storm(journals):
    state = journals / "storm-and-shared-space"
    pid, _, _ = next(truths(state))
    rows = rows_of(perfmapctl("--state-dir", state, "replay", pid, "--events", "--json").stdout)
    assert {row["pid"] for row in rows} == {pid, None}
    unmaps = [row["fields"] for row in rows if row["event"] == "unmapped"]
    assert sum(fields["kind"] == "munmap" for fields in unmaps) > 600
    assert all(fields["start"].startswith("0x") for fields in unmaps)


@pytest.mark.parametrize("case", CASES)
def test_a_captured_journal_names_no_home_or_checkout(journals, case):
    text = json.dumps(list(replay_rows.events(journals / case, [], print)))
    tops = set(re.findall(r'": "/([a-z]+)/', text))
    assert "mnt" in tops
    assert tops <= {"mnt", "usr", "etc", "dev"}


@pytest.mark.parametrize("harm", ["header", "end", "removal"])
def test_a_damaged_journal_is_a_loss_and_never_an_exact_wrong_map(copy, harm):
    (journal,) = copy.glob("segments/*/journal")
    data = journal.read_bytes()
    middle = data.index(b"PMBK", len(data) // 3)
    journal.write_bytes(data[:middle] + b"XXXX" + (data[middle + 4 :] if harm == "header" else b""))
    if harm == "removal":
        journal.unlink()
    with Recording(copy) as recording, replayed(recording) as scratch:
        assert any("lost" in note for note in recording.damage)
        source, answered = DirectorySource(scratch), 0
        for pid, moment, truth in truths(copy):
            with suppress(PerfmapdError):  # the process is not in what is left
                rows = list(source.rows("Maps", {"pid": pid, "at": moment}))
                assert not any(row["exact"] for row in rows) or without_vsyscall(rows) == truth
                answered += 1
    assert answered or harm == "removal"


def test_an_import_is_refused_since_it_has_no_journal(tmp_path):
    data = PerfData()
    data.start(7, "app")
    done = perfmapctl("--state-dir", data.imported(tmp_path), "replay")
    assert_refused(done, 1, "no journal", "--state-dir")
