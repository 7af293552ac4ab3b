"""The exports, one format to a file.

Each has `write(request)`, which returns how many samples it wrote.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from perfmapd.model.units import EventUnit
from perfmapd.query.rows import Method, Row
from perfmapd.query.rows.status import StatusRow

FORMATS = ("folded", "pprof", "firefox", "html", "perf", "parquet")


class Ask(Protocol):
    """Calls a socket method, with the user's filters added."""

    def __call__(self, method: Method[Row], parameters: dict[str, Any]) -> Iterator[Row]: ...


class Request(NamedTuple):
    """What an export is to write, and how it asks for the samples."""

    output: str
    ask: Ask
    status: StatusRow
    progress: Callable[[str, float | None], None]
    note: Callable[[str], None]
    lines: bool = False
    host: str | None = None
    notes: Callable[[], list[str]] = list  # those that have come so far
    event: str | None = None  # the one that was asked for

    def is_in_nanoseconds(self, event: str) -> bool:
        """Says whether the event's periods are time."""
        return self.status["event_units"].get(event) == EventUnit.NANOSECONDS

    @property
    def is_to_stdout(self) -> bool:
        with suppress(OSError):
            return self.output == "-" or os.path.samestat(os.stat(self.output), os.fstat(1))
        return False
