"""Makes again what is deleted from the state directory while the recorder runs."""

import structlog

from perfmapd.errors import is_out_of_descriptors
from perfmapd.recorder.indexer import Indexer
from perfmapd.recorder.naming import Naming
from perfmapd.store.binary_store import BinaryStore
from perfmapd.store.writer import StoreWriter
from perfmapd.workers.pacing import Pace

log = structlog.get_logger()


class StateRepair:
    """Checks the state directory every few seconds while it is in use, on the tracker's thread.

    Deleted samples stay deleted, and `status` counts them as missing. What comes back is all that
    recording needs to go on: the folders, a segment, the binaries in use, and the JIT symbols.
    """

    def __init__(
        self, store: StoreWriter, binary_store: BinaryStore, indexer: Indexer, naming: Naming
    ) -> None:
        self._store, self._binary_store = store, binary_store
        self._indexer, self._capture, self._jit = indexer, naming.capture, naming.jit
        self._pace, self._binaries_pace = Pace(0.001, 2.0), Pace(0.0001, 2.0)
        self._repairs = 0
        self._committed = indexer.committed
        self._is_owed = False

    def run_if_due(self, was_woken: bool) -> None:
        """Checks and repairs. Raises PerfmapdError if another recorder has taken the directory.

        To spare an idle machine, a check is owed only after an event, a query or a commit, or
        when the lock has been deleted.
        """
        self._is_owed |= was_woken or self._indexer.committed is not self._committed
        self._committed = self._indexer.committed
        if self._is_owed or self._store.is_lock_deleted:
            self._is_owed = not self._pace.run(self._repair_layout)
            self._binaries_pace.run(self._repair_binaries)

    def _repair_layout(self) -> None:
        try:
            self._store.repair()
        except OSError as error:
            if not is_out_of_descriptors(error):
                self._indexer.fail(error)
            return
        has_lost, self._repairs = self._store.repairs > self._repairs, self._store.repairs
        has_lost |= self._indexer.end_segment_if_deleted()
        has_lost |= self._jit.restore_if_deleted()
        if has_lost:
            log.warning(
                f"files were deleted from {self._store.directory}. Recording goes on, and `status` "
                "counts the samples that are missing. To free space, lower max_size and reload"
            )

    def _repair_binaries(self) -> None:
        if deleted := self._binary_store.forget_deleted():
            log.warning(
                f"{len(deleted)} binaries were deleted from {self._store.directory}. "
                "Those that are still in use are being captured again"
            )
            self._capture.recapture(deleted)
