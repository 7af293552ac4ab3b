"""The entry point of perfmapd: it records, and then prints a profile of any targets."""

import gc
import sys
from argparse import REMAINDER, ArgumentParser, BooleanOptionalAction
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from signal import SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV
from typing import TYPE_CHECKING, NoReturn

from perfmapd import config as configuration
from perfmapd import locations
from perfmapd.cli import logs, shell
from perfmapd.cli.logs import PROGRAM
from perfmapd.errors import PerfmapdError, UsageError
from perfmapd.kernel.probe import ProbeLoader, Scope
from perfmapd.model.units import WALL
from perfmapd.recorder.signals import SignalWatch
from perfmapd.service.systemd import Manager

if TYPE_CHECKING:
    from perfmapd.recorder.session import Outcome
    from perfmapd.sources.directory import DirectorySource

_TOP_FUNCTIONS = 15
_CRASHING_SIGNALS = (SIGILL, SIGABRT, SIGBUS, SIGFPE, SIGSEGV)
_EXAMPLES = """\
Every flag is also a key of the config file; see config.example.toml.

examples:
  perfmapd -- node server.js           a command, from its first instruction
  perfmapd --pid 4242 --duration 30s   a process, its threads and its descendants
  perfmapd --cgroup /system.slice/nginx.service
  perfmapd                             the whole machine, until stopped
"""


def parser() -> ArgumentParser:
    own = shell.Parser(
        prog=PROGRAM,
        usage="%(prog)s [OPTION ...] [-- COMMAND [ARGUMENT ...]]",
        description="Record samples, with the history of every address space.",
        epilog=_EXAMPLES,
    )
    own.add_version()
    for option in configuration.OPTIONS:
        if not option.metavar:
            own.add_argument(option.flag, action=BooleanOptionalAction, help=option.help)
            continue
        action = "append" if option.repeats else "store"
        own.add_argument(option.flag, metavar=option.metavar, action=action, help=option.help)
    own.add_argument(
        "--config", type=Path, metavar="FILE", help=f"default {configuration.DEFAULT_FILE}"
    )
    own.add_argument("command", nargs=REMAINDER, metavar="COMMAND", help="run and record this")
    return own


def _crashes(source: "DirectorySource", outcome: "Outcome") -> list[str]:
    """Explains the run's last crash if the command has failed, and counts any others."""
    has_died = outcome.exit_status - 128 in _CRASHING_SIGNALS
    if not (outcome.crashes or has_died):
        return []
    if not outcome.exit_status:
        return [f"crashes: {outcome.crashes}. `perfmapctl crashes` explains them"]
    from perfmapd.cli.commands.memory.crashes import crash_lines

    own = {"pids": [outcome.pid]} if outcome.pid else {}
    window = {"since": f"mono:{outcome.started_ns}"}
    rows = list(source.rows("Crashes", window | own)) or list(source.rows("Crashes", window))
    lines = ["", *crash_lines(rows[-1])] if rows else []
    if outcome.crashes > 1:
        lines.append(f"crashes: {outcome.crashes} in all. `perfmapctl crashes` explains them")
    return lines


def _print_profile(outcome: "Outcome", has_waits: bool) -> None:
    from perfmapd.cli.shares import tables
    from perfmapd.sources.directory import DirectorySource

    try:
        source = DirectorySource(outcome.directory, outcome.binary_store)
        window = {"since": f"mono:{outcome.started_ns}"}
        lines = [*tables(source.rows("Report", window), outcome.lost, top=_TOP_FUNCTIONS)]
        if has_waits:
            rows = source.rows("Report", window | {"event": WALL, "by": "state"})
            lines += ["", *tables(rows, outcome.lost, "state")]
            lines.append("`report --wall` says where it waited, and `waits` for whom")
        lines += [*_crashes(source, outcome), *source.notes()]
        source.close()
    except (PerfmapdError, OSError) as error:  # it must not cost the command its exit status
        lines = [str(error)]
    line = locations.reading_command(outcome.directory)
    shell.say(PROGRAM, "\n".join([*lines, f"Read it all with: {line}"]))


def _record(argv: Sequence[str]) -> int:
    gc.set_threshold(50_000)  # imports, and then the tracker, make many objects and few cycles
    arguments = parser().parse_args(argv)
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    if not command and "--" in argv:
        raise UsageError("there is no command after --.\nAdd one, or leave the -- out.")
    load = partial(configuration.load, vars(arguments), command, arguments.config)
    config, signals, manager = load(), SignalWatch(), Manager()
    loader = None
    if config.unmap_source != "procfs":
        scope: Scope = (
            "pids" if config.pid or config.command else "cgroup" if config.cgroup else "all"
        )
        readers = [] if config.call_graph == "none" else ["runtimes:all"]
        loader = ProbeLoader(scope, locations.cache_folder(), readers, config.off_cpu)
    try:
        # structlog imports rich wherever it finds it, which costs 0.1 s and megabytes for nothing.
        sys.modules["rich"] = None  # type: ignore[assignment]
        # The rest is imported while the probe compiles.
        from perfmapd.recorder.session import record

        logs.configure(config.log_format)
        outcome = record(config, load, signals, manager, loader)
    except PerfmapdError as error:
        if logs.is_plain(config.log_format):
            raise
        logs.tell_failure(str(error))
        return error.exit_status
    finally:
        if loader:
            loader.cancel()
    if config.has_targets and logs.is_plain(config.log_format):
        _print_profile(outcome, config.off_cpu)
    return outcome.exit_status


def main() -> NoReturn:
    shell.run(PROGRAM, _record)
