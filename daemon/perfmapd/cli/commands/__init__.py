"""perfmapctl's commands, one a file. Each has what `Command` lists."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from typing import Protocol

from perfmapd.cli.commands import (
    completion,
    diff,
    doctor,
    export,
    history,
    import_,
    maps,
    pages,
    ps,
    report,
    resolve,
    samples,
    shared,
    status,
    top,
    watch,
)
from perfmapd.cli.sources import Source
from perfmapd.cli.table import Row


class Command(Protocol):
    HELP: str
    EXAMPLES: list[str]

    def add_arguments(self, parser: ArgumentParser) -> None: ...

    def ask(self, arguments: Namespace, source: Source) -> Iterable[Row]: ...

    def show(self, rows: Iterable[Row], arguments: Namespace, source: Source) -> Iterator[str]: ...


COMMANDS: dict[str, Command] = {
    "status": status,
    "ps": ps,
    "maps": maps,
    "resolve": resolve,
    "history": history,
    "watch": watch,
    "samples": samples,
    "report": report,
    "diff": diff,
    "top": top,
    "shared": shared,
    "pages": pages,
    "export": export,
    "import": import_,
    "doctor": doctor,
    "completion": completion,
}
