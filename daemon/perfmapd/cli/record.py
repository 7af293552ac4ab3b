"""perfmapd."""

import sys
from argparse import REMAINDER, ArgumentParser, BooleanOptionalAction
from collections.abc import MutableMapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from perfmapd import config as configuration
from perfmapd import locations
from perfmapd.cli import shell
from perfmapd.errors import PerfmapdError, UsageError
from perfmapd.kernel.probe import ProbeLoader
from perfmapd.recorder.signals import SignalWatch

if TYPE_CHECKING:
    from perfmapd.recorder.session import Outcome

_PROGRAM = "perfmapd"
_TOP_FUNCTIONS = 15
_EXAMPLES = """\
Every flag is also a key of the config file; see config.example.toml.

examples:
  perfmapd -- node server.js           a command, from its first instruction
  perfmapd --pid 4242 --duration 30s   a process, its threads and its descendants
  perfmapd --cgroup /system.slice/nginx.service
  perfmapd                             the whole machine, until stopped
"""


def _parser() -> ArgumentParser:
    parser = shell.Parser(
        prog=_PROGRAM,
        usage="%(prog)s [OPTION ...] [-- COMMAND [ARGUMENT ...]]",
        description="Record samples, with the history of every address space.",
        epilog=_EXAMPLES,
    )
    parser.add_version()
    for option in configuration.OPTIONS:
        if not option.metavar:
            parser.add_argument(option.flag, action=BooleanOptionalAction, help=option.help)
            continue
        action = "append" if option.repeats else "store"
        parser.add_argument(option.flag, metavar=option.metavar, action=action, help=option.help)
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help=f"default {configuration.DEFAULT_FILE}"
    )
    parser.add_argument("command", nargs=REMAINDER, metavar="COMMAND", help="run and record this")
    return parser


def _log_to_stderr() -> None:
    import structlog

    def emit(_: Any, level: str, event: MutableMapping[str, Any]) -> NoReturn:
        message = shell.printable(event.pop("event"))
        details = "".join(f"\n  {key}: {value}" for key, value in event.items())
        shell.say(_PROGRAM, ("" if level == "info" else f"{level}: ") + message + details)
        raise structlog.DropEvent

    structlog.configure(processors=[structlog.processors.format_exc_info, emit])


def _print_profile(outcome: "Outcome") -> None:
    from perfmapd.cli.commands.report import tables
    from perfmapd.cli.offline import DirectorySource

    try:
        source = DirectorySource(outcome.directory, outcome.vault)
        rows = source.rows("Report", {"since": f"mono:{outcome.started_ns}"})
        lines = [*tables(rows, outcome.lost, _TOP_FUNCTIONS), *source.notes()]
        source.close()
    except (PerfmapdError, OSError) as error:  # it must not cost the command its exit status
        lines = [str(error)]
    line = locations.reading_command(outcome.directory)
    shell.say(_PROGRAM, "\n".join([*lines, f"Read it all with: {line}"]))


def _record(argv: Sequence[str]) -> int:
    arguments = _parser().parse_args(argv)
    command = arguments.command[arguments.command[:1] == ["--"] :]
    if not command and "--" in argv:
        raise UsageError("there is no command after --.\nAdd one, or leave the -- out.")
    config = configuration.load(vars(arguments), command, arguments.config)
    signals = SignalWatch()
    loader = None
    if config.unmap_source != "procfs":
        loader = ProbeLoader(follows_pids=bool(config.pid or config.command))
    try:
        # structlog imports rich wherever it finds it, which costs 0.1 s and megabytes for nothing.
        sys.modules["rich"] = None  # type: ignore[assignment]
        # The rest is imported while the probe compiles.
        from perfmapd.recorder.session import record

        _log_to_stderr()
        outcome = record(config, signals, loader)
    finally:
        if loader:
            loader.cancel()
    if config.has_targets:
        _print_profile(outcome)
    return outcome.exit_status


def main() -> NoReturn:
    shell.run(_PROGRAM, _record)
