"""Python's frames in each view, and --frames."""

import json
import re

import duckdb
import pytest

from cpython import SCENES, SYSTEM, record_scenes, scenes
from harness import PIPES, Run, assert_refused, perfmapctl, require_program, require_root
from perfmapd import Client
from readers import perf_report, pprof

PYTHON = "--frames", "python"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    require_root()

    def record(*arguments, **options):
        return Run(tmp_path_factory.mktemp("python"), arguments, **options)

    return record_scenes(record, SYSTEM, 0.2, "method", "callback", "any_script")[0]


def function_of(row):
    return row["symbol"] or row.get("label"), row["path"]


def functions_in_report(stack):
    """Lists a stack's functions as a report has them.

    That leaves out outermost callers in no code, as all are just after the process's exit.
    """
    functions = [function_of(frame) for frame in stack]
    while functions[-1:] == [(None, None)]:
        functions.pop()
    return functions


@pytest.mark.parametrize("kinds", ["python", "native", "kernel", "python,kernel"])
def test_frames_keeps_those_kinds_and_self_time_falls_on_the_innermost_left(run, kinds):
    kept = kinds.split(",")
    stacks = ([f for f in s["stack"] if f["kind"] in kept] for s in run.ask("samples"))
    stacks = list(filter(None, stacks))
    samples = run.ask("samples", "--frames", kinds)
    assert [sample["stack"] for sample in samples] == stacks
    assert [sample["symbol"] for sample in samples] == [stack[0]["symbol"] for stack in stacks]
    rows = [row for row in run.ask("report", "--frames", kinds) if row["path"] != "[truncated]"]
    keys = list(filter(None, map(functions_in_report, stacks)))
    assert set(map(function_of, rows)) == set().union(*keys)
    for row in rows:
        key = function_of(row)
        counts = sum(stack[0] == key for stack in keys), sum(key in stack for stack in keys)
        assert (row["self"], row["total"], row["event_samples"]) == (*counts, len(keys))
    (process,) = run.ask("report", "--frames", kinds, "--by", "process")
    assert process["self"] == len(keys)


def test_samples_that_frames_leaves_out_are_counted_in_a_note(run):
    left_out = run.status()["samples"] - len(run.ask("samples", "--frames", "kernel"))
    for question in ("samples", "report"):
        notes = perfmapctl(*run.where(), question, "--frames", "kernel").stderr
        assert f"no kernel frame are left out: {left_out}\n" in notes


def test_a_report_has_qualified_names_callers_and_lines(run):
    (caller,) = run.ask("report", *PYTHON, "--callers", "Cart.total")
    assert (caller["symbol"], caller["path"]) == ("Cart.__init__", str(SCENES))
    lines = [row for row in run.ask("report", *PYTHON, "--by", "line") if row["symbol"] == "count"]
    hottest = {SCENES.read_text().splitlines()[row["line"] - 1].strip() for row in lines[:2]}
    assert hottest == {"for number in range(3000):", "total += number"}
    text = perfmapctl(*run.where(), "report", *PYTHON, "--by", "line").stdout
    assert re.search(r"scenes\.py:\d+ +count", text)


def test_diff_and_top_take_frames(run):
    names = {row["symbol"] for row in run.ask("report", *PYTHON)}
    assert {row["symbol"] for row in run.ask("top", *PYTHON, "--count", 1)} == names
    assert {row["symbol"] for row in run.ask("diff", run.state, run.state, *PYTHON)} == names


def test_a_kind_that_is_not_known_is_refused(run):
    assert_refused(perfmapctl(*run.where(), "report", "--frames", "pyton"), 2, "'pyton'", "python")
    assert_refused(perfmapctl(*run.where(), "report", *PYTHON, "--by", "object"), 2, "--frames")


def test_the_client_takes_frames(record):
    require_root()
    run = record("--", *scenes(SYSTEM, 0.1, "wait", "generator", "wait"), **PIPES)
    for _ in range(2):
        run.process.stdout.readline()
        run.begun().ask("report")
        print(file=run.process.stdin, flush=True)
    assert "{}\n" in run.process.stdout  # which reads up to the last wait
    with Client(run.socket) as client:
        assert client.report(frames=["python"])[0]["symbol"] == "count"
        kinds = {f["kind"] for s in client.samples(frames="python") for f in s["stack"]}
        assert kinds == {"python"}
        with pytest.raises(Client.Error, match="no kind of frame"):
            client.report(frames=["perl"])


def test_folded_has_python_frames_among_the_rest_or_alone(run, tmp_path):
    mixed = run.export("folded", tmp_path / "mixed").read_text()
    assert re.search(r";Py_RunMain;.*;<module>;callback;.+;callback.<locals>.key;", mixed)
    alone = run.export("folded", tmp_path / "alone", *PYTHON).read_text()
    assert re.search(r"(?m)^python3;<module>;any_script;café;計算;𐐨𐐩;hold;count \d+$", alone)


def test_pprof_has_the_files_and_lines_of_python_frames(run, tmp_path):
    path = run.export("pprof", tmp_path / "profile", "--lines", *PYTHON)
    assert re.search(rf"Cart\.total {SCENES}:\d+", pprof(path, "-top", "-lines", "-cum"))


def test_perf_and_parquet_have_python_frames(run, tmp_path):
    require_program("perf")
    path = run.export("perf", tmp_path / "perf.data")
    assert "Cart.total" in str(perf_report(path, "--children"))
    folder = run.export("parquet", tmp_path / "tables", *PYTHON)
    samples = f"'{folder}/samples/**/*.parquet'"
    query = f"SELECT symbol, path FROM {samples} GROUP BY ALL ORDER BY count(*) DESC"
    assert duckdb.sql(query).fetchall()[0] == ("count", str(SCENES))


def test_the_firefox_profiler_has_a_category_for_python_frames(run, tmp_path, profiler):
    path = run.export("firefox", tmp_path / "profile.json")
    profile = json.loads(path.read_text())
    (thread,) = profile["threads"]
    names = [thread["stringArray"][name] for name in thread["funcTable"]["name"]]
    category = thread["frameTable"]["category"][names.index("Cart.total")]
    assert profile["meta"]["categories"][category]["name"] == "Python"
    assert "Cart.total" in json.dumps(profiler(path)("thread", "functions", "--limit", 1000))


def test_the_page_draws_python_frames_in_their_own_colour(run, tmp_path, browser):
    page = browser.new_page()
    page.goto(run.export("html", tmp_path / "page.html").as_uri())
    box = page.locator(".python", has_text="callback").first
    colour = "box => getComputedStyle(box).backgroundColor"
    assert box.evaluate(colour) not in (
        page.locator(".native", has_text="Py_RunMain").first.evaluate(colour),
        "rgba(0, 0, 0, 0)",
    )
    page.close()
