from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator

from perfmapd.cli.sources import Source
from perfmapd.cli.table import Row

HELP = "what this machine allows, and the command that fixes each lack"
EXAMPLES = ["perfmapctl doctor"]


def add_arguments(parser: ArgumentParser) -> None:
    pass


def ask(arguments: Namespace, source: Source) -> Iterable[Row]:
    from perfmapd.recorder.doctor import examine  # too slow to import for every command

    return (finding._asdict() for finding in examine())


def show(rows: Iterable[Row], arguments: Namespace, source: Source) -> Iterator[str]:
    for row in rows:
        yield f"{'ok' if row['ok'] else 'NO':4}{row['check']:16}{row['detail']}"
        if row["fix"]:
            yield f"{'':20}fix: {row['fix']}"
