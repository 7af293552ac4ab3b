"""`report` and `diff` count in C. `samples` names each sample by itself, and is their oracle."""

import re
from collections import Counter
from itertools import pairwise

import pytest

from harness import NO_PROBE, assert_refused, inside, perfmapctl, rows_of
from odd_names import NAMES


def functions_of(sample):
    """Lists a sample's functions, leaf first, less the outermost callers that are in no code."""
    stack = [(frame["symbol"] or frame.get("label"), frame["path"]) for frame in sample["stack"]]
    first_user_frame = sum(frame["kind"] == "kernel" for frame in sample["stack"])
    while len(stack) > first_user_frame + 1 and stack[-1] == (None, None):
        stack.pop()
    return stack + [(None, "[truncated]")] * bool(sample["truncated"])


def counts(rows, figure, *fields):
    named = (row | {"symbol": row["symbol"] or row.get("label")} for row in rows)
    return +Counter({tuple(row[field] for field in fields): row[figure] for row in named})


def test_self_and_total_are_those_of_the_samples(varied):
    stacks = list(map(functions_of, varied.samples))
    assert counts(varied.report, "self", "symbol", "path") == Counter(s[0] for s in stacks)
    totals = Counter(function for stack in stacks for function in set(stack))
    assert counts(varied.report, "total", "symbol", "path") == totals
    assert {*NAMES, "sixty"} <= {row["symbol"] for row in varied.report}
    unnamed = sum(not sample["symbol"] for sample in varied.samples) / len(varied.samples)
    assert unnamed > 0.01
    for row in varied.report:
        assert row["unnamed_share"] == pytest.approx(unnamed)
        assert (row["event_samples"], row["lost_share"]) == (len(varied.samples), varied.lost_share)


@pytest.mark.parametrize(("flag", "symbol"), [("--callers", "sixty"), ("--callees", "main")])
def test_callers_and_callees_are_the_direct_ones(varied, flag, symbol):
    own, other = (0, 1) if flag == "--callers" else (1, 0)
    selves, totals = Counter(), Counter()
    for sample in varied.samples:
        calls = list(pairwise(functions_of(sample)))
        totals.update({call[other] for call in calls if call[own][0] == symbol})
        selves.update(call[other] for call in calls[:1] if call[own][0] == symbol)
    rows = varied.ask("report", flag, symbol)
    assert totals.total() > 300
    assert counts(rows, "total", "symbol", "path") == totals
    assert counts(rows, "self", "symbol", "path") == selves


@pytest.mark.parametrize(
    ("by", "fields"),
    [("binary", ["path"]), ("process", ["pid", "comm"]), ("thread", ["tid", "comm"])],
)
def test_report_groups_by_binary_process_and_thread(varied, by, fields):
    expected = Counter(tuple(sample[field] for field in fields) for sample in varied.samples)
    assert counts(varied.ask("report", "--by", by), "self", *fields) == expected
    text = perfmapctl(*varied.where(), "report", "--by", by).stdout
    assert re.match(
        rf"{len(varied.samples)} samples of cpu-clock, [\d.]+% with no name; lost: {varied.lost}\b",
        text,
    )


def test_a_line_is_the_innermost_and_a_cgroup_has_its_unit(record, build, cgroup):
    (unit := cgroup / "web.service").mkdir()
    command = inside(unit, build("inlined.c", "-g"))
    run = record(*NO_PROBE, "--freq", 999, "--cgroup", cgroup).begun()
    record(*NO_PROBE, "--", *command).wait()
    top = run.ask("report", "--by", "line")[0]
    assert (top["symbol"], top["file"].rpartition("/")[2], top["line"]) == (
        "innermost",
        "inlined.c",
        5,
    )
    calls = run.ask("report", "--by", "line", "--callers", "local")
    assert [(row["symbol"], row["line"]) for row in calls] == [("main", 13)]
    assert run.ask("report", "--by", "file")[0]["file"] == top["file"]
    assert run.ask("report", "--by", "unit")[0]["unit"] == "web.service"
    assert run.ask("report", "--by", "cgroup")[0]["cgroup"].endswith("/web.service")


def test_a_query_that_makes_no_sense_is_refused(varied):
    for question, phrase in (
        (("report", "--by", "process", "--callers", "main"), "no callers"),
        (("report", "--by", "object", "--callees", "main"), "no callers"),
        (("report", "--callers", "a", "--callees", "b"), "not allowed"),
        (("diff", "yesterday..-1s"), "not a time"),
        (("diff", "-1s.."), "no end"),
        (("top", "--interval", "0"), "longer than 0"),
    ):
        assert_refused(perfmapctl(*varied.where(), *question), 2, phrase)
    assert_refused(perfmapctl(*varied.where(), "diff", "/no/such"), 1, "no recording")
    assert_refused(perfmapctl(*varied.where(), "diff", "-9h..-8h"), 1, "no samples")


def test_diff_of_two_windows_ranks_the_functions_that_changed(varied):
    turn = next(sample["time_ns"] for sample in varied.samples if sample["symbol"] == "thirty")
    rows = varied.ask("diff", f"..mono:{turn - 1}", f"mono:{turn}..", "--comm", "split")
    assert [row["symbol"] for row in rows[:3]] == ["sixty", "thirty", "ten"]
    assert rows[0]["self_change"] < -0.8
    assert rows[0]["after_self"] == rows[1]["before_self"] == 0
    own = sum(sample["comm"] == "split" for sample in varied.samples)
    assert sum(row["before_self"] + row["after_self"] for row in rows) == own
    done = perfmapctl(*varied.where(), "diff", f"-1h..mono:{turn}")
    lost = f"{varied.lost_share:.1%} lost"
    assert re.search(rf"^after: +\d+ samples of cpu-clock, .* no name, {lost}$", done.stdout, re.M)


def test_diff_of_two_recordings_matches_a_program_that_was_built_elsewhere(varied, record, build):
    other = record(
        *NO_PROBE, "--event", "cpu-clock", "--freq", 999, "--", build("split.c"), 0.3
    ).wait()
    done = perfmapctl("diff", varied.state, other.state, "--comm", "split", "--json")
    (sixty,) = (row for row in rows_of(done.stdout) if row["symbol"] == "sixty")
    assert min(sixty["before_self_share"], sixty["after_self_share"]) > 0.45
    assert abs(sixty["self_change"]) < 0.15


def test_cores_leave_out_the_time_before_a_command_began_and_after_it_ended(record, build):
    run = record("--", build("split.c"), 0.1).wait()
    (process,) = run.ask("ps")
    lived_ns = process["ended_ns"] - run.ask("history", process["pid"])[0]["time_ns"]
    assert run.ask("report")[0]["elapsed_seconds"] == pytest.approx(lived_ns / 1e9, abs=0.05)
