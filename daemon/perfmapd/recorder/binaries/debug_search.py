"""Captures a binary's debug files along with it, while its container is still there.

It has a worker of its own, since they may be large, and on a slow disk.
"""

from functools import partial

from perfmapd.model.mapping import undeleted
from perfmapd.recorder.binaries.debug_finder import Binary, DebugFinder
from perfmapd.workers.jobs import JobWorker
from perfmapd.workers.supervisor import Supervisor

_MAX_WAITING = 256  # for each device
_QUEUE_TIMEOUT_SECONDS = 30


class DebugSearch:
    """Runs a DebugFinder on a worker's thread. Any thread may call any method."""

    def __init__(self, supervisor: Supervisor, finder: DebugFinder) -> None:
        self.finder = finder
        self._worker = JobWorker(supervisor, "debug-file search", _MAX_WAITING)
        self._skipped = 0

    @property
    def uncaptured(self) -> int:
        return self.finder.uncaptured + self._skipped

    def start(self) -> None:
        self._worker.start()

    def request(self, binary: Binary) -> None:
        """Queues the search for a captured binary's debug files, and takes over its root."""
        job = partial(self.finder.capture, binary._replace(path=undeleted(binary.path)))
        if not self._worker.submit(binary.device, job, _QUEUE_TIMEOUT_SECONDS):
            self._skipped += 1
            if binary.root:
                binary.root.close()

    def wait(self, seconds: float) -> bool:
        return self._worker.wait(seconds)

    def finish(self, seconds: float) -> None:
        """Waits for the searches, and counts those that take longer."""
        self.wait(seconds)
        self._skipped += self._worker.unfinished
