"""A recording of each format that has been released gives the answers that it gave then."""

import pytest

from harness import NO_PROBE, ask_directory
from kept import answers_in, is_within, unpack
from perfmapd.store import layout
from perfmapd.store.summary import read_summary

RELEASED_FORMATS = (1,)


@pytest.fixture(params=RELEASED_FORMATS)
def kept(request, tmp_path):
    return unpack(f"format-{request.param}", tmp_path)


def test_a_recording_of_a_released_format_answers_as_it_did(kept):
    for question, rows in answers_in(kept).items():
        assert is_within(rows, ask_directory(kept / "state", *question.split())), question


def test_a_recording_of_a_released_format_is_continued_whole(kept, record, build):
    before = ask_directory(kept / "state", "samples")
    run = record(*NO_PROBE, "--", build("split.c"), 0.1, state=kept / "state").wait()
    assert run.ask("samples")[: len(before)] == before != []
    assert "sixty" in run.shares()
    formats = [read_summary(folder).format for folder in sorted(run.state.glob("segments/*"))]
    assert formats[0] < formats[-1] == layout.FORMAT
