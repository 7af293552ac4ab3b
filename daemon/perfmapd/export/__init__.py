"""One format a file. Each has `write(request)`, which returns how many samples it wrote."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

Row = dict[str, Any]

FORMATS = ("folded", "pprof", "firefox", "html", "perf", "parquet")


class Request(NamedTuple):
    output: str
    ask: Callable[[str, Row], Iterator[Row]]  # a socket method, with the user's filters added
    status: Row
    progress: Callable[[str, float | None], None]
    note: Callable[[str], None]
    lines: bool = False
    host: str | None = None

    @property
    def is_to_stdout(self) -> bool:
        with suppress(OSError):
            return self.output == "-" or os.path.samestat(os.stat(self.output), os.fstat(1))
        return False
