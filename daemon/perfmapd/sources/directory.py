"""Answers from a recording's directory, with no daemon."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from perfmapd.errors import PerfmapdError, UsageError
from perfmapd.model.mapping import FOREVER
from perfmapd.query.context import Context, Viewer
from perfmapd.query.dispatch import answer, reporting_damage
from perfmapd.query.methods.status import status
from perfmapd.query.rows.maps import ChangeRow
from perfmapd.query.rows.status import StatusRow
from perfmapd.store.binary_store import BinaryStore
from perfmapd.store.recording import Recording
from perfmapd.symbols.elf import ElfNamer


class DirectorySource:
    """Runs queries in this process, on a state directory."""

    def __init__(
        self,
        directory: Path,
        binary_store: BinaryStore | None = None,
        checks_calls: bool = False,
        shared_elf: ElfNamer | None = None,
    ) -> None:
        """With `checks_calls`, it refuses the parameters that a recorder's socket would."""
        self._checks_calls, self._owns_elf = checks_calls, shared_elf is None
        self._context = Context(
            Recording(directory, remembers=True),
            shared_elf or ElfNamer(),
            binary_store=binary_store,
            viewer=Viewer(None, os.geteuid() == 0),
        )

    def status(self) -> StatusRow:
        with reporting_damage():
            return status(self._context)

    def rows(self, method: str, parameters: dict[str, Any]) -> Iterator[Any]:
        if self._checks_calls:
            _check(method, parameters)
        with reporting_damage():
            yield from answer(self._context, method, parameters)

    def watch(self, pids: list[int]) -> Iterator[ChangeRow]:
        from perfmapd.query.methods.memory.watch import watch  # loaded on demand, like every method

        recording = self._context.recording
        if not recording.is_being_written():
            raise PerfmapdError(
                f"nothing is recording to {recording.directory}, so nothing will change.\n"
                "`perfmapctl history PID` shows what did."
            )
        with reporting_damage():
            batches = watch(
                self._context, lambda: FOREVER if recording.is_being_written() else None, pids
            )
            for rows in batches:
                yield from rows

    def refresh(self) -> None:
        with self._context.recording as old:
            self._context = replace(self._context, recording=Recording(old.directory))

    def notes(self) -> list[str]:
        return self._context.take_notes()

    def another(self) -> "DirectorySource":
        directory = self._context.recording.directory
        return DirectorySource(directory, checks_calls=True, shared_elf=self._context.elf)

    def close(self) -> None:
        """Ends the ELF worker or, for a source from `another`, closes its recording.

        The first source leaves its recording to the garbage collector: another thread may have
        queried it, as in `top`, and SQLite lets only that thread close its connections.
        """
        if self._owns_elf:
            self._context.elf.close()
        else:
            self._context.recording.close()


def _check(method: str, parameters: dict[str, Any]) -> None:
    from perfmapd.service import varlink  # perfmapctl's own calls need no check

    given = {name: value for name, value in parameters.items() if value is not None}
    try:
        varlink.interface().check({"method": f"io.perfmapd.{method}", "parameters": given})
    except varlink.VarlinkError as error:
        raise UsageError(f"{method} cannot take that: {error.reply['parameters']}.") from None
