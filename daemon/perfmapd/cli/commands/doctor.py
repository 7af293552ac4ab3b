"""`perfmapctl doctor`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from typing import TypedDict

from perfmapd.cli.sources import Source

HELP = "what this machine allows, and the command that fixes each lack"
EXAMPLES = ["perfmapctl doctor"]
_LOG_LINES = 8  # --json has more


class DiagnosisRow(TypedDict):
    """A row of `doctor`."""

    check: str
    ok: bool
    detail: str
    fix: str | None
    log: str | None


def add_arguments(parser: ArgumentParser) -> None:
    pass


def ask(arguments: Namespace, source: Source) -> Iterable[DiagnosisRow]:
    from perfmapd.recorder.doctor import examine  # too slow to import for every command

    for found in examine():
        check, ok, detail, fix, log = found
        yield {"check": check, "ok": ok, "detail": detail, "fix": fix, "log": log}


def show(rows: Iterable[DiagnosisRow], arguments: Namespace, source: Source) -> Iterator[str]:
    for row in rows:
        yield f"{'ok' if row['ok'] else 'NO':4}{row['check']:16}{row['detail']}"
        if row["fix"]:
            yield f"{'':20}fix: {row['fix']}"
        for line in (row["log"] or "").splitlines()[-_LOG_LINES:]:
            yield f"{'':20}| {line}"
