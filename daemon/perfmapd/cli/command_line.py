"""Parses perfmapctl's arguments, runs the command, and prints its rows as text or JSON."""

import gc
import io
import json
import os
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
  perfmapctl view
  perfmapctl maps 4242 --at 14:05
  perfmapctl --state-dir ./recording resolve 4242 0x7f12345678a0
  perfmapctl samples --json | jq .symbol

`perfmapctl COMMAND --help` has more.
"""


def _add_common(parser: ArgumentParser) -> None:
    """Adds the flags that may come before the command or after it."""
    add = parser.add_argument
    add("--socket", type=Path, metavar="PATH", default=SUPPRESS, help="ask a running recorder")
    add("--state-dir", type=Path, metavar="DIR", default=SUPPRESS, help="read a recording")
    add("--json", action="store_true", default=SUPPRESS, help="print one JSON object a line")


def parser(names: Sequence[str]) -> ArgumentParser:
    """Makes the parser of these commands."""
    top = shell.Parser(prog=_PROGRAM, description="Ask what perfmapd recorded.", epilog=_EXAMPLES)
    top.add_version()
    _add_common(top)
    choices = top.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in names:
        command = commands.load(name)
        examples = "examples:\n" + "".join(f"  {line}\n" for line in command.EXAMPLES)
        own = choices.add_parser(name, help=command.HELP, description=command.HELP, epilog=examples)
        _add_common(own)
        command.add_arguments(own)
    top.set_defaults(parser=top)
    return top


def _join_times(argv: Sequence[str]) -> list[str]:
    """Rewrites `--since -5m` and `-9m..-5m`, in which argparse would see flags."""
    joined: list[str] = []
    for word in argv:
        if joined and joined[-1] in TIME_FLAGS and re.match(r"-[\d.]", word):
            joined[-1] += f"={word}"
        else:
            joined.append(f" {word}" if re.match(r"-[\d.].*\.\.", word) else word)
    return joined


def _needed(argv: Sequence[str]) -> Sequence[str]:
    """Names the commands to load. Loading all takes a quarter of a short run, so only help does."""
    words = iter(argv)
    for word in words:
        if word in ("--socket", "--state-dir"):
            next(words, None)
        elif not word.startswith(("--socket=", "--state-dir=", "--json")):
            return [word] if word in commands.NAMES and word != "completion" else commands.NAMES
    return commands.NAMES


def _ask(argv: Sequence[str]) -> int:
    arguments = parser(_needed(argv)).parse_args(_join_times(argv))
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
        # A row is a typed dictionary, or else has a method that gives one.
        encode = json.JSONEncoder(default=lambda row: row.as_json()).encode
        for line in map(encode, rows) if is_json else command.show(rows, arguments, source):
            source.progress.stop()
            sys.stdout.write(line + "\n")
    finally:
        source.progress.stop()
        source.close()
        sys.stdout.flush()
    for note in source.notes():
        shell.say(_PROGRAM, note)
    return 0


def run() -> NoReturn:
    gc.set_threshold(50_000, 50)  # a query makes many tuples, and few cycles
    # numpy only sorts and adds here. OpenBLAS would start a thread, and a buffer, for each CPU.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    # Arrow's own allocators reserve a gigabyte of addresses, and keep what is freed.
    os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"
    shell.run(_PROGRAM, _ask)
