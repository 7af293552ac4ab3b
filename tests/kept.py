"""The recordings in recordings/, each with the answers that it gave when it was made."""

import tarfile

from harness import ROOT, rows_of

ELSEWHERE = ("state_dir",)  # in `status`


def unpack(name, folder):
    with tarfile.open(ROOT / f"tests/recordings/{name}.tar.xz") as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (path := folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(archive.extractfile(member).read())
    return folder


def answers_in(folder):
    answers = {path.stem: rows_of(path.read_text()) for path in folder.glob("*.jsonl")}
    assert {"compiled", "generated"} <= {row["symbol"] for row in answers["report"]}
    assert all(answers.values())
    return answers


def is_within(old, new):
    """Fields may have been added since."""
    if isinstance(old, dict):
        return all(key in ELSEWHERE or is_within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new
