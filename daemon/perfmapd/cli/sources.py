"""Chooses perfmapctl's source of answers: the one that is named, or else the likeliest."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from perfmapd import locations
from perfmapd.cli.progress import ProgressBar
from perfmapd.errors import PerfmapdError
from perfmapd.query.rows import Method, Row
from perfmapd.query.rows.maps import ChangeRow
from perfmapd.query.rows.status import StatusRow
from perfmapd.sources import Backend
from perfmapd.sources.connection import SocketSource


class Source:
    """A recorder or a recording, found at the first query, since some commands make none."""

    def __init__(
        self, socket: Path | None, directory: Path | None, say: Callable[[str], None]
    ) -> None:
        self.progress, self.say = ProgressBar(), say
        self._socket, self._directory = socket, directory
        self._notes: list[str] = []
        self._found: Backend | None = None

    def _find(self) -> Backend:
        if self._found is None:
            self._found, choice = _choose(self._socket, self._directory)
            if choice:
                self.say(choice)
        return self._found

    def status(self) -> StatusRow:
        return self._find().status()

    def rows(self, method: Method[Row], parameters: dict[str, Any]) -> Iterator[Row]:
        return self._find().rows(method, parameters)

    def watch(self, pids: list[int]) -> Iterator[ChangeRow]:
        return self._find().watch(pids)

    def refresh(self) -> None:
        """Reads a directory afresh. Otherwise it is read as it stood at the first query."""
        self._find().refresh()

    def another(self) -> Backend:
        """Opens the same again, for the calling thread. The first query must have been made."""
        return self._find().another()

    def add_note(self, note: str) -> None:
        self._notes.append(note)

    def notes(self) -> list[str]:
        """Takes the notes that have come since the last call."""
        own, self._notes = self._notes, []
        return list(dict.fromkeys([*(self._found.notes() if self._found else []), *own]))

    def notes_so_far(self) -> list[str]:
        """Gives the notes, and leaves them to be taken."""
        self._notes = self.notes()
        return list(self._notes)

    def close(self) -> None:
        if self._found:
            self._found.close()


def directory_source(directory: Path) -> Backend:
    from perfmapd.sources.directory import DirectorySource  # a live query need not load the store

    return DirectorySource(directory)


def _choose(socket: Path | None, directory: Path | None) -> tuple[Backend, str | None]:
    """Opens the socket or the directory. With neither given, it also says which it chose."""
    if socket:
        return SocketSource(socket), None
    if directory:
        return directory_source(directory), None
    if locations.is_served(locations.SOCKET):
        return SocketSource(locations.SOCKET), f"asking the service at {locations.SOCKET}"
    if run := locations.latest_run():
        if locations.is_served(socket := run / locations.SOCKET_NAME):
            return SocketSource(socket), f"asking the latest run, at {socket}"
        return directory_source(run), f"reading the latest run, in {run}"
    if os.path.exists(locations.SOCKET) and not os.access(locations.SOCKET, os.W_OK):
        return SocketSource(locations.SOCKET), None  # to fail with the reason
    if os.path.isdir(locations.STATE_DIR):
        return directory_source(locations.STATE_DIR), f"reading {locations.STATE_DIR}"
    raise PerfmapdError(
        f"no service answers at {locations.SOCKET}, and you have made no recording.\n"
        "Make one with `perfmapd -- COMMAND`, or name one with --socket or --state-dir."
    )
