"""perfmapctl."""

import gc
import io
import json
import re
import sys
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from perfmapd.cli import commands, shell
from perfmapd.cli.arguments import TIME_FLAGS
from perfmapd.cli.sources import Source
from perfmapd.errors import UsageError

_PROGRAM = "perfmapctl"
_EXAMPLES = """\
With neither --socket nor --state-dir it asks the service, or else your latest run.

examples:
  perfmapctl report --since -5m
  perfmapctl top
  perfmapctl export --format html -o profile.html
  perfmapctl maps 4242 --at 14:05
  perfmapctl --state-dir ./recording resolve 4242 0x7f12345678a0
  perfmapctl samples --json | jq .symbol

`perfmapctl COMMAND --help` has more.
"""


def _add_common(parser: ArgumentParser) -> None:
    """They may come before the command or after it."""
    add = parser.add_argument
    add("--socket", type=Path, metavar="PATH", default=SUPPRESS, help="ask a running recorder")
    add("--state-dir", type=Path, metavar="DIR", default=SUPPRESS, help="read a recording")
    add("--json", action="store_true", default=SUPPRESS, help="print one JSON object a line")


def _parser(names: Sequence[str]) -> ArgumentParser:
    parser = shell.Parser(
        prog=_PROGRAM, description="Ask what perfmapd recorded.", epilog=_EXAMPLES
    )
    parser.add_version()
    _add_common(parser)
    choices = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in names:
        command = commands.load(name)
        examples = "examples:\n" + "".join(f"  {line}\n" for line in command.EXAMPLES)
        own = choices.add_parser(name, help=command.HELP, description=command.HELP, epilog=examples)
        _add_common(own)
        command.add_arguments(own)
    parser.set_defaults(parser=parser)
    return parser


def _join_times(argv: Sequence[str]) -> list[str]:
    """argparse would take the -5m of `--since -5m` for a flag, and `-9m..-5m` for another."""
    joined: list[str] = []
    for word in argv:
        if joined and joined[-1] in TIME_FLAGS and re.match(r"-[\d.]", word):
            joined[-1] += f"={word}"
        else:
            joined.append(f" {word}" if re.match(r"-[\d.].*\.\.", word) else word)
    return joined


def _needed(argv: Sequence[str]) -> Sequence[str]:
    """Loading every command takes a quarter of a short run, and only help and errors need that."""
    words = iter(argv)
    for word in words:
        if word in ("--socket", "--state-dir"):
            next(words, None)
        elif not word.startswith(("--socket=", "--state-dir=", "--json")):
            return [word] if word in commands.NAMES and word != "completion" else commands.NAMES
    return commands.NAMES


def _ask(argv: Sequence[str]) -> int:
    arguments = _parser(_needed(argv)).parse_args(_join_times(argv))
    socket, directory = getattr(arguments, "socket", None), getattr(arguments, "state_dir", None)
    if socket and directory:
        raise UsageError("--socket and --state-dir exclude each other.\nKeep one.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    command = commands.load(arguments.command)
    source = Source(socket, directory, lambda choice: shell.say(_PROGRAM, choice))
    try:
        source.progress.start()
        rows = command.ask(arguments, source)
        is_json = hasattr(arguments, "json")
        for line in map(json.dumps, rows) if is_json else command.show(rows, arguments, source):
            source.progress.stop()
            sys.stdout.write(line + "\n")
    finally:
        source.progress.stop()
        source.close()
        sys.stdout.flush()
    for note in source.notes():
        shell.say(_PROGRAM, note)
    return 0


def main() -> NoReturn:
    gc.set_threshold(50_000)  # a question makes many tuples, and few cycles
    shell.run(_PROGRAM, _ask)
