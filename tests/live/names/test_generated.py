"""Programs that know what they ran, where and when. Each sample must bear that name, or none."""

import re
import shutil
import subprocess
import sys
from bisect import bisect_left
from collections import Counter

import pytest

from harness import (
    BIN,
    PROGRAMS,
    SHORT_SEGMENTS,
    Run,
    perfmapctl,
    remove_perf_maps,
    require_program,
    require_root,
    rows_of,
    spare_huge_pages,
)

PLAYS = re.findall(r"^@play\ndef (\w+)", (PROGRAMS / "jit/plays.py").read_text(), re.MULTILINE)
LIBRARIES = {
    "alpha.so": "-shared -DNAME=alpha",
    "beta.so": "-shared -DNAME=beta",
    "far/gamma.so": "-shared -DNAME=gamma -Wl,--hash-style=sysv",
    "lld/alpha.so": "-shared -DNAME=alpha -fuse-ld=lld -Wl,--build-id",
    "huge.so": "-shared -DNAME=alpha -DPADDING=0x200000 -fno-toplevel-reorder",
    "alpha.o": "-c -DNAME=alpha",
}
# Those whose names or memory must be carried from one segment to another, or back.
ACROSS_SEGMENTS = [p for p in PLAYS if re.search("exit|mremap|fork|again|merge|whole|in_place", p)]


class Performance:
    """One recording of several plays, each a process of its own."""

    def __init__(self, folder, plays, prefix):
        script = f'for play; do {sys.executable} -S {PROGRAMS}/jit/plays.py "$play"; done'
        arguments = ("--freq", 999, "--unmap-source", "bcc", "--", "sh", "-c", script, "-", *plays)
        with spare_huge_pages(3):
            self.run = Run(folder / "run", arguments, prefix, cwd=folder, stdout=subprocess.PIPE)
            self.truths = rows_of(self.run.process.stdout.read())
        self.run.wait()
        remove_perf_maps(self.run)
        self.samples = sorted(self.run.ask("samples", "--lines"), key=lambda s: s["time_ns"])

    def during(self, truth):
        first, last = (
            bisect_left(self.samples, ns - truth.get("clock_offset", 0), key=lambda s: s["time_ns"])
            for ns in (truth["since"], truth["until"])
        )
        return [s for s in self.samples[first:last] if 0 <= int(s["ip"], 16) - truth["at"] < 64]

    def check(self, play):
        truths = [truth for truth in self.truths if truth["play"] == play]
        assert truths
        for truth in truths:
            names = Counter(sample["symbol"] for sample in self.during(truth))
            assert names.total() > 10, truth
            assert names.keys() <= {truth["name"], None}, (truth, names)
            assert truth.get("may_lack") or names[truth["name"]] > 0.8 * names.total(), truth
            for sample in self.during(truth):
                frame = sample["stack"][0]
                found = sample | {"place": [frame["file"], frame["line"]]}
                for field in {"source", "place", "backdated"} & truth.keys():
                    assert not sample["symbol"] or found[field] == truth[field], (truth, sample)


@pytest.fixture(scope="module")
def perform(build, tmp_path_factory):
    require_root()
    require_program("ld.lld")

    def perform(plays, prefix=(BIN / "perfmapd",)):
        folder = tmp_path_factory.mktemp("plays")
        for name, flags in LIBRARIES.items():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copy(build("image.c", "-fPIC", *flags.split()), folder / name)
        return Performance(folder, plays, prefix)

    return perform


@pytest.fixture(scope="module")
def whole(perform):
    return perform(PLAYS)


@pytest.fixture(scope="module")
def segmented(perform):
    return perform(ACROSS_SEGMENTS, SHORT_SEGMENTS)


@pytest.mark.parametrize("play", PLAYS)
def test_each_sample_has_the_name_of_its_moment(whole, play):
    whole.check(play)


@pytest.mark.parametrize("play", ACROSS_SEGMENTS)
def test_names_hold_across_segments(segmented, play):
    segmented.check(play)


def test_report_and_samples_agree_on_the_count_of_each_name(whole):
    by_report = Counter()
    for row in whole.run.ask("report"):
        by_report[row["symbol"]] += row["self"]
    assert +by_report == Counter(sample["symbol"] for sample in whole.samples)


def test_a_copy_of_the_recording_has_the_names(whole, tmp_path):
    copy = shutil.copytree(whole.run.state, tmp_path / "copy")
    copied = perfmapctl("--state-dir", copy, "report", "--json").stdout
    assert rows_of(copied) == whole.run.ask("report")


def test_a_program_that_writes_a_map_is_not_told_to_set_a_flag(whole):
    truth = next(truth for truth in whole.truths if truth["play"].endswith("anothers_place"))
    pid = whole.during(truth)[0]["pid"]
    notes = perfmapctl(*whole.run.where(), "report", "--pid", pid).stderr
    assert "in JIT code with no name. It names some of its code" in notes
    assert "-X perf" not in notes


def test_damaged_jit_records_are_counted(whole):
    status = whole.run.status()
    assert status["jit_functions"] > 50
    # A line of garbage, a line cut off, and a record. And the line that is written just before an
    # exec, if it was seen only afterwards, since either program might then have written it.
    skipped = 3 + ("stale" not in whole.run.stored_names())
    assert (status["skipped_jit_records"], status["refused_jit_files"]) == (skipped, 0)
    assert status["unsecured_binaries"] == 0


def test_control_characters_in_a_line_never_reach_the_terminal(whole):
    for question in ("report", "samples"):
        shown = perfmapctl(*whole.run.where(), question).stdout
        assert "\\xff\\x1b[2Jé" in shown
        assert "\x1b" not in shown
