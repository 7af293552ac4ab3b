"""One format a file. Each has `write(request)`, which returns how many samples it wrote."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from perfmapd.model.units import EventUnit
from perfmapd.query.rows import StatusRow

Row = dict[str, Any]

FORMATS = ("folded", "pprof", "firefox", "html", "perf", "parquet")


class Request(NamedTuple):
    output: str
    ask: Callable[[str, Row], Iterator[Row]]  # a socket method, with the user's filters added
    status: StatusRow
    progress: Callable[[str, float | None], None]
    note: Callable[[str], None]
    lines: bool = False
    host: str | None = None

    def is_in_nanoseconds(self, event: str) -> bool:
        """Says whether the event's periods are time."""
        return self.status["event_units"].get(event) == EventUnit.NANOSECONDS

    @property
    def is_to_stdout(self) -> bool:
        with suppress(OSError):
            return self.output == "-" or os.path.samestat(os.stat(self.output), os.fstat(1))
        return False
