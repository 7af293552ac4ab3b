"""`perfmapctl completion`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypedDict

from perfmapd.cli.sources import Source

HELP = "a script with which your shell completes perfmapctl, or perfmapd"
EXAMPLES = [
    "source <(perfmapctl completion bash)",
    "perfmapctl completion zsh > ~/.zfunc/_perfmapctl",
    "perfmapctl completion zsh perfmapd > ~/.zfunc/_perfmapd",
]
_TAKE_PATHS = ("FILE", "DIR", "PATH", "BEFORE", "AFTER", "COMMAND")


class ScriptRow(TypedDict):
    """The output of `completion`."""

    script: str


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "tcsh"))
    parser.add_argument("program", choices=("perfmapctl", "perfmapd"), nargs="?")


def _mark_paths(parser: ArgumentParser) -> None:
    import shtab

    for action in parser._actions:
        if isinstance(action.choices, dict):
            for command in action.choices.values():
                _mark_paths(command)
        elif action.type is Path or action.metavar in _TAKE_PATHS:
            vars(action)["complete"] = shtab.DIRECTORY if action.metavar == "DIR" else shtab.FILE


def script_for(parser: ArgumentParser, shell: str) -> str:
    import shtab  # of no use to any other command

    _mark_paths(parser)
    return shtab.complete(parser, shell)


def ask(arguments: Namespace, source: Source) -> Iterable[ScriptRow]:
    from perfmapd.cli import record  # slow to import

    parser = record.parser() if arguments.program == "perfmapd" else arguments.parser
    return [{"script": script_for(parser, arguments.shell)}]


def show(rows: Iterable[ScriptRow], arguments: Namespace, source: Source) -> Iterator[str]:
    return (row["script"] for row in rows)
