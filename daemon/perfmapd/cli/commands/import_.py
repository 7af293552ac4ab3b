"""`perfmapctl import`."""

import os
import signal
import stat
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypedDict

from perfmapd import locations
from perfmapd.cli.sources import Source
from perfmapd.errors import UsageError
from perfmapd.escapes import printable

HELP = "make a recording, in --state-dir, from a perf.data file"
EXAMPLES = [
    "perfmapctl --state-dir ./recording import perf.data",
    "perf record -g --buildid-mmap -o - -- make | perfmapctl import -",
]


class ImportRow(TypedDict):
    """What an import stored."""

    samples: int
    map_events: int
    processes: int
    lost: int
    state_dir: str


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="- for stdin")
    parser.add_argument(
        "--trust-paths",
        action="store_true",
        help="where it has no build id, take the binary that is now at that path, as perf does",
    )


def _let_one_ctrl_c_pass() -> None:
    """Ignores the first Ctrl-C. That is how perf is stopped, and it has more to write then."""
    handler = signal.getsignal(signal.SIGINT)
    signal.signal(signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, handler))


def ask(arguments: Namespace, source: Source) -> Iterable[ImportRow]:
    from perfmapd.importer.job import import_file  # too slow to import for every command

    if hasattr(arguments, "socket"):
        raise UsageError("a running recorder cannot take an import.\nUse --state-dir instead.")
    if arguments.file == "-" and stat.S_ISFIFO(os.fstat(0).st_mode):
        _let_one_ctrl_c_pass()
    directory = getattr(arguments, "state_dir", None) or locations.new_run()
    totals = import_file(
        arguments.file, directory, arguments.trust_paths, source.progress.update, source.add_note
    )
    row: ImportRow = {
        "samples": totals.samples,
        "map_events": totals.map_events,
        "processes": totals.processes,
        "lost": sum(totals.lost.values()),
        "state_dir": str(directory.absolute()),
    }
    return [row]


def show(rows: Iterable[ImportRow], arguments: Namespace, source: Source) -> Iterator[str]:
    for row in rows:
        yield f"Imported {row['samples']} samples and {row['map_events']} map events."
        yield printable(f"Read them with: {locations.reading_command(Path(row['state_dir']))}")
