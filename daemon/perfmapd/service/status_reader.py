"""Reads for `status` what only the disk knows, without letting a stalled disk hold it up."""

from contextlib import suppress
from pathlib import Path

from perfmapd.errors import PerfmapdError
from perfmapd.query.methods.status import Inventory
from perfmapd.store.recording import Recording
from perfmapd.store.summary import Summary
from perfmapd.workers.jobs import JobWorker
from perfmapd.workers.supervisor import Supervisor

TIMEOUT_SECONDS = 2.0
_LANE = "disk"


class StatusReader:
    """Reads the recording's inventory on a worker's thread. Any thread may call `read`."""

    name = "status reader"

    def __init__(self, supervisor: Supervisor, directory: Path, first: Summary) -> None:
        self._directory = directory
        self._latest = Inventory.of_run(first)
        self._is_overdue = self._has_failed = False
        # One read that waits serves all who ask before it begins.
        self._worker = JobWorker(supervisor, self.name, max_waiting=1)

    def start(self) -> None:
        self._worker.start()
        self._worker.submit(_LANE, self._read)

    def read(self) -> tuple[Inventory, bool]:
        """Returns the inventory and whether it is fresh. A slow disk gives the last one read."""
        self._worker.submit(_LANE, self._read)
        seconds = 0 if self._is_overdue else TIMEOUT_SECONDS
        if is_overdue := not self._worker.wait(seconds) or self._worker.is_stalled:
            self._is_overdue = True
        return self._latest, not (is_overdue or self._has_failed)

    def _read(self) -> None:
        has_failed = True
        try:
            # The recorder is about to make again a directory that has been emptied.
            with suppress(PerfmapdError), Recording(self._directory) as recording:
                if segments := list(recording.oldest_first()):
                    self._latest, has_failed = Inventory.of(recording, segments), False
        finally:
            self._is_overdue, self._has_failed = False, has_failed
