"""Runs the programs that exports are for."""

import os
import re

import duckdb

from harness import ROOT, output, require_program, run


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


def documented_queries(folder):
    """Runs the queries of the manual. The first makes the views."""
    text = (ROOT / "docs/exports.md").read_text().replace("/srv/profiles", str(folder))
    db = duckdb.connect()
    return db, [db.execute(sql).fetchall() for sql in re.findall(r"```sql\n(.*?)```", text, re.S)]
