"""Where answers come from: a recorder's socket, or a recording's directory."""

from collections.abc import Iterator
from typing import Any, Protocol

from perfmapd.query.rows import Method, Row
from perfmapd.query.rows.maps import ChangeRow
from perfmapd.query.rows.status import StatusRow


class Backend(Protocol):
    """Answers the socket's methods, for one thread."""

    def status(self) -> StatusRow: ...

    def rows(self, method: Method[Row], parameters: dict[str, Any]) -> Iterator[Row]: ...

    def watch(self, pids: list[int]) -> Iterator[ChangeRow]: ...

    def refresh(self) -> None:
        """Has the next answers hold what has been recorded since the last."""

    def notes(self) -> list[str]:
        """Takes the notes that have come since the last call."""

    def another(self) -> "Backend":
        """Opens the same again, for the calling thread, which may be any."""

    def close(self) -> None: ...
