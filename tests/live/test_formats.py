"""A recording of each format that has been released gives the answers that it gave then."""

import tarfile

import pytest

from harness import BIN, NO_PROBE, ROOT, output, rows_of
from perfmapd.store.layout import FORMAT

ELSEWHERE = ("state_dir",)  # in `status`


def is_within(old, new):
    """Fields may have been added since."""
    if isinstance(old, dict):
        return all(key in ELSEWHERE or is_within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


@pytest.fixture(params=range(1, FORMAT + 1))
def kept(request, tmp_path):
    with tarfile.open(ROOT / f"tests/recordings/format-{request.param}.tar.xz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (path := tmp_path / member.name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(archive.extractfile(member).read())
    return tmp_path


def ask(folder, *question):
    return rows_of(output(BIN / "perfmapctl", "--state-dir", folder / "state", *question, "--json"))


def test_it_answers_as_it_did(kept):
    answers = {path.stem: rows_of(path.read_text()) for path in kept.glob("*.jsonl")}
    assert {"compiled", "generated"} <= {row["symbol"] for row in answers["report"]}
    for question, rows in answers.items():
        assert rows
        assert is_within(rows, ask(kept, *question.split())), question


def test_it_is_continued_whole(kept, record, build):
    before = ask(kept, "samples")
    run = record(*NO_PROBE, "--", build("split.c"), 0.1, state=kept / "state").wait()
    assert run.ask("samples")[: len(before)] == before
    assert "sixty" in run.shares()
