"""The Parquet export, read by DuckDB."""

import shutil
import subprocess
from collections import Counter

import duckdb
import pytest

from harness import BIN, assert_refused, perfmapctl
from readers import FLEET, documented_queries, drop_columns, export_fleet, python_totals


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
    db, (_, by_self, by_total, _, _, by_hour, mapped) = documented_queries(tmp_path)
    assert_whole(db, varied, len(hosts))
    sixty, main = (next(r for r in varied.report if r["symbol"] == n) for n in ("sixty", "main"))
    assert by_self[0][0] == "sixty"
    assert by_self[0][2:] == pytest.approx((sixty["self_share"], 3))
    in_main = main["total_share"] * main["event_period"]
    assert {row[0]: row[-1] for row in by_total}["main"] >= 3 * in_main - 1
    assert sorted({row[0] for row in by_hour}) == hosts
    assert sum(row[-1] for row in by_hour) == 3 * main["event_period"]
    assert ("r-xp", sixty["path"]) in {row[:2] for row in mapped}
    hour = "strftime(time AT TIME ZONE 'UTC', '%Y-%m-%dT%H')"
    assert db.sql(f"SELECT count(*) FROM samples WHERE hour <> {hour}").fetchall() == [(0,)]
    assert db.sql("SELECT count(DISTINCT boot_id) FROM samples").fetchall() == [(1,)]


def test_the_documented_queries_have_the_totals_of_report_over_100_hosts(host, tmp_path):
    db, (_, by_self, _, by_python, by_state, *_) = documented_queries(export_fleet(host, tmp_path))
    first = host.ask("report")[0]
    assert by_self[0] == (first["symbol"], "cpu-clock", pytest.approx(first["self_share"]), FLEET)
    totals = python_totals(host)
    assert {name: total for name, _, total in by_python}.items() <= totals.items()
    assert by_python[0][-1] == max(totals.values())
    waited = host.ask("report", "--event", "off-cpu", "--unit", "web", "--by", "state")
    seconds = {state: seconds for unit, state, seconds in by_state if unit == "web.service"}
    assert seconds == pytest.approx({row["state"]: row["self_seconds"] for row in waited})
    leaves = "FROM samples JOIN stacks USING (stack_id) WHERE samples.host = 'web-1'"
    rows = db.sql(f"SELECT kind, label, kinds[1], labels[1] {leaves}").fetchall()
    assert all(row[:2] == row[2:] for row in rows)
    expected = ((s["stack"][0]["kind"], s["stack"][0].get("label")) for s in host.samples)
    assert Counter(row[:2] for row in rows) == Counter(expected)


def test_each_export_of_live_bytes_is_a_snapshot(host, tmp_path):
    in_python = [sample for sample in host.samples if sample["symbol"] == "add_up"]
    expected = []
    for sample in (in_python[0], in_python[-1], in_python[-1]):
        flags = "--event", "live-bytes", "--until", f"mono:{sample['time_ns']}"
        host.export("parquet", tmp_path, *flags)
        expected.append((sample["time_ns"], host.ask("report", *flags)[0]["event_period"]))
    db, _ = documented_queries(tmp_path)
    sums = "SELECT time_ns, sum(period) FROM samples JOIN stacks USING (stack_id) GROUP BY ALL"
    assert sorted(db.sql(sums).fetchall()) == expected[:2]


def test_files_with_no_kinds_labels_or_states_are_read_and_added_to(varied, tmp_path):
    middle = f"mono:{varied.samples[600]['time_ns']}"
    varied.export("parquet", tmp_path, "--until", middle)
    drop_columns(tmp_path.glob("s*/*/*/*"), "kind", "label", "state", "kinds", "labels")
    mixed = shutil.copytree(tmp_path, tmp_path / "mixed")
    varied.export("parquet", mixed, "--host", "0-first")  # which gives a plain view its columns
    named = f"FROM '{mixed}/samples/*/*/*.parquet' WHERE symbol IS NOT NULL"
    assert duckdb.sql(f"SELECT count(DISTINCT host) {named}").fetchall() == [(2,)]
    db, _ = documented_queries(varied.export("parquet", tmp_path, "--since", middle))
    assert_whole(db, varied, 1)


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


def test_exports_whose_windows_overlap_neither_double_nor_drop_a_sample(varied, tmp_path):
    early, late = (f"mono:{varied.samples[n]['time_ns']}" for n in (300, 900))
    for window in (("--until", late), ("--since", early), ("--since", early, "--until", late)):
        varied.export("parquet", tmp_path / "timer", *window)
    db, _ = documented_queries(tmp_path / "timer")
    assert_whole(db, varied, 1)
    once, _ = documented_queries(varied.export("parquet", tmp_path / "once"))
    lifetimes = "SELECT pid, start, since_ns, until_ns, path FROM lifetimes ORDER BY ALL"
    assert db.sql(lifetimes).fetchall() == once.sql(lifetimes).fetchall()


@pytest.mark.parametrize("table", ["samples", "stacks"])
def test_a_damaged_parquet_file_is_named_and_left_alone(varied, tmp_path, table):
    (path := next(varied.export("parquet", tmp_path).glob(f"{table}/*/*/*"))).write_text("rubbish")
    done = perfmapctl(*varied.where(), "export", "--format", "parquet", "-o", tmp_path)
    assert_refused(done, 1, path.name, "Remove it")
    assert path.read_text() == "rubbish"
