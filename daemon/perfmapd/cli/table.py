"""Formats rows as aligned text. It streams, so it takes its widths from the first rows."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Generic, NamedTuple

from perfmapd.escapes import printable
from perfmapd.query.rows import Row

_MEASURED_ROWS = 1000
_WIDEST = 60


class Column(NamedTuple, Generic[Row]):
    """A title, and how to get the cell from a row. Numbers are aligned to the right."""

    title: str
    cell: Callable[[Row], object]
    is_number: bool = False


def cells(columns: list[Column[Row]], row: Row) -> list[str]:
    values = (column.cell(row) for column in columns)
    return ["-" if value is None else printable(str(value)) for value in values]


def table(columns: list[Column[Row]], rows: Iterable[Row]) -> Iterator[str]:
    body = (cells(columns, row) for row in rows)
    first = [[column.title for column in columns], *islice(body, _MEASURED_ROWS)]
    widths = [min(max(map(len, texts)), _WIDEST) for texts in zip(*first, strict=True)]
    for line in chain(first, body):
        parts = zip(line, widths, columns, strict=True)
        yield "  ".join(t.rjust(w) if c.is_number else t.ljust(w) for t, w, c in parts).rstrip()


def format_size(size: int | None) -> str | None:
    if size is None:
        return None
    unit = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**unit:.4g}{'BKMGT'[unit]}"


def format_pids(pids: list[int]) -> str:
    return ",".join(map(str, pids)) if len(pids) <= 2 else f"{pids[0]} +{len(pids) - 1}"


def format_cmdline(cmdline: str | None) -> str | None:
    """Keeps both ends of a long one, since a script or a class tends to come last."""
    if cmdline is None or len(cmdline) <= 2 * _WIDEST:
        return cmdline
    return f"{cmdline[:_WIDEST]}…{cmdline[1 - _WIDEST :]}"


def format_losses(by_cause: dict[str, int]) -> str:
    causes = ", ".join(f"{count} {cause}" for cause, count in by_cause.items() if count)
    return f"{sum(by_cause.values())} ({causes})" if causes else "0"
