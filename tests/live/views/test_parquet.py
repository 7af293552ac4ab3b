"""The Parquet export, read by DuckDB."""

import subprocess
from collections import Counter

import pytest

from harness import BIN, assert_refused, perfmapctl
from readers import documented_queries


def assert_whole(db, varied, hosts):
    joined = "FROM samples JOIN stacks USING (stack_id)"
    rows = db.sql(f"SELECT time_ns, tid, symbol, path, symbols {joined}").fetchall()
    samples = {(sample["time_ns"], sample["tid"]): sample for sample in varied.samples}
    assert Counter(row[:2] for row in rows) == dict.fromkeys(samples, hosts)
    for time_ns, tid, symbol, path, symbols in rows:
        sample = samples[time_ns, tid]
        assert (symbol, path) == (sample["symbol"], sample["path"])
        whole = [frame["symbol"] for frame in sample["stack"]] + [None] * bool(sample["truncated"])
        assert (symbols, any(whole[len(symbols) :])) == (whole[: len(symbols)], False)
    assert not db.sql("FROM stacks ANTI JOIN samples USING (stack_id)").fetchall()


def test_the_documented_queries_run_over_several_hosts(varied, tmp_path):
    hosts = ["db/1", "web-1", "web-2"]
    export = BIN / "perfmapctl", *varied.where(), "export", "--format", "parquet", "-o", tmp_path
    at_once = [subprocess.Popen([*export, "--host", host]) for host in hosts]
    assert [process.wait() for process in at_once] == [0] * 3
    db, (_, by_self, by_total, by_hour, mapped) = documented_queries(tmp_path)
    assert_whole(db, varied, len(hosts))
    sixty, main = (next(r for r in varied.report if r["symbol"] == n) for n in ("sixty", "main"))
    assert by_self[0][0] == "sixty"
    assert by_self[0][2:] == pytest.approx((sixty["self_share"], 3))
    assert {row[0]: row[-1] for row in by_total}["main"] >= 3 * main["total_share"] * main[
        "event_period"
    ] - 1
    assert sorted({row[0] for row in by_hour}) == hosts
    assert sum(row[-1] for row in by_hour) == 3 * main["event_period"]
    assert ("r-xp", sixty["path"]) in {row[:2] for row in mapped}
    hour = "strftime(time AT TIME ZONE 'UTC', '%Y-%m-%dT%H')"
    assert db.sql(f"SELECT count(*) FROM samples WHERE hour <> {hour}").fetchall() == [(0,)]
    assert db.sql("SELECT count(DISTINCT boot_id) FROM samples").fetchall() == [(1,)]


def test_each_sample_of_user_code_lies_in_one_lifetime_of_its_path(varied, tmp_path):
    db, _ = documented_queries(varied.export("parquet", tmp_path))
    rows = db.sql(
        "SELECT time_ns, s.path, l.path FROM samples s LEFT JOIN lifetimes l ON s.pid = l.pid "
        'AND ip >= start AND ip < l."end" AND time_ns >= since_ns AND time_ns < until_ns '
        "WHERE ip > 0 AND s.path IS NOT NULL"
    ).fetchall()
    assert len(rows) == sum(s["path"] is not None and len(s["ip"]) < 18 for s in varied.samples)
    # Where the leaf is Python's, `path` is its source, and `ip` is in the interpreter.
    in_python = {s["time_ns"] for s in varied.samples if s["source"] == "python"}
    assert {time_ns for time_ns, ours, theirs in rows if ours != theirs} == in_python
    assert None not in {theirs for _, _, theirs in rows}
    reused = "SELECT count(*) FROM lifetimes WHERE perms = 'rwxp' AND ended AND exact"
    assert db.sql(reused).fetchall()[0][0] >= 5


def test_runs_whose_windows_overlap_neither_double_nor_drop(varied, tmp_path):
    early, late = (f"mono:{varied.samples[n]['time_ns']}" for n in (300, 900))
    for window in (("--until", late), ("--since", early), ("--since", early, "--until", late)):
        varied.export("parquet", tmp_path / "timer", *window)
    db, _ = documented_queries(tmp_path / "timer")
    assert_whole(db, varied, 1)
    once, _ = documented_queries(varied.export("parquet", tmp_path / "once"))
    lifetimes = "SELECT pid, start, since_ns, until_ns, path FROM lifetimes ORDER BY ALL"
    assert db.sql(lifetimes).fetchall() == once.sql(lifetimes).fetchall()


@pytest.mark.parametrize("table", ["samples", "stacks"])
def test_a_damaged_file_is_named_and_left(varied, tmp_path, table):
    (path := next(varied.export("parquet", tmp_path).glob(f"{table}/*/*/*"))).write_text("rubbish")
    done = perfmapctl(*varied.where(), "export", "--format", "parquet", "-o", tmp_path)
    assert_refused(done, 1, path.name, "Remove it")
    assert path.read_text() == "rubbish"
