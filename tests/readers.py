"""Runs the programs that exports are for."""

import os
import re
from collections import Counter
from contextlib import closing

import duckdb
import pyarrow.parquet as pq

from harness import ROOT, output, require_program, run
from perfmapd.export import Request, parquet
from perfmapd.sources.directory import DirectorySource

FLEET = 100


def pprof(path, *flags):
    require_program("go")
    return output(
        "go", "tool", "pprof", *flags, path, env=os.environ | {"PPROF_TMPDIR": path.parent}
    )


def perf_report(path, *flags):
    require_program("perf")
    done = run("perf", "report", "-i", path, "--stdio", "-q", "-g", "none", *flags)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def queries_in_manual(dialect, folder):
    text = (ROOT / "docs/parquet.md").read_text().replace("/srv/profiles", str(folder))
    return re.findall(rf"```{dialect}\n(.*?)```", text, re.DOTALL)


def documented_queries(folder):
    """Runs the manual's queries in DuckDB. The first makes the views."""
    db = duckdb.connect()
    return db, [db.execute(sql).fetchall() for sql in queries_in_manual("sql", folder)]


def export_fleet(recorder, folder):
    """Exports a recording's samples for each host, reading it only once, and its waits for one."""
    answers = {}
    with closing(DirectorySource(recorder.state)) as source:

        def ask(method, parameters):
            if method not in answers:
                answers[method] = list(source.rows(method, parameters))
            return iter(answers[method])

        request = Request(str(folder), ask, source.status(), lambda *_: None, print)
        for number in range(FLEET):
            parquet.write(request._replace(host=f"web-{number}"))
    return recorder.export("parquet", folder, "--host", "web-7", "--event", "off-cpu")


def drop_columns(paths, *names):
    """Rewrites Parquet files without these columns, as an earlier release would have them."""
    for path in paths:
        table = pq.ParquetFile(path).read()
        pq.write_table(table.drop_columns([n for n in names if n in table.column_names]), path)


def python_totals(recorder):
    """Gives the fleet's periods by innermost Python function."""
    rows = recorder.ask("report", "--frames", "python")
    periods = ((row["symbol"], round(row["self_share"] * row["event_period"])) for row in rows)
    totals = Counter()
    for name, period in periods:
        totals[name] += FLEET * period
    return +totals
