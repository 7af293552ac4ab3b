"""A user's own recordings, which share their copies of binaries."""

import shutil
from pathlib import Path

from harness import (
    NO_PROBE,
    ask_directory,
    assert_refused,
    disk_usage,
    perfmapctl,
    perfmapd,
    rows_of,
)


def runs(*flags):
    done = perfmapctl("runs", *flags, "--json")
    assert done.returncode == 0, done.stderr
    return rows_of(done.stdout)


def test_runs_share_binaries_and_each_stands_alone(record, build, tmp_path):
    assert "You have no runs" in perfmapctl("runs").stdout
    for _ in range(3):
        assert perfmapd(*NO_PROBE, "--", build("split.c"), 0.1).returncode == 0
    first, second, third = rows = runs()
    folder = Path(first["state_dir"]).parent
    assert all(row["samples"] and "split" in row["target"] for row in rows)
    assert disk_usage(folder) < 1.5 * first["bytes"]
    assert abs(sum(row["disk_bytes"] for row in rows) - disk_usage(folder)) < first["bytes"] / 10

    copy = shutil.copytree(second["state_dir"], tmp_path / "copy")
    assert_refused(perfmapctl("runs", "--remove", first["name"], "none"), 1, "Nothing was removed")
    assert runs("--remove-older-than", "1h") == []
    runs("--remove", first["name"], second["state_dir"])
    assert [row["name"] for row in runs()] == [third["name"]]
    for state in (copy, third["state_dir"]):
        assert ask_directory(state, "report")[0]["symbol"] == "sixty"
    (folder / "notes").mkdir()
    assert len(runs("--remove-all")) == 1
    assert (folder / "notes").exists()
