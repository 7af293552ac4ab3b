"""Each segment has its own format number, and its summary is read accordingly."""

import json
import zlib

import pytest

from harness import ask_directory, perfmapctl, rows_of
from perfmapd.model.units import EventUnit, perf_event_units
from perfmapd.store.summary import LaterFormatError, Summary, TargetKind, read_summary
from perfmapd.store.writer import StoreWriter


def stored_summary(folder):
    return json.loads((folder / "summary").read_text().splitlines()[0])


def set_format(folder, format):
    text = json.dumps(stored_summary(folder) | {"format": format}).encode()
    (folder / "summary").write_bytes(b"%s\n%08x\n" % (text, zlib.crc32(text)))


def test_a_format_1_summary_gains_its_target_kind_and_units(state):
    summary = read_summary(state / "segments/00000001")
    assert (summary.format, summary.is_whole_job) == (1, True)
    assert summary.setup.target_kind is TargetKind.COMMAND
    assert summary.setup.event_units == {"cpu-clock:u": "nanoseconds", "page-faults": "count"}
    assert Summary.decode(summary.encode()) == summary


@pytest.mark.parametrize(
    ("target", "kind"),
    [
        ("the whole machine", TargetKind.MACHINE),
        ("the cgroup /web", TargetKind.CGROUP),
        ("pid 7, 8", TargetKind.PIDS),
        ("what perf recorded in perf.data", TargetKind.IMPORT),
    ],
)
def test_only_a_command_is_a_whole_job_in_format_1(state, target, kind):
    found = stored_summary(state / "segments/00000001")
    found["setup"]["target"] = target
    summary = Summary.decode(json.dumps(found))
    assert (summary.setup.target_kind, summary.is_whole_job) == (kind, False)


def test_unknown_keys_of_a_summary_are_ignored(state):
    summary = read_summary(state / "segments/00000001")._replace(format=2)
    found = json.loads(summary.encode())
    for part in (found, found["setup"], found["totals"]):
        part["added_later"] = 1
    assert Summary.decode(json.dumps(found)) == summary


@pytest.mark.parametrize("number", [1, 2])
def test_a_segment_of_a_later_format_is_a_gap_and_the_rest_is_read(state, number):
    everything = ask_directory(state, "samples")
    set_format(state / f"segments/{number:08}", 99)
    done = perfmapctl("--state-dir", state, "samples", "--json")
    assert 0 < len(rows_of(done.stdout)) < len(everything)
    assert "format 99" in done.stderr
    assert "missing" not in done.stderr
    (status,) = ask_directory(state, "status")
    assert [gap["cause"] for gap in status["gaps"]] == ["later_format"]


def test_a_recording_is_not_continued_after_a_segment_of_a_later_format(state):
    set_format(state / "segments/00000002", 99)
    with pytest.raises(LaterFormatError, match="format 99"):
        StoreWriter(state)


def test_modifiers_and_terms_do_not_change_the_unit_of_an_event():
    units = perf_event_units(["cycles:u", "cpu-clock/freq=99/", "stalled-cycles-backend"])
    assert list(units.values()) == [EventUnit.CYCLES, EventUnit.NANOSECONDS, EventUnit.COUNT]
