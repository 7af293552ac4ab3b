"""`perfmapctl runs`."""

import os
import shutil
import time
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import TypedDict

from perfmapd import locations
from perfmapd.cli.arguments import duration
from perfmapd.cli.clock import wall_clock
from perfmapd.cli.sources import Source
from perfmapd.cli.table import Column, format_size, table
from perfmapd.errors import PerfmapdError, UsageError
from perfmapd.escapes import printable
from perfmapd.sources.directory import DirectorySource
from perfmapd.store import layout
from perfmapd.times import format_duration

HELP = "your recordings of commands and processes, their sizes, and a way to remove them"
EXAMPLES = [
    "perfmapctl runs",
    "perfmapctl runs --remove 20260301T140501",
    "perfmapctl runs --remove-older-than 7d",
]


class RunRow(TypedDict):
    """A run. The fields from `target` on are null if it cannot be read."""

    name: str
    state_dir: str
    recording: bool
    removed: bool
    bytes: int  # that a copy of it would take
    own_bytes: int  # that removing it alone frees
    disk_bytes: int  # with an equal part of each file that it shares, so that these add up
    target: str | None
    started_wall_ns: int | None
    elapsed_ns: int | None
    samples: int | None


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--remove", nargs="+", metavar="RUN", help="remove these; the start of a name will do")
    add("--remove-older-than", type=duration, metavar="AGE", help="remove those that began earlier")
    add("--remove-all", action="store_true", help="remove all that are not being recorded")


def _sizes(run: Path) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for folder, _, names in os.walk(run):
        for name in names:
            with suppress(FileNotFoundError):
                found = os.lstat(os.path.join(folder, name))
                size = found.st_blocks * 512
                own, part = size if found.st_nlink == 1 else 0, size // max(found.st_nlink, 1)
                sizes.update(whole=size, own=own, part=part)
    return sizes


def _row(run: Path) -> RunRow:
    sizes = _sizes(run)
    row: RunRow = {
        "name": run.name,
        "state_dir": str(run),
        "recording": layout.is_locked(run),
        "removed": False,
        "bytes": sizes["whole"],
        "own_bytes": sizes["own"],
        "disk_bytes": sizes["part"],
        "target": None,
        "started_wall_ns": None,
        "elapsed_ns": None,
        "samples": None,
    }
    with suppress(PerfmapdError, OSError), closing(DirectorySource(run)) as source:
        status = source.status()
        row["target"], row["samples"] = status["target"], status["samples"]
        row["started_wall_ns"] = status["started_wall_ns"]
        row["elapsed_ns"] = status["tracked_wall_ns"] - status["started_wall_ns"]
    return row


def _named(rows: list[RunRow], name: str) -> RunRow:
    exact = [row for row in rows if os.path.abspath(name) == row["state_dir"]]
    found = exact or [row for row in rows if name and row["name"].startswith(name)]
    if len(found) != 1:
        cause = f"{len(found)} runs begin with {name}" if found else f"you have no run {name!r}"
        raise PerfmapdError(f"{cause}.\nName one as `perfmapctl runs` does. Nothing was removed.")
    if found[0]["recording"]:
        raise PerfmapdError(f"{name} is being recorded.\nStop it first. Nothing was removed.")
    return found[0]


def _to_remove(arguments: Namespace, rows: list[RunRow]) -> list[RunRow]:
    if arguments.remove:
        named = [_named(rows, name) for name in arguments.remove]
        return [row for index, row in enumerate(named) if row not in named[:index]]
    ended = [row for row in rows if not row["recording"]]
    if arguments.remove_all:
        return ended
    limit_ns = time.time_ns() - arguments.remove_older_than
    return [row for row in ended if _began_ns(row) < limit_ns]


def _began_ns(row: RunRow) -> int:
    return row["started_wall_ns"] or os.stat(row["state_dir"]).st_mtime_ns


def _is_removing(arguments: Namespace) -> bool:
    return bool(arguments.remove or arguments.remove_all or arguments.remove_older_than)


def ask(arguments: Namespace, source: Source) -> Iterator[RunRow]:
    if hasattr(arguments, "socket") or hasattr(arguments, "state_dir"):
        raise UsageError("runs are in a folder of your own.\nLeave out --socket and --state-dir.")
    # Anything else that has been put there is not ours to remove.
    found = (run for run in locations.runs() if not run.is_symlink() and locations.is_run(run))
    rows = list(map(_row, found))
    if not _is_removing(arguments):
        yield from rows
        return
    for row in _to_remove(arguments, rows):
        shutil.rmtree(row["state_dir"])
        yield {**row, "removed": True}


_COLUMNS: list[Column[RunRow]] = [
    Column("RUN", lambda row: row["name"]),
    Column("STARTED", lambda row: wall_clock(row["started_wall_ns"], 1)),
    Column("LASTED", lambda row: "so far" if row["recording"] else _lasted(row), True),
    Column("SAMPLES", lambda row: row["samples"], True),
    Column("SIZE", lambda row: format_size(row["bytes"]), True),
    Column("UNSHARED", lambda row: format_size(row["own_bytes"]), True),
    Column("OF", lambda row: row["target"] or "(it cannot be read)"),
]


def _lasted(row: RunRow) -> str | None:
    return None if row["elapsed_ns"] is None else format_duration(row["elapsed_ns"])


def show(rows: Iterable[RunRow], arguments: Namespace, source: Source) -> Iterator[str]:
    listed = list(rows)
    if _is_removing(arguments):
        yield from (f"Removed {row['name']}" for row in listed) if listed else ["Removed nothing"]
    elif not listed:
        yield "You have no runs. `perfmapd -- COMMAND` makes one."
    else:
        yield from table(_COLUMNS, listed)
        size = format_size(sum(row["disk_bytes"] for row in listed))
        yield printable(f"They take {size} in {locations.runs_folder()}")
