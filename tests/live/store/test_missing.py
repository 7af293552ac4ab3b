"""A copy of a recording that lacks some of it says so."""

import shutil

import pytest

from harness import NO_PROBE, ask_directory, perfmapctl, rows_of


@pytest.fixture
def copy(varied, tmp_path):
    return shutil.copytree(varied.state, tmp_path / "copy")


def segments_of(state):
    return sorted(state.glob("segments/*"))


def causes(state):
    return [gap["cause"] for gap in ask_directory(state, "status")[0]["gaps"]]


def report(state):
    done = perfmapctl("--state-dir", state, "report", "--json")
    return rows_of(done.stdout)[0], done.stderr


def test_a_whole_copy_has_no_gap(copy):
    row, notes = report(copy)
    assert (causes(copy), "missing" in notes, row["whole_job"]) == ([], False, True)


@pytest.mark.parametrize("index", [0, 2, -1])
@pytest.mark.parametrize("leaves_folder", [False, True])
def test_a_missing_segment_is_a_gap_with_a_note(varied, copy, index, leaves_folder):
    shutil.rmtree(folder := segments_of(copy)[index])
    if leaves_folder:
        folder.mkdir()
    row, notes = report(copy)
    (status,) = ask_directory(copy, "status")
    assert status["samples"] - status["missing_samples"] == row["event_samples"]
    assert (causes(copy), "are missing" in notes, row["whole_job"]) == (["missing"], True, False)
    assert (status["expired_samples"], "expired" in notes) == (0, False)


@pytest.mark.parametrize("index", [2, -1])
def test_a_missing_segment_is_noticed_without_the_extent_file(copy, index):
    (copy / "extent").unlink()
    shutil.rmtree(segments_of(copy)[index])
    assert causes(copy) == ["missing"]


def test_a_last_run_that_is_missing_is_noticed_by_every_query(varied, copy, record):
    before = segments_of(copy)
    record(*NO_PROBE, "--", "true", state=copy).wait()
    assert causes(copy) == ["stopped"]
    for folder in segments_of(copy)[len(before) :]:
        shutil.rmtree(folder)
    assert causes(copy) == ["missing"]
    assert "are missing" in perfmapctl("--state-dir", copy, "maps", varied.samples[0]["pid"]).stderr


@pytest.mark.parametrize("name", ["samples", "index.db"])
@pytest.mark.parametrize("kept_share", [None, 0, 0.5])
def test_a_missing_or_shortened_file_is_named(copy, name, kept_share):
    busiest = max(segments_of(copy), key=lambda folder: (folder / "samples").stat().st_size)
    data = (path := busiest / name).read_bytes()
    path.unlink()
    if kept_share is not None:
        path.write_bytes(data[: int(len(data) * kept_share)])
    assert str(path) in report(copy)[1]


def test_missing_jit_names_are_noted(copy):
    shutil.rmtree(copy / "listings")
    assert "JIT code has no names" in report(copy)[1]
