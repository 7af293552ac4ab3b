"""Has each finished segment's load added up, so that a timeline of weeks need read no sample."""

import os
import socket
import time
from pathlib import Path

from perfmapd.workers.process import HelperProcess
from perfmapd.workers.supervisor import Supervisor

_NAME = "load writer"
INTERVAL_SECONDS = 60.0


class LoadRollups:
    """Starts the helper that does it, when a segment has ended. For one thread at a time."""

    def __init__(self, supervisor: Supervisor, directory: Path) -> None:
        self._supervisor, self._directory = supervisor, directory
        self._helper: HelperProcess | None = None
        self._done_before = 1  # the segment that was being written when it last ran
        self._due = time.monotonic() + INTERVAL_SECONDS

    def tend(self, segment: int) -> None:
        """Takes the number of the segment that is being written. Never waits."""
        if self._helper:
            try:
                has_succeeded = self._helper.socket.recv(1, socket.MSG_DONTWAIT)
            except BlockingIOError:
                return
            if not has_succeeded:
                self._supervisor.note_failure(_NAME, "it died, so a long timeline is slow to draw")
            self.close()
        if segment > self._done_before and time.monotonic() >= self._due:
            self._done_before, self._due = segment, time.monotonic() + INTERVAL_SECONDS
            try:
                arguments = [str(self._directory)]
                self._helper = HelperProcess("perfmapd.query.load.writer", arguments, os.environ)
            except OSError as error:
                self._supervisor.note_failure(_NAME, error)

    def close(self) -> None:
        helper, self._helper = self._helper, None
        if helper:
            helper.kill()
