"""perfmapctl's commands, one to a file. Each has what `Command` lists."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from importlib import import_module
from keyword import iskeyword
from typing import Any, Protocol, cast

from perfmapd.cli.sources import Source
from perfmapd.query.rows import Row


class Command(Protocol[Row]):
    """What the module of a command defines. `ask` gives the rows, and `show` their text."""

    HELP: str
    EXAMPLES: list[str]

    def add_arguments(self, parser: ArgumentParser) -> None: ...

    def ask(self, arguments: Namespace, source: Source) -> Iterable[Row]: ...

    def show(self, rows: Iterable[Row], arguments: Namespace, source: Source) -> Iterator[str]: ...


NAMES = (
    *("status", "ps", "maps", "resolve", "history", "watch", "samples", "report", "diff", "top"),
    *("annotate", "view", "waits", "leaks", "crashes", "shared", "pages"),
    *("export", "push", "import", "runs", "replay", "doctor", "completion"),
)
_OF_MEMORY = ("maps", "resolve", "history", "watch", "leaks", "crashes", "shared", "pages")


def load(name: str) -> Command[Any]:
    package = f"{__name__}.memory" if name in _OF_MEMORY else __name__
    module = f"{name}_" if iskeyword(name) else name
    return cast(Command[Any], import_module(f"{package}.{module}"))
